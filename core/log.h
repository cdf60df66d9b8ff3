#pragma once

#include <fmt/core.h>
#include <wigwag/options.h>

#include <string_view>
#include <utility>

#include "core/clock.h"

namespace wigwag::detail {

// Passes it to the program's sink. With none, it writes "wigwag: <message>" to standard error in
// one write, so that lines of ranks do not mix.
void writeLog(LogLevel level, std::string_view message) noexcept;

// After how long a wait a stall is logged. Zero for never.
inline Clock::duration stallWarningOf(const Options& options) {
  return options.log >= LogLevel::kWarn ? std::min(options.stallWarning, timing::kForever)
                                        : Clock::duration();
}

// Logs at `level` if the user's `threshold` (Options::log) asks for it.
template <class... Args>
void log(LogLevel threshold, LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (level <= threshold) writeLog(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace wigwag::detail
