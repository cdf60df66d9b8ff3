#pragma once

#include <wigwag/error.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace wigwag::detail::bootstrap {

// No fault of this rank's. A later round may say more of the cause.
class IndirectError : public SetupError {
 public:
  using SetupError::SetupError;
};

// What went wrong at set-up, and which ranks are at fault. The text is empty if nothing did.
struct SetupDiagnosis {
  std::string text;
  std::vector<int> blamed;

  // Blames the ranks outside the largest set that has one value of a setting.
  static SetupDiagnosis ofSetting(const std::map<std::string, std::vector<int>>& ranksByValue);

  void add(const std::vector<int>& ranks, std::string_view what);

  // `where` begins the message.
  [[noreturn]] void raise(int rank, std::string_view where) const;
};

}  // namespace wigwag::detail::bootstrap
