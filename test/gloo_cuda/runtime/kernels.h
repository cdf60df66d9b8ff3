#pragma once

#include <wigwag/array.h>
#include <wigwag/cuda/module.h>

#include <vector>

namespace wigwag::test {

inline constexpr int kGroupThreads = 128;

// What a group found when it entered a round's section.
struct Entry {
  unsigned turn;      // how many groups had entered this stage before
  unsigned mistakes;  // of its threads: those that did not find what the group before had left
};

struct BarrierKernel {
  int stages;
  int groups;
  CudaKernel kernel;  // (Entry* entries, int rounds, bool waits); by block, round and group
};

std::vector<BarrierKernel> barrierKernels();

// (const ArrayDescriptor* array, float* row) copies a matrix of floats. Null means the variable.
CudaKernel flattenKernel();
const ArrayDescriptor& descriptorVariable();

}  // namespace wigwag::test
