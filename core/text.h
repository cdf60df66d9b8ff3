#pragma once

// Parsing for the environment's variables. None of it follows the program's locale.

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <vector>

namespace wigwag::detail {

inline std::string_view trimSpaces(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// The entries without their surrounding spaces. Empty ones are left out.
inline std::vector<std::string_view> splitAtCommas(std::string_view list) {
  std::vector<std::string_view> entries;
  while (!list.empty()) {
    const std::size_t end = std::min(list.find(','), list.size());
    if (const auto entry = trimSpaces(list.substr(0, end)); !entry.empty())
      entries.push_back(entry);
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return entries;
}

// Without surrounding spaces. Callers treat an empty variable as unset.
inline std::string_view environmentValue(const char* variable) {
  const char* const value = std::getenv(variable);
  return trimSpaces(value != nullptr ? value : "");
}

// Nothing unless all of `text` is a number that fits.
template <class Number>
std::optional<Number> parseNumber(std::string_view text) {
  Number number{};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return number;
}

inline bool isHostName(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '-' || c == '_';
  });
}

}  // namespace wigwag::detail
