#pragma once

// What the manual's blocks of device code use without declaring it. See snippets.sh.

#include <wigwag/cuda/ordered_sequence_barrier.cuh>

__device__ int rounds;
__device__ float tiles[2][128];
__device__ inline void accumulate(const float* /*tile*/) {}
