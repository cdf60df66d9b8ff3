#pragma once

// How a thread of the library waits. Every wait has up to two stages:
//
// 1. `Backoff` spins and then yields, for what another core will probably do in a moment.
// 2. `Waiter` sleeps, until a deadline, and calls the user's interrupt check now and then. Where
//    the awaited event can wake a thread, the caller blocks on it until `Waiter::nextWake`. Where
//    it cannot, as with a GPU or a store, the caller polls, with `Waiter::pause` in between.
//
// `waitUntil` is both stages, for a condition in memory.

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <thread>
#include <utility>

#include "core/clock.h"
#include "core/os/system.h"
#include "core/timing.h"

namespace wigwag::detail {

// What a host's ranks have too little of, from the least to the most restrictive.
enum class Oversubscription : std::uint8_t {
  kNone,
  kCores,  // the awaited rank probably needs this core, so a wait yields and never spins
  kQuota,  // yielding on an idle core uses up the control group's time, so a wait never yields
};

class Backoff {
 public:
  explicit Backoff(Oversubscription oversubscription) noexcept
      : oversubscription_(oversubscription) {}

  void reset() noexcept { pauses_ = 0; }

  // Waits a moment. False once it is time to sleep.
  bool pause() noexcept {
    if (pauses_++ == 0) {
      since_ = {};
      yields_ = oversubscription_ == Oversubscription::kCores;
    }
    if (!yields_ && pauses_ % kSpinsPerClockRead != 0) {
      os::cpuRelax();
      return true;
    }
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point{}) since_ = now;
    yields_ = yields_ || now - since_ > timing::kSpin;
    if (now - since_ > timing::kYield) return false;
    return !yields_ || (oversubscription_ != Oversubscription::kQuota && yield(now));
  }

 private:
  // A yield to another waiting rank comes back in microseconds. One to a busy thread, such as a
  // data loader's, loses a whole time slice, whereas a sleeper would be woken ahead of that thread.
  // So after a few lost slices this thread stops yielding for a while.
  [[gnu::noinline]] static bool yield(Clock::time_point now) noexcept {
    constexpr int kLostSlicesTolerated = 2;
    constexpr int kQuickYieldsToReset = 200;
    struct History {
      int lostSlices = 0;
      int quickYields = 0;
      Deadline penaltyEnd;
    };
    thread_local History history;

    if (now < history.penaltyEnd) return false;
    sched_yield();
    const Clock::time_point back = Clock::now();
    if (back - now < timing::kYield) {
      if (++history.quickYields == kQuickYieldsToReset) history = {};
      return true;
    }
    history.quickYields = 0;
    if (++history.lostSlices > kLostSlicesTolerated)
      history = {kLostSlicesTolerated, 0, back + timing::kYieldPenalty};
    return true;
  }

  static constexpr unsigned kSpinsPerClockRead = 32;

  Oversubscription oversubscription_;
  bool yields_ = false;
  unsigned pauses_ = 0;
  Clock::time_point since_;
};

class Waiter {
 public:
  // `interruptCheck` may be empty. It ends the wait by throwing.
  explicit Waiter(Deadline deadline, std::function<void()> interruptCheck = {},
                  timing::PollRate rate = timing::kMemoryPoll)
      : deadline_(deadline), interruptCheck_(std::move(interruptCheck)), rate_(rate) {}

  Deadline deadline() const { return deadline_; }
  bool expired() const { return Clock::now() >= deadline_; }
  Clock::duration waited() const { return Clock::now() - start_; }

  // The same wait, but over in `span` at the latest.
  Waiter limitedTo(Clock::duration span) const {
    Waiter shorter = *this;
    shorter.deadline_ = std::min(deadline_, Clock::now() + span);
    return shorter;
  }

  // When a blocked caller must wake to call `checkInterrupt` or to give up.
  Deadline nextWake() const {
    return interruptCheck_ ? std::min(deadline_, nextCheck_) : deadline_;
  }

  // Calls the interrupt check, if it is due.
  void checkInterrupt() {
    if (!interruptCheck_ || Clock::now() < nextCheck_) return;
    nextCheck_ = Clock::now() + timing::kInterruptInterval;
    interruptCheck_();
  }

  // Sleeps between two polls, and then calls `checkInterrupt`.
  void pause() {
    Clock::sleepFor(rate_.after(waited()));
    checkInterrupt();
  }

 private:
  Deadline deadline_;
  std::function<void()> interruptCheck_;
  timing::PollRate rate_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point nextCheck_ = start_ + timing::kInterruptInterval;
};

// Polls until `isMet()`. False at the deadline.
template <class Condition>
bool waitUntil(Condition isMet, Deadline deadline = Deadline::max(),
               const std::function<void()>& interruptCheck = {}) {
  for (Backoff backoff(Oversubscription::kNone); backoff.pause();) {
    if (isMet()) return true;
  }
  for (Waiter waiter(deadline, interruptCheck); !isMet(); waiter.pause()) {
    if (waiter.expired()) return false;
  }
  return true;
}

}  // namespace wigwag::detail
