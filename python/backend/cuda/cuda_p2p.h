#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "python/backend/c10d/torch_op.h"
#include "python/backend/host/host_backend.h"

namespace wigwag::python::cuda {

// Sends and receives CUDA tensors as host messages, through pinned memory. That gives them tags and
// any-source receives, and involves no third rank. A flag beside each message orders the stream
// and the host, so the caller waits for neither.
class CudaP2p {
 public:
  // On the current device.
  explicit CudaP2p(host::HostBackend& host);
  ~CudaP2p();

  WorkPtr run(TorchOp&& operation);

  // As in DeviceBackend.
  bool isIdle();
  void drain();

  // Sends, and receives that a stream waits for. Never calls CUDA.
  bool hasMessagesInFlight() const noexcept { return !inFlight_.isZero(); }

 private:
  struct PinnedMessage;
  class ReceiveWork;

  WorkPtr send(const TorchOp& operation);
  WorkPtr receive(TorchOp&& operation);
  void postSends();
  void post(PinnedMessage& pinned);
  std::size_t freeEnded();
  void makeRoom();

  host::HostBackend& host_;
  host::MessageStarter starter_;
  const Counter inFlight_;
  std::atomic<std::size_t> pinnedLimit_ = std::size_t{256} << 20;  // bytes; see `makeRoom`
  std::atomic<bool> isStopping_ = false;                           // set under the mutex
  Mutex mutex_;
  ConditionVariable wake_;
  std::deque<std::shared_ptr<PinnedMessage>> unposted_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<PinnedMessage>> sends_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<c10::intrusive_ptr<ReceiveWork>> receives_ WIGWAG_GUARDED_BY(mutex_);
  std::jthread poster_;  // last, so that it is joined first
};

}  // namespace wigwag::python::cuda
