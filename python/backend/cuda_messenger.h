#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "python/backend/host_channel.h"
#include "python/backend/operation.h"

namespace wigwag::python {

// Sends and receives CUDA tensors as host messages, through pinned memory. That gives them tags and
// any-source receives, and involves no third rank. A flag beside each message orders the stream
// and the host, so the caller waits for neither.
class CudaMessenger {
 public:
  // On the current device.
  explicit CudaMessenger(HostChannel& host);
  ~CudaMessenger();

  WorkPtr run(Operation&& operation);

  // As in Channel.
  bool isIdle();
  void drain();

 private:
  struct Parcel;
  class ReceiveWork;

  WorkPtr send(const Operation& operation);
  WorkPtr receive(Operation&& operation);
  void postSends(const std::stop_token& stop);
  std::size_t freeEnded();
  void makeRoom();

  HostChannel& host_;
  std::atomic<std::size_t> allowance_ = std::size_t{256} << 20;  // bytes; see `makeRoom`
  std::mutex mutex_;                                             // guards the next three
  std::deque<std::shared_ptr<Parcel>> unposted_;
  std::vector<std::shared_ptr<Parcel>> sends_;
  std::vector<c10::intrusive_ptr<ReceiveWork>> receives_;
  std::condition_variable_any wake_;
  std::jthread poster_;  // last, so that it stops first
};

}  // namespace wigwag::python
