#pragma once

#include <cstdint>

namespace wigwag::detail {

// Folds `value` into `state`. Order matters. It is not a cryptographic hash.
constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15ULL + 0x632be59bd9b4e019ULL;
  return state ^ (state >> 29);
}

}  // namespace wigwag::detail
