#pragma once

#include <wigwag/options.h>

namespace wigwag::detail {

// Throws ArgumentError, naming the field and its variable, if a value makes no sense.
void checkOptions(const Options& options);

// Tells an error which setting a timeout has come from.
class TimeoutNames {
 public:
  explicit TimeoutNames(const Options& options);

  std::string of(std::chrono::milliseconds timeout) const {
    return timeout == ofVariable_ ? "WIGWAG_TIMEOUT" : otherwise_;
  }

 private:
  std::chrono::milliseconds ofVariable_;
  std::string otherwise_;
};

}  // namespace wigwag::detail
