#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernels/vector.h"

namespace wigwag::detail {
namespace {

template <class Unit>
WIGWAG_INLINE void shiftUnit(std::byte* output, std::byte* middle, const std::byte* input) {
  const auto leaving = loadWhole<Unit>(middle);
  storeWhole(middle, loadWhole<Unit>(input));
  storeWhole(output, leaving);
}

// See shiftBytes.
inline void shift(std::byte* output, std::byte* middle, const std::byte* input, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    shiftUnit<Words>(output + at, middle + at, input + at);
  }
  for (; at < bytes; ++at) shiftUnit<std::uint8_t>(output + at, middle + at, input + at);
}

}  // namespace
}  // namespace wigwag::detail
