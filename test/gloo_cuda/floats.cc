#include "test/gloo_cuda/floats.h"

namespace wigwag::test {

template std::vector<float> patternOf<float>(int rank, std::size_t count);
template std::vector<float> sumOfPatterns<float>(int size, std::size_t count);
template std::vector<float> vectorOf<float>(std::size_t count);

std::vector<float> times(std::vector<float> values, int factor) {
  for (float& value : values) value *= static_cast<float>(factor);
  return values;
}

bool areEqual(const std::vector<float>& left, const std::vector<float>& right) {
  return left == right;
}

}  // namespace wigwag::test
