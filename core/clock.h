#pragma once

#include <algorithm>
#include <chrono>

namespace wigwag::detail {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

// Caps the wait at ten years, so that milliseconds::max() means "never" and does not overflow.
inline Deadline deadlineAfter(std::chrono::milliseconds wait,
                              Clock::time_point from = Clock::now()) {
  return from + std::min<std::chrono::milliseconds>(wait, std::chrono::hours(24 * 3650));
}

}  // namespace wigwag::detail
