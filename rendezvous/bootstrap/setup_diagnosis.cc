#include "rendezvous/bootstrap/setup_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/names.h"

namespace wigwag::detail::bootstrap {

SetupDiagnosis SetupDiagnosis::ofSetting(
    const std::map<std::string, std::vector<int>>& ranksByValue) {
  if (ranksByValue.size() <= 1) return {};
  const auto usual = std::ranges::max_element(ranksByValue, {}, [](const auto& entry) {
    return std::pair(entry.second.size(), -entry.second.front());
  });
  SetupDiagnosis diagnosis{"the ranks must agree, but", {}};
  for (const auto& [value, ranks] : ranksByValue) {
    if (value == usual->first) continue;
    diagnosis.text +=
        fmt::format(" {} {} {},", describeRanks(ranks), ranks.size() == 1 ? "has" : "have", value);
    diagnosis.blamed.insert(diagnosis.blamed.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(diagnosis.blamed);
  diagnosis.text += " and the others " + usual->first;
  return diagnosis;
}

void SetupDiagnosis::add(const std::vector<int>& ranks, std::string_view what) {
  if (ranks.empty()) return;
  text += fmt::format("{}{} {}", text.empty() ? "" : "; ", describeRanks(ranks), what);
  blamed.insert(blamed.end(), ranks.begin(), ranks.end());
  std::ranges::sort(blamed);
  blamed.erase(std::ranges::unique(blamed).begin(), blamed.end());
}

void SetupDiagnosis::raise(int rank, std::string_view where) const {
  const std::string message = fmt::format("{}: {}", where, text);
  if (std::ranges::count(blamed, rank) > 0) throw SetupError(message, blamed);
  throw IndirectError(message, blamed);
}

}  // namespace wigwag::detail::bootstrap
