#pragma once

// What the reductions should give, worked out one element at a time with none of their code.

#include <wigwag/reduction.h>
#include <wigwag/types.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace wigwag::test {

using Bytes = std::vector<unsigned char>;

// The value of an 8- or 16-bit float, from the definition of its format.
float decodeNarrow(DataType type, std::uint32_t code);

// The nearest code, found by searching all of them. A tie goes to the even one.
std::uint32_t encodeNarrow(DataType type, float value);

// The last finite code of the format.
std::uint32_t largestCode(DataType type);

// Folds `sources` in order. An average divides by `scalar`, and a premultiplied sum multiplies by
// it.
Bytes referenceFold(DataType type, ReduceOp op, const std::vector<Bytes>& sources, double scalar);

}  // namespace wigwag::test
