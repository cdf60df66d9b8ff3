#pragma once

#include <wigwag/cuda/p2p.h>

#include <atomic>
#include <memory>
#include <vector>

#include "python/backend/c10d/torch_op.h"
#include "python/backend/host/host_backend.h"

namespace wigwag::python::cuda {

// Gives a group's sends and receives of CUDA tensors to a CudaP2p, and makes their works.
class TaggedMessages {
 public:
  // On the current device.
  explicit TaggedMessages(host::HostBackend& host);
  ~TaggedMessages();

  WorkPtr run(TorchOp&& operation);

  // As in DeviceBackend.
  bool isIdle();
  void drain();

  // Sends, and receives that a stream waits for. Never calls CUDA.
  bool hasMessagesInFlight() const noexcept { return !inFlight_.isZero(); }

 private:
  class ReceiveWork;

  WorkPtr send(const TorchOp& operation);
  WorkPtr receive(TorchOp&& operation);
  void copyMatched();
  void makeRoom(const TorchOp& operation);

  host::HostBackend& host_;
  host::MessageStarter starter_;
  const Counter inFlight_;
  std::atomic<std::size_t> sendLimit_ = CudaP2p::kStagingBytes;  // see `makeRoom`
  std::atomic<std::size_t> receiveLimit_ = CudaP2p::kStagingBytes;
  Mutex mutex_;
  std::vector<c10::intrusive_ptr<ReceiveWork>> unmatched_ WIGWAG_GUARDED_BY(mutex_);
  const std::unique_ptr<CudaP2p> p2p_;
};

}  // namespace wigwag::python::cuda
