#include <wigwag/cuda/ordered_sequence_barrier.cuh>

#include "test/gloo_cuda/runtime/kernels.h"

namespace wigwag::test {
namespace {

constexpr long long kDeadlineCycles = 20'000'000'000;

// Nothing but the barrier guards the shared memory, so a race checker tests it too.
template <int kStages, int kGroups>
__global__ void recordEntries(Entry* entries, int rounds, bool waits) {
  using Barrier = OrderedSequenceBarrier<kStages, kGroups>;
  __shared__ typename Barrier::Storage storage;
  __shared__ unsigned turns[kStages];
  __shared__ unsigned batons[kStages][kGroupThreads];
  const int group = threadIdx.x / kGroupThreads;
  const int thread = threadIdx.x % kGroupThreads;
  for (int stage = 0; group == 0 && stage < kStages; ++stage) {
    batons[stage][thread] = 0;
    if (thread == 0) turns[stage] = 0;
  }
  Barrier barrier(storage, group, kGroupThreads);

  const long long began = clock64();
  for (int round = 0; round < rounds; ++round) {
    // Each warp is late at other times, both outside the section and in it.
    const unsigned luck = (round * 31 + threadIdx.x / 32 + blockIdx.x * 7) * 2654435761U >> 20;
    if (luck % 4 == 0) __nanosleep(luck);
    while (waits && !barrier.tryWait()) {
      if (clock64() - began > kDeadlineCycles) return;
    }
    if (waits) barrier.wait();
    if (luck % 8 == 1) __nanosleep(luck);

    Entry& entry = entries[(blockIdx.x * rounds + round) * kGroups + group];
    if (thread == round % kGroupThreads) entry.turn = turns[barrier.stage()]++;
    unsigned& baton = batons[barrier.stage()][(thread + 37 * group) % kGroupThreads];
    if (baton++ != round / kStages * kGroups + group) atomicAdd(&entry.mistakes, 1);
    if (waits) barrier.arrive();
  }
}

template <int kStages, int kGroups>
BarrierKernel barrierKernel() {
  return {kStages, kGroups, CudaKernel::of(recordEntries<kStages, kGroups>)};
}

__device__ ArrayDescriptor variable;

__global__ void flatten(const ArrayDescriptor* given, float* row) {
  const ArrayDescriptor& array = given != nullptr ? *given : variable;
  const auto columns = static_cast<int>(array.dimensions[1].extent);
  const int own = threadIdx.x;
  row[own] = *reinterpret_cast<const float*>(static_cast<const char*>(array.base) +
                                             own / columns * array.dimensions[0].stride +
                                             own % columns * array.dimensions[1].stride);
}

}  // namespace

std::vector<BarrierKernel> barrierKernels() {
  return {barrierKernel<2, 2>(), barrierKernel<2, 3>(), barrierKernel<2, 4>(),
          barrierKernel<2, 5>(), barrierKernel<1, 3>(), barrierKernel<3, 2>(),
          barrierKernel<4, 8>(), barrierKernel<7, 5>(), barrierKernel<2, 1>()};
}

CudaKernel flattenKernel() { return CudaKernel::of(flatten); }
const ArrayDescriptor& descriptorVariable() { return variable; }

}  // namespace wigwag::test
