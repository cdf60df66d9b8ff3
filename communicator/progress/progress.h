#pragma once

// This folder moves a group's calls forward and tells their callers how they ended.
//
// A `Pollable` is a set of calls that moves only while some thread drives it. A group has two: the
// `CallQueue` of its collectives, which a `CallRunner` runs one at a time, and the tag matcher of
// its messages. A `Completion` is the state behind a `Request`.
//
// A thread that waits for a call drives its Pollable until nothing has moved for a while, and then
// sleeps. The rank's one progress thread, the `ProgressEngine`, drives all the rest. Users'
// callbacks run on either kind of thread, with no lock held.

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "core/clock.h"
#include "core/timing.h"

namespace wigwag::detail::progress {

// The result of one attempt to move work forward.
enum class Progress : std::uint8_t { kDone, kStalled, kMoved };

// What the progress thread's next sleep should end on.
struct SleepPlan {
  std::vector<pollfd> descriptors;
  Deadline until = Deadline::max();

  void wakeBy(Deadline deadline) { until = std::min(until, deadline); }
  void stayAwake() { until = Deadline::min(); }
};

// How long a collective or a message may stall, and from when that counts.
struct StallLimit {
  std::chrono::milliseconds timeout;
  Clock::time_point since;

  Deadline deadline() const { return deadlineAfter(timeout, since); }

  // Calls `report` if the limit has passed. Returns when to check again.
  template <class Report>
  Deadline check(Clock::time_point now, Report report) const {
    if (now < deadline()) return deadline();
    report();
    return now + timing::kStallCheckInterval;
  }
};

// Comparing all calls with their timeouts takes time in proportion to their number. This timer says
// when that is worth it: once a timeout may have passed, and at most once in kStallCheckInterval.
class TimeoutTimer {
 public:
  // A call may time out at `deadline`. Any thread may say so, once a check would find that call.
  void checkBy(Deadline deadline) noexcept {
    Deadline known = earliest_;
    while (deadline < known && !earliest_.compare_exchange_weak(known, deadline)) continue;
  }

  // These two are for the thread that drives the calls.
  Deadline nextCheck() const noexcept { return std::max(earliest_.load(), notBefore_); }
  // If it is true, the caller visits every call, and passes their deadlines to `checkBy`.
  bool beginCheck(Clock::time_point now) noexcept {
    if (now < nextCheck()) return false;
    earliest_ = Deadline::max();
    notBefore_ = now + timing::kStallCheckInterval;
    return true;
  }

 private:
  std::atomic<Deadline> earliest_{Deadline::max()};
  Deadline notBefore_;
};

}  // namespace wigwag::detail::progress
