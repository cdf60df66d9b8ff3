#pragma once

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "core/names.h"

namespace wigwag::detail::bootstrap {

// Only the effect of another rank's failure. A later round may say more of the cause.
class IndirectError : public SetupError {
 public:
  using SetupError::SetupError;
};

// What went wrong at set-up, and which ranks are at fault.
struct SetupDiagnosis {
  std::string text;
  std::vector<int> blamed;

  void add(const std::vector<int>& ranks, std::string_view what) {
    if (ranks.empty()) return;
    text += fmt::format("{}{} {}", text.empty() ? "" : "; ", describeRanks(ranks), what);
    blamed.insert(blamed.end(), ranks.begin(), ranks.end());
    std::sort(blamed.begin(), blamed.end());
    blamed.erase(std::unique(blamed.begin(), blamed.end()), blamed.end());
  }

  void addDuplicates(const std::vector<int>& ranks) {
    add(ranks, ranks.size() == 1 ? "was given to more than one process"
                                 : "were each given to more than one process");
  }

  [[noreturn]] void raise(int rank, int size) const {
    const std::string message = fmt::format("set-up on rank {} of {}: {}", rank, size, text);
    if (blamed.empty() || std::ranges::count(blamed, rank) > 0) throw SetupError(message, blamed);
    throw IndirectError(message, blamed);
  }
};

}  // namespace wigwag::detail::bootstrap
