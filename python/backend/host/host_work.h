#pragma once

#include <torch/csrc/utils/pybind.h>
#include <wigwag/communicator.h>

#include <atomic>
#include <list>
#include <memory>

#include "python/backend/c10d/torch_op.h"
#include "python/backend/host/call_order.h"
#include "python/backend/host/message_starter.h"
#include "python/backend/interpreter/error_log.h"

namespace wigwag::python::host {

// One group's asynchronous operations on CPU tensors.
//
// Owns the works in flight, since torch may drop a work and still expect its call to end. A work
// that has ended is freed by the next thread to start or wait for one, and never by the library's
// thread: freeing a tensor can take the GIL.
class WorkRegistry : public std::enable_shared_from_this<WorkRegistry> {
 public:
  WorkRegistry(std::shared_ptr<CallOrder> order, std::shared_ptr<interpreter::ErrorLog> errors);
  ~WorkRegistry();

  static void bindWorks(pybind11::module_& module);

  // If `isQueued`, the calls wait for their turn in the CallOrder.
  WorkPtr start(Communicator& group, TorchOp&& operation, bool isQueued);
  void freeEnded();

  bool anyIsRunning();
  bool hasCollectivesInFlight() const noexcept { return !collectivesInFlight_.isZero(); }
  std::uint64_t startedSoFar() const noexcept { return startedSoFar_; }

  // Starts the timeouts of the running works anew, cut to `longest`.
  void restartTimeouts(std::chrono::milliseconds longest);

  // As in DeviceBackend. Both count the callbacks that are due, unless a callback calls `drain`.
  bool isIdle() const noexcept { return order_->activity().isZero(); }
  void drain();

 private:
  class HostWork;
  using Works = std::list<c10::intrusive_ptr<HostWork>>;

  Works runningWorks();
  void retire(Works::iterator position);
  c10::intrusive_ptr<HostWork> oldestToWaitFor();

  const std::shared_ptr<CallOrder> order_;
  const std::shared_ptr<interpreter::ErrorLog> errors_;
  const Counter collectivesInFlight_;
  std::atomic<std::uint64_t> startedSoFar_ = 0;
  MessageStarter messages_;
  Mutex mutex_;
  Works running_ WIGWAG_GUARDED_BY(mutex_);
  Works ended_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::python::host
