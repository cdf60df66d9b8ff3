#include "core/names.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>

#include "core/data_type.h"
#include "core/spellings.h"

namespace wigwag {
namespace {

// A value may come from a cast or from another rank, so it may be out of range.
template <class Enum>
std::string_view lookUp(std::span<const std::string_view> names, Enum value) noexcept {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

std::string_view nameOf(DataType type) noexcept {
  static constexpr std::string_view kNames[] = {
      "bool",     "int8",    "uint8",   "int16",       "uint16",      "int32",
      "uint32",   "int64",   "uint64",  "float8_e4m3", "float8_e5m2", "float16",
      "bfloat16", "float32", "float64", "complex64",   "complex128",  "opaque"};
  static_assert(std::size(kNames) == static_cast<std::size_t>(DataType::kOpaque) + 1 &&
                    !detail::isValid(static_cast<DataType>(std::size(kNames))),
                "a DataType has no name");
  return lookUp(kNames, type);
}

std::string_view nameOf(ReduceOp op) noexcept {
  static constexpr std::string_view kNames[] = {
      "sum",    "average", "product",           "min",   "max", "bit_and",
      "bit_or", "bit_xor", "premultiplied_sum", "custom"};
  static_assert(std::size(kNames) == static_cast<std::size_t>(ReduceOp::kCustom) + 1);
  return lookUp(kNames, op);
}

namespace detail {

std::string_view nameOf(Transport transport) { return lookUp(kSpellings<Transport>, transport); }
std::string_view nameOf(CudaPath path) { return lookUp(kSpellings<CudaPath>, path); }
std::string_view nameOf(Algorithm algorithm) { return lookUp(kSpellings<Algorithm>, algorithm); }

std::string joinNumbers(std::span<const int> numbers, std::string_view separator) {
  std::string text;
  for (const int number : numbers)
    text += fmt::format("{}{}", text.empty() ? "" : separator, number);
  return text;
}

std::string describeRanks(std::span<const int> ranks) {
  constexpr std::size_t kMostListed = 8;
  if (ranks.empty()) return "no rank";
  std::string text = fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", ranks[0]);
  const std::size_t listed = std::min(ranks.size(), kMostListed);
  for (std::size_t i = 1; i < listed; ++i) {
    text += fmt::format("{}{}", i + 1 == ranks.size() ? " and " : ", ", ranks[i]);
  }
  if (listed < ranks.size()) text += fmt::format(", ... ({} in all)", ranks.size());
  return text;
}

std::string describeSeconds(std::chrono::duration<double> time) {
  return fmt::format("{:g} s", time.count());
}

}  // namespace detail
}  // namespace wigwag
