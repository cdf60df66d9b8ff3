#pragma once

#include <functional>
#include <span>
#include <vector>

#include "gloo_cuda/launch/kernel_launcher.h"
#include "gloo_cuda/launch/planner.h"
#include "gloo_cuda/nccl/nccl_communicator.h"

namespace wigwag::detail::gpu::nccl {

// One collective of a call.
struct PlannedCall {
  const call::Call* call;
  KernelPlan plan;
  std::span<const Word> layout;  // of a strided array, or empty
};

// Turns one call's collectives or messages into calls of NCCL, and puts those on the launcher's
// stream.
//
// As a rule that is one group. Wigwag's kernels run beside it only for what NCCL cannot do: they
// copy a strided or misaligned buffer, and they do any arithmetic in which NCCL would give other
// results.
class NcclCalls {
 public:
  // Puts one group on the stream.
  using Launch = std::function<void(const std::function<void(NcclCommunicator::Group&)>&)>;

  NcclCalls(devices::Device& device, launch::KernelLauncher& launcher,
            const group::Workspace& workspace, bool isReproducible, const Launch& launch);

  void runCollectives(std::span<const PlannedCall> calls);
  void runMessages(std::span<const KernelPlan> plans, std::span<const Word> layout);

 private:
  struct Staged;
  using Group = NcclCommunicator::Group;

  std::byte* allocate(std::size_t bytes);
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, std::span<const Word> layout);
  Staged stage(const PlannedCall& planned);
  void addReduction(Group& group, const Staged& staged) const;
  void addMoves(Group& group, const Staged& staged) const;
  void addGatherToAll(Group& group, const std::byte* input, std::byte* output,
                      std::span<const Word> bounds) const;
  void reduceWhole(const Staged& staged);
  void reduceInParts(const Staged& staged);
  void fold(const KernelPlan& plan, const std::byte* first, std::size_t spacing, std::byte* output,
            std::size_t bytes);

  devices::Device& device_;
  launch::KernelLauncher& launcher_;
  const Launch& launch_;
  const int rank_;
  const int size_;
  const bool isReproducible_;
  std::span<std::byte> scratch_;  // what is left of it
  std::vector<devices::Memory> allocated_;
};

}  // namespace wigwag::detail::gpu::nccl
