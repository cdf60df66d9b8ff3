#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "communicator/call/call_history.h"
#include "communicator/status/lateness.h"
#include "communicator/status/report.h"
#include "core/mutex.h"

namespace wigwag::detail::status {

// When one rank's calls in one group ran, and how late it was for them. Thread-safe.
//
// Reading the clock twice would add a fifth to the shortest calls. So each tick allows a number of
// calls to be timed, which only a loop of such calls uses up. Beyond that, a call is timed from
// when it stalls.
class Activity {
 public:
  // A call that took long, as a rank tells its neighbours of it.
  struct LongCall {
    std::uint64_t sequence;
    Clock::time_point begin;
    Clock::time_point end;
  };

  struct Running {
    Clock::time_point begin;
    Clock::time_point movedAt;
  };

  Activity(const call::CallHistory& history, std::size_t neighbours);
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;
  ~Activity();

  // For the thread that runs the collectives. None of these allocates.

  bool isToBeTimed(std::uint64_t sequence) const noexcept {
    return sequence <= timedUpTo_.load(std::memory_order_relaxed);
  }
  void begin(std::uint64_t sequence, const call::Signature& signature,
             Clock::time_point time) noexcept;
  // Nothing has moved since `time`, in the call that has begun.
  void noteStall(Clock::time_point time) noexcept {
    movedAt_.store(time, std::memory_order_relaxed);
  }
  void end(Clock::time_point time) noexcept;

  // For a group whose collectives run on a GPU, in place of those. A call that has lasted `time` so
  // far has just moved, or ended. Calls may be left out.
  void noteDeviceCall(std::uint64_t number, const call::Signature& signature,
                      Clock::time_point begin, Clock::duration time, bool hasEnded);

  // For a message that has ended, just now unless it says when. The time of its callers' waits is
  // added separately.
  void addMessage(const CallRecord& message) noexcept;
  void addMessageWait(std::optional<int> peer, Clock::duration time) noexcept;

  // For the mesh's thread.

  bool needsTick() const noexcept { return needsTick_.load(std::memory_order_relaxed); }
  // Returns what the neighbours are to be told now.
  std::vector<LongCall> tick(Clock::time_point now);
  // From a neighbour whose clock is `offset` ahead.
  void compareWith(const std::vector<LongCall>& theirs, Clock::duration offset);

  // The present collective, if there is one.
  std::optional<Running> running() const;
  // Of any collective, or any message that has ended.
  Clock::time_point latestBegin() const;
  // All ranks of the group have about the same.
  Clock::time_point start() const { return start_; }
  double timeInCallsLately(Clock::time_point now) const;
  // Fills in the progress, the delay, and the latest `mostCalls` calls.
  void report(GroupReport& report, Clock::time_point now, std::size_t mostCalls) const;

 private:
  CallRecord& recordAt(std::uint64_t index) WIGWAG_REQUIRES(mutex_) {
    return ring_[index % ring_.size()];
  }
  const CallRecord& recordAt(std::uint64_t index) const WIGWAG_REQUIRES(mutex_) {
    return ring_[index % ring_.size()];
  }
  std::uint64_t oldest() const WIGWAG_REQUIRES(mutex_) {
    return written_ - std::min<std::uint64_t>(written_ - firstKept_, ring_.size());
  }
  void beginLocked(std::uint64_t sequence, const call::Signature& signature, Clock::time_point time)
      WIGWAG_REQUIRES(mutex_);
  void endLocked(Clock::time_point time) WIGWAG_REQUIRES(mutex_);
  void addTimeInCall(Clock::time_point begin, Clock::time_point end) WIGWAG_REQUIRES(mutex_);
  void growIfBusy() WIGWAG_REQUIRES(mutex_);

  const call::CallHistory& history_;
  const Clock::time_point start_ = Clock::now();
  std::atomic<std::uint64_t> timedUpTo_;
  std::atomic<std::uint64_t> messagesToTime_;
  std::atomic<Clock::time_point> movedAt_;
  std::atomic<bool> needsTick_{false};

  mutable Mutex mutex_;  // no other lock is taken under it
  std::vector<CallRecord> ring_ WIGWAG_GUARDED_BY(mutex_);
  std::uint64_t written_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t firstKept_ WIGWAG_GUARDED_BY(mutex_) = 0;  // when the ring last grew
  // The latest collective, and its place in the ring, where messages may overwrite it.
  CallRecord latest_ WIGWAG_GUARDED_BY(mutex_);
  std::uint64_t latestIndex_ WIGWAG_GUARDED_BY(mutex_) = 0;
  bool isRunning_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::optional<call::Signature> onDevice_
      WIGWAG_GUARDED_BY(mutex_);                          // of `latest_`, if it ran there
  std::uint64_t toldUpTo_ WIGWAG_GUARDED_BY(mutex_) = 0;  // an index
  Deadline nextTelling_ WIGWAG_GUARDED_BY(mutex_);
  Deadline nextAllowance_ WIGWAG_GUARDED_BY(mutex_);
  Clock::time_point latestBegin_ WIGWAG_GUARDED_BY(mutex_);
  int mostAwaited_ WIGWAG_GUARDED_BY(mutex_) = -1;
  Clock::duration lead_ WIGWAG_GUARDED_BY(mutex_){};  // of that peer over all others
  RecentSum inCalls_ WIGWAG_GUARDED_BY(mutex_);
  // The longest of those times, until it is no longer recent, and its end.
  Clock::duration longest_ WIGWAG_GUARDED_BY(mutex_){};
  Clock::time_point longestEnd_ WIGWAG_GUARDED_BY(mutex_);
  Lateness lateness_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::status
