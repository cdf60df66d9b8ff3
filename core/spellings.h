#pragma once

#include <wigwag/options.h>

#include <array>
#include <cstddef>
#include <string_view>

namespace wigwag::detail {

// How the WIGWAG_* variables spell the values of an enumeration, in their order. The tables are
// marked hidden because GCC would otherwise export them along with the enumerations.
template <class Enum>
inline constexpr std::nullptr_t kSpellings = nullptr;

template <>
[[gnu::visibility("hidden")]] inline constexpr auto kSpellings<Transport> =
    std::to_array<std::string_view>({"auto", "shm", "tcp", "verbs"});

template <>
[[gnu::visibility("hidden")]] inline constexpr auto kSpellings<CudaPath> =
    std::to_array<std::string_view>({"auto", "direct", "nccl", "host"});

template <>
[[gnu::visibility("hidden")]] inline constexpr auto kSpellings<Algorithm> =
    std::to_array<std::string_view>({"auto", "ring", "recursive_doubling", "halving_doubling",
                                     "bcube", "binomial_tree", "pipelined_tree", "bruck",
                                     "pairwise", "dissemination", "direct", "hierarchical"});

template <>
[[gnu::visibility("hidden")]] inline constexpr auto kSpellings<LogLevel> =
    std::to_array<std::string_view>({"off", "warn", "error", "info", "debug"});

}  // namespace wigwag::detail
