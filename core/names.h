#pragma once

#include <wigwag/options.h>
#include <wigwag/reduction.h>
#include <wigwag/types.h>

#include <chrono>
#include <span>
#include <string>
#include <string_view>

namespace wigwag::detail {

using wigwag::nameOf;

// As the WIGWAG_* variables spell them.
std::string_view nameOf(Transport transport);
std::string_view nameOf(CudaPath path);
std::string_view nameOf(Algorithm algorithm);

std::string joinNumbers(std::span<const int> numbers, std::string_view separator);

// "rank 2", "ranks 1 and 3", "ranks 1, 3 and 4". A long list is cut short with its length.
std::string describeRanks(std::span<const int> ranks);

// Such as "2.5 s".
std::string describeSeconds(std::chrono::duration<double> time);

}  // namespace wigwag::detail
