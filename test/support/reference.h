#pragma once

// What a reduction must give, worked out one element at a time without the library's kernels.

#include <wigwag/reduction.h>
#include <wigwag/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace wigwag::test {

using Bytes = std::vector<std::byte>;

// Stands for `DataType::kOpaque`. Its size divides no slice or frame. Its custom reduction adds
// byte by byte.
struct Odd {
  std::array<std::uint8_t, 7> bytes;
};

constexpr std::size_t elementSizeOf(DataType type) {
  return type == DataType::kOpaque ? sizeof(Odd) : sizeOf(type);
}

// Whether the library must accept the pair.
bool makesSense(DataType type, ReduceOp op);

enum class Values : std::uint8_t {
  kExact,  // no order of reduction rounds, so every algorithm gives the reference's bits
  kRough,  // nearly every step rounds, so only the reference's order gives them
};

// A reduction over `contributions` buffers, with the values that they hold.
struct ReferenceReduction {
  DataType type;
  ReduceOp op;
  int contributions;
  Values values;
  std::uint64_t seed;
  int replicas = 1;  // the contributions of each rank

  // The elements of one contribution. They depend on the seed, the contribution and the position.
  Bytes inputOf(int contribution, std::size_t count) const;

  // What `rank` passes to the library.
  Reduction reductionOf(int rank) const;

  // The reduction in the order of `inputs`. Narrow floats accumulate in float32 and round once.
  Bytes resultOf(std::span<const Bytes> inputs) const;
};

Bytes randomBytes(std::size_t count, std::uint64_t seed);

}  // namespace wigwag::test
