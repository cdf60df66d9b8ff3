#pragma once

#include "core/clock.h"
#include "core/system.h"

namespace wigwag::detail {

// How a thread waits: it spins, then yields, and then says that it is time to sleep.
class Backoff {
 public:
  // With more ranks than cores, the rank that is awaited probably needs this core: never spin.
  explicit Backoff(bool isCrowded) noexcept : isCrowded_(isCrowded) {}

  void reset() noexcept { pauses_ = 0; }

  // Waits a moment. False once nothing has moved for so long that waking costs little beside it.
  bool pause() noexcept {
    if (pauses_++ == 0) {
      since_ = {};
      yields_ = isCrowded_;
    }
    if (!yields_ && pauses_ % kSpinsPerClockRead != 0) {
      cpuRelax();
      return true;
    }
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point{}) since_ = now;
    yields_ = yields_ || now - since_ > kSpin;
    if (now - since_ > kYield) return false;
    return !yields_ || yield(now);
  }

 private:
  static bool yield(Clock::time_point now) noexcept;

  static constexpr unsigned kSpinsPerClockRead = 32;
  static constexpr std::chrono::microseconds kSpin{20};
  static constexpr std::chrono::microseconds kYield{1000};

  bool isCrowded_;
  bool yields_ = false;
  unsigned pauses_ = 0;
  Clock::time_point since_;
};

}  // namespace wigwag::detail
