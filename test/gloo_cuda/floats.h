#pragma once

// The tests' loops over long vectors. Unoptimised, they would take half of the program's time.

#include <cstddef>
#include <vector>

#include "test/support/ranks.h"

namespace wigwag::test {

extern template std::vector<float> patternOf<float>(int rank, std::size_t count);
extern template std::vector<float> sumOfPatterns<float>(int size, std::size_t count);

std::vector<float> times(std::vector<float> values, int factor);

bool areEqual(const std::vector<float>& left, const std::vector<float>& right);

// Zeros.
template <class T>
std::vector<T> vectorOf(std::size_t count) {
  return std::vector<T>(count);
}
extern template std::vector<float> vectorOf<float>(std::size_t count);

}  // namespace wigwag::test
