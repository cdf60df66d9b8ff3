#pragma once

#include <wigwag/communicator.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/launch/planner.h"

namespace wigwag::detail::gpu::nccl {

// One collective in NCCL's terms. `count` is that of one part, if the collective has parts.
struct NcclCall {
  Collective collective;
  const void* input;
  void* output;
  std::size_t count;
  int root = 0;
  DataType type = DataType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
};

// NCCL's communicator over the ranks of one host, numbered in their order. Launches hold
// CudaShared's mutex, and do nothing once it has been aborted.
class NcclGroup {
 public:
  // Loads the library. Gives the reason if that fails, and otherwise nothing.
  static std::string whyUnavailable();

  // A collective. Connects all that later calls need, by trying them on `scratch`.
  static std::unique_ptr<NcclGroup> form(Communicator& ranks, std::span<std::byte> scratch);

  virtual ~NcclGroup() = default;

  // The host's ranks, by their numbers in the whole group.
  virtual const std::vector<int>& members() const = 0;

  // Whether NCCL's arithmetic may stand in for ours outside reproducible mode.
  virtual bool reduces(DataType type, ReduceOp op) const = 0;

  // False, with nothing enqueued, if NCCL has no such collective.
  virtual bool run(const NcclCall& call, devices::Stream stream) = 0;
  virtual void exchange(std::span<const launch::Outgoing> sends,
                        std::span<const launch::Incoming> receives, devices::Stream stream) = 0;

  // These two may be called while another thread launches. The error is empty if there is none.
  virtual std::string error() = 0;
  virtual void abort() noexcept = 0;
};

}  // namespace wigwag::detail::gpu::nccl
