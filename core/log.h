#pragma once

#include <fmt/core.h>
#include <wigwag/options.h>

#include <string_view>
#include <utility>

namespace wigwag::detail {

// Writes "wigwag: <line>" to standard error in one write, so that lines of ranks do not mix.
void writeLog(std::string_view line) noexcept;

// Logs at `level` if the user's `threshold` (Options::log) asks for it.
template <class... Args>
void log(LogLevel threshold, LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (level <= threshold) writeLog(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace wigwag::detail
