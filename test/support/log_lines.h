#pragma once

#include <wigwag/wigwag.h>

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace wigwag::test {

// Collects what the library logs while it lives.
class LogLines {
 public:
  LogLines() {
    setLogSink([this](LogLevel, std::string_view line) {
      const std::lock_guard lock(mutex_);
      lines_.emplace_back(line);
    });
  }
  ~LogLines() { setLogSink({}); }

  std::vector<std::string> get() const {
    const std::lock_guard lock(mutex_);
    return lines_;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::string> lines_;
};

}  // namespace wigwag::test
