#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/timing.h"

namespace wigwag::detail {

// The library's only source of time: the steady clock, unless a test has replaced it.
class Clock {
 public:
  using duration = timing::Duration;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  static constexpr bool is_steady = true;  // NOLINT(readability-identifier-naming)

  using Source = duration (*)() noexcept;
  using Sleep = void (*)(duration);

  static time_point now() noexcept {
    const Source source = replacement.load(std::memory_order_acquire);
    return time_point(source ? source() : std::chrono::steady_clock::now().time_since_epoch());
  }

  // How long a thread should sleep for `deadline`. It may be less than the time that is left, so
  // whoever wakes must read the clock again.
  static duration sleepTimeUntil(time_point deadline) noexcept {
    const duration longest = replacement.load(std::memory_order_relaxed)
                                 ? timing::kLongestSleepInTests
                                 : timing::kLongestSleep;
    const time_point present = now();
    return std::clamp(deadline, present, present + longest) - present;
  }

  static void sleepFor(duration time) {
    const Sleep sleep = replacedSleep.load(std::memory_order_acquire);
    sleep ? sleep(time) : std::this_thread::sleep_for(time);
  }

  // For tests. `source` must never run backwards.
  static void replace(Source source, Sleep sleep = nullptr) noexcept {
    replacement = source;
    replacedSleep = sleep;
  }

 private:
  static inline std::atomic<Source> replacement{nullptr};
  static inline std::atomic<Sleep> replacedSleep{nullptr};
};

// When a wait gives up. Deadline::max() means never.
using Deadline = Clock::time_point;

inline double secondsOf(Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

// For a timeout that a user gave, which may be too long to add to a time.
inline Deadline deadlineAfter(std::chrono::milliseconds timeout,
                              Clock::time_point from = Clock::now()) {
  return from + std::min(timeout, timing::kForever);
}

}  // namespace wigwag::detail
