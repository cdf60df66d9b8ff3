#include "communicator/backoff.h"

#include <sched.h>

namespace wigwag::detail {

// A yield to another waiting rank comes back in microseconds. One to a busy thread, such as a data
// loader's, loses a whole time slice, where a sleeper would be woken ahead of that thread. So after
// a few of those this thread sleeps at once, for a while.
bool Backoff::yield(Clock::time_point now) noexcept {
  constexpr int kLostSlicesTolerated = 2;
  constexpr int kQuickYieldsThatForgive = 200;
  constexpr std::chrono::milliseconds kAbstinence{100};
  struct Record {
    int lostSlices = 0;
    int quickYields = 0;
    Deadline abstainsUntil;
  };
  thread_local Record record;

  if (now < record.abstainsUntil) return false;
  sched_yield();
  const Clock::time_point back = Clock::now();
  if (back - now < kYield) {
    if (++record.quickYields == kQuickYieldsThatForgive) record = {};
    return true;
  }
  record.quickYields = 0;
  if (++record.lostSlices > kLostSlicesTolerated)
    record = {kLostSlicesTolerated, 0, back + kAbstinence};
  return true;
}

}  // namespace wigwag::detail
