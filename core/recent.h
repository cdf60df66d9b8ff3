#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/clock.h"

namespace wigwag::detail {

// A sum, both in all and over about the last minute.
class RecentSum {
 public:
  // When the time that `lately` covers began.
  static Clock::time_point windowStart(Clock::time_point now) {
    return Clock::time_point(timing::kRecentPeriod * (periodOf(now) - kPeriods + 1));
  }

  void add(Clock::time_point now, double value) noexcept {
    const std::int64_t period = periodOf(now);
    for (std::int64_t next = std::max(latest_, period - kPeriods) + 1; next <= period; ++next)
      sums_[next % kPeriods] = 0;
    latest_ = std::max(latest_, period);
    if (period >= 0 && period > latest_ - kPeriods) sums_[period % kPeriods] += value;
    total_ += value;
  }

  // Adds its seconds, each to the period in which it lies.
  void addTime(Clock::time_point begin, Clock::time_point end) noexcept {
    if (begin >= end) return;
    for (begin = std::max(begin, windowStart(end)); periodOf(begin) < periodOf(end);) {
      const Clock::time_point next(timing::kRecentPeriod * (periodOf(begin) + 1));
      add(begin, secondsOf(next - begin));
      begin = next;
    }
    add(end, secondsOf(end - begin));
  }

  double total() const { return total_; }
  double lately(Clock::time_point now) const {
    double sum = 0;
    for (std::int64_t period =
             std::max(std::max(periodOf(now), latest_) - kPeriods + 1, std::int64_t{0});
         period <= latest_; ++period)
      sum += sums_[period % kPeriods];
    return sum;
  }

 private:
  static constexpr std::int64_t kPeriods = 6;

  static std::int64_t periodOf(Clock::time_point time) {
    return time.time_since_epoch() / timing::kRecentPeriod;
  }

  std::array<double, kPeriods> sums_{};
  std::int64_t latest_ = 0;
  double total_ = 0;
};

}  // namespace wigwag::detail
