#pragma once

#include <wigwag/communicator.h>

#include <list>
#include <memory>
#include <mutex>

#include "python/backend/callback_lane.h"
#include "python/backend/hook_order.h"
#include "python/backend/operation.h"

namespace wigwag::python {

// One group's asynchronous operations on CPU tensors.
//
// Owns the works in flight, since torch may drop a work and still expect its call to end. A work
// that has ended is freed by the next thread to start or wait for one, and never by the library's
// thread: freeing a tensor can take the GIL.
class HostLedger : public std::enable_shared_from_this<HostLedger> {
 public:
  explicit HostLedger(std::shared_ptr<HookOrder> order);
  ~HostLedger();

  WorkPtr start(Communicator& group, Operation&& operation);
  void freeEnded();

  bool anyIsRunning();

  // Starts the timeouts of the running works anew, cut to `longest`.
  void limit(std::chrono::milliseconds longest);

  // As in Channel. Both count the callbacks that are due, unless a callback calls `drain`.
  bool isIdle() const noexcept { return busy_.use_count() == 1; }
  void drain();

 private:
  class HostWork;
  using Works = std::list<c10::intrusive_ptr<HostWork>>;

  void admit(const c10::intrusive_ptr<HostWork>& work);
  Works runningWorks();
  void retire(Works::iterator entry);
  c10::intrusive_ptr<HostWork> oldestToWaitFor();
  CallbackLane& laneFor(const Operation& operation);

  const std::shared_ptr<HookOrder> order_;
  // Shared by all that `drain` waits for. Whatever starts more of it has a share until it has.
  const std::shared_ptr<void> busy_ = std::make_shared<char>();
  CallbackLane collectives_{CallbackLane::Order::kStrict};
  CallbackLane nestedCollectives_{CallbackLane::Order::kStrict};
  CallbackLane messages_{CallbackLane::Order::kLoose};
  std::mutex mutex_;  // guards the rest
  Works running_;
  Works ended_;
};

}  // namespace wigwag::python
