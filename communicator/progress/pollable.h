#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "communicator/fault/group_health.h"
#include "communicator/progress/completion.h"
#include "communicator/progress/progress.h"
#include "core/mutex.h"

namespace wigwag::detail::progress {

// Calls that move only when some thread drives them: a caller that waits for one of them, or else
// the progress thread. One thread drives at a time, and holds `driver_` while it does.
//
// A call that ends is put in a queue, and its callbacks run once the driver has unlocked. They run
// one at a time and in the queue's order. A callback that waits is *paused*, and other calls may
// finish meanwhile, since the one that it waits for may be behind them.
class Pollable : public std::enable_shared_from_this<Pollable> {
 public:
  // Which callbacks may run while another is paused.
  enum class CallbackOrder : std::uint8_t {
    kAny,
    // Only those of a call that a callback waits for. So the calls that callbacks make are in an
    // order that follows from the program, and is the same on all ranks.
    kStrict,
  };

  Pollable(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<fault::GroupHealth> health,
           std::function<void()> interruptCheck, CallbackOrder callbackOrder);
  virtual ~Pollable() = default;

  // Returns when `call` is done, or at the deadline. It drives for as long as something moves, and
  // then sleeps while the progress thread takes over. Throws only what the interrupt check throws,
  // once the call is done.
  void await(Completion& call, Deadline deadline, bool drivesFirst = true);

  // A program that gives a receive a timeout depends on it, and may wait with a GPU's stream.
  // The result lists that wait. It is null for other calls: nothing need wait for a send.
  std::unique_ptr<fault::BlockedCallers::Entry> listIfReceive(const Completion& call) const;

  // Ends `call` with an error if that does no harm to other ranks.
  virtual void withdraw(const Completion& /*call*/) {}
  // Withdraws what it can, and waits for the other calls and for their callbacks.
  void drain() noexcept;

  // Whether a call has not ended yet.
  virtual bool hasWork() const noexcept = 0;
  // Whether an ended call still waits for its turn to be finished.
  bool hasEndedCalls() const noexcept { return hasEndedCalls_; }
  // Leaves that work to the progress thread, and makes it plan its sleep again. Whoever has held
  // `driver_` on another thread calls this afterwards.
  void handOver();
  // Something besides a caller's own wait depends on the calls now: a callback, or a program that
  // asks whether one is done. This ends `allowLazyHandOver`.
  void requirePromptProgress() noexcept;

  TimeoutTimer& timeouts() noexcept { return timeouts_; }
  // How many calls have been looked at by the steps that go through many. Tests bound it.
  std::uint64_t visits() const noexcept { return visits_.load(std::memory_order_relaxed); }

  // For the progress thread. Both do nothing while a caller drives.
  Progress serve();
  void prepareSleep(SleepPlan& plan);

 protected:
  // These do not throw. kDone means that there is nothing to do.
  virtual Progress advance() WIGWAG_REQUIRES(driver_) = 0;
  virtual void arm(SleepPlan& plan) WIGWAG_REQUIRES(driver_) = 0;
  // Undoes `arm`, if it was called.
  virtual void disarm() WIGWAG_REQUIRES(driver_) = 0;
  // For a caller that goes to sleep until `call` is done.
  virtual fault::BlockedCallers::Wait describeWait(const Completion& /*call*/) const { return {}; }
  // Withdraws all that can be, and returns any call that has not ended, or null.
  virtual std::shared_ptr<Completion> nextToDrain() WIGWAG_REQUIRES(driver_) = 0;

  // Until the next `handOver` or `requirePromptProgress`, nothing needs the calls to move before
  // their caller waits for them. The progress thread then begins with a delay, by which time that
  // caller has usually finished them, and has saved the cost of waking it.
  void allowLazyHandOver() noexcept { isLazy_ = true; }
  // `handOver`, but with that delay where it is allowed.
  void handOverLazily();
  // Where that delay is allowed, advances once on this thread. It runs no callback, so it finishes
  // only `call`, which has none yet. Returns whether it has.
  bool tryToFinish(Completion& call);

  void endCall(std::shared_ptr<Completion> call, Completion::Outcome outcome)
      WIGWAG_REQUIRES(driver_);
  // Runs the callbacks of the ended calls and wakes their waiters, unless another thread is doing
  // so. Returns whether it has finished any.
  bool finishEndedCalls() WIGWAG_EXCLUDES(driver_);

  void countVisits(std::size_t calls) noexcept {
    visits_.fetch_add(calls, std::memory_order_relaxed);
  }

  ProgressEngine& engine() const noexcept { return *engine_; }
  fault::GroupHealth& health() const noexcept { return *health_; }

  Mutex driver_;

 private:
  friend class ProgressEngine;
  class CallbackPause;
  using EndedCalls = std::map<std::uint64_t, std::shared_ptr<Completion>>;  // by endOrder_

  Progress drive();
  void driveUntil(const Completion& call, Deadline deadline);
  bool isCallerDriving() const { return drivingCallers_ > 0 && pausedCallbacks_ == 0; }
  void stopHoldingBack(const Completion& call);
  std::shared_ptr<Completion> takeEndedCall();
  std::shared_ptr<Completion> findCallToFinish();

  const std::shared_ptr<ProgressEngine> engine_;
  const std::shared_ptr<fault::GroupHealth> health_;
  const std::function<void()> interruptCheck_;
  const CallbackOrder callbackOrder_;
  std::atomic<int> drivingCallers_{0};
  std::atomic<int> pausedCallbacks_{0};
  std::atomic<bool> isLazy_{false};
  std::atomic<bool> hasEndedCalls_{false};  // in ended_ or heldBack_, for reading with no lock
  std::atomic<std::uint64_t> visits_{0};
  TimeoutTimer timeouts_;
  bool isServed_ = false;  // the engine lists it, and guards this with its own lock

  Mutex endedMutex_;  // taken under driver_, never around it or around a callback
  ConditionVariable callbackStopped_;
  std::uint64_t endedCount_ WIGWAG_GUARDED_BY(endedMutex_) = 0;
  EndedCalls ended_ WIGWAG_GUARDED_BY(endedMutex_);
  // Those that may not overtake a paused callback. They are kept apart, to be passed over only
  // once.
  EndedCalls heldBack_ WIGWAG_GUARDED_BY(endedMutex_);
  // The calls whose callbacks have begun. All but one at most are paused.
  std::vector<std::shared_ptr<Completion>> finishing_ WIGWAG_GUARDED_BY(endedMutex_);
  bool isCallbackRunning_ WIGWAG_GUARDED_BY(endedMutex_) = false;
};

}  // namespace wigwag::detail::progress
