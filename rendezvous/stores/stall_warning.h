#pragma once

#include <fmt/core.h>

#include <string_view>

#include "core/clock.h"
#include "core/log.h"

namespace wigwag::detail::stores {

// The stall warning of one wait at a store, where the ranks have no connections yet over which a
// monitor could follow it.
class StallWarning {
 public:
  // `limit` is zero for never.
  explicit StallWarning(Clock::duration limit) : limit_(limit) {}

  // True once at most.
  bool isDue(Clock::duration waited) {
    if (limit_ == Clock::duration() || waited < limit_) return false;
    limit_ = {};
    return true;
  }

  void log(std::string_view message) {
    writeLog(LogLevel::kWarn, message);
    hasLogged_ = true;
  }

  void end(Clock::duration waited) const {
    if (hasLogged_)
      writeLog(LogLevel::kWarn,
               fmt::format("the stall has ended after {:.0f} s", secondsOf(waited)));
  }

 private:
  Clock::duration limit_;
  bool hasLogged_ = false;
};

}  // namespace wigwag::detail::stores
