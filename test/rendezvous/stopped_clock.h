#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/clock.h"
#include "test/support/test_clock.h"

namespace wigwag::test {

// While it lives, the library's clock moves only by `advance`, so no timeout runs out because a
// thread is slow. After a minute of real time the clock runs again, which ends a hung test. It must
// outlive the stores and ranks that it is meant for.
class StoppedClock {
 public:
  StoppedClock() {
    stoppedAt = realTime();
    skipped = Duration();
    detail::Clock::replace(now, sleep);
  }
  StoppedClock(const StoppedClock&) = delete;
  StoppedClock& operator=(const StoppedClock&) = delete;
  ~StoppedClock() { useRealClock(); }

  // For one thread at a time.
  void advance(std::chrono::nanoseconds time) const { skipped = skipped.load() + time; }

 private:
  using Duration = detail::Clock::duration;

  static Duration realTime() { return std::chrono::steady_clock::now().time_since_epoch(); }

  static Duration now() noexcept {
    return std::max(stoppedAt.load(), realTime() - std::chrono::minutes(1)) + skipped.load();
  }

  // A wait that has skipped much time still polls often.
  static void sleep(Duration time) {
    std::this_thread::sleep_for(std::min<Duration>(time, std::chrono::milliseconds(1)));
  }

  static inline std::atomic<Duration> stoppedAt;
  static inline std::atomic<Duration> skipped;
};

}  // namespace wigwag::test
