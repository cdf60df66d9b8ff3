// Times two kernels that sum buffers in rank order: the one that the collectives use, and one whose
// groups each load a rank's tile ahead, and take turns through an OrderedSequenceBarrier to add it.

#include <wigwag/cuda.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>
#include <wigwag/cuda/ordered_sequence_barrier.cuh>

#include "gloo_cuda/kernels/combine.cuh"
#include "gloo_cuda/kernels/kernels.h"

namespace {

using namespace wigwag;
using namespace wigwag::detail::gpu;

constexpr int kGroupThreads = 128;
constexpr int kTilePacks = 4;  // for each thread
constexpr std::size_t kTileBytes = kGroupThreads * kTilePacks * kPackBytes;

__global__ void __launch_bounds__(kBlockThreads, 2)
    sumInThreads(const __grid_constant__ Combination buffers, int ranks, std::size_t bytes) {
  sumAligned<Native<float>>(buffers, {ranks, 1, {}, {}, 1, 1}, bytes);
}

// `bytes` is a multiple of kTileBytes.
template <int kStages, int kRanks>
__global__ void __launch_bounds__(kRanks* kGroupThreads)
    sumInGroups(const __grid_constant__ Combination buffers, int /*ranks*/, std::size_t bytes) {
  using Barrier = OrderedSequenceBarrier<kStages, kRanks>;
  __shared__ typename Barrier::Storage storage;
  __shared__ Pack partial[kStages][kTilePacks][kGroupThreads];
  const int rank = threadIdx.x / kGroupThreads;
  const int thread = threadIdx.x % kGroupThreads;
  Barrier barrier(storage, rank, kGroupThreads);

  const std::size_t stride = gridDim.x * kTileBytes;
  const auto placeOf = [&](std::size_t tile, int i) {
    return tile + (i * kGroupThreads + thread) * kPackBytes;
  };
  Pack ahead[kTilePacks];
  const auto load = [&](std::size_t tile) {
    for (int i = 0; i < kTilePacks && tile < bytes; ++i) {
      ahead[i] = loadAligned(buffers.sources[rank] + placeOf(tile, i));
    }
  };
  load(blockIdx.x * kTileBytes);
  for (std::size_t tile = blockIdx.x * kTileBytes; tile < bytes; tile += stride) {
    Pack own[kTilePacks];
    for (int i = 0; i < kTilePacks; ++i) own[i] = ahead[i];
    load(tile + stride);
    barrier.wait();
    for (int i = 0; i < kTilePacks; ++i) {
      Pack& shared = partial[barrier.stage()][i][thread];
      if (rank > 0) {
        float sums[4];
        float values[4];
        widenPack<Native<float>>(shared, sums);
        widenPack<Native<float>>(own[i], values);
        fold(sums, values, ReduceOp::kSum, false);
        own[i] = narrowPack<Native<float>>(sums);
      }
      if (rank + 1 < kRanks) shared = own[i];
    }
    barrier.arrive();
    for (int i = 0; i < kTilePacks && rank + 1 == kRanks; ++i) {
      storeAligned(buffers.targets[0] + placeOf(tile, i), own[i]);
    }
  }
}

class Trial {
 public:
  Trial(int ranks, std::size_t bytes) : ranks_(ranks), bytes_(bytes), memory_((ranks + 1) * bytes) {
    std::vector<float> values(bytes / sizeof(float));
    expected_.resize(values.size());
    std::minstd_rand random(1);
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::size_t i = 0; i < values.size(); ++i) expected_[i] += values[i] = 1e6F / random();
      platform_.copy(memory_.view(), (rank + 1) * bytes, std::span(values), 0, bytes, nullptr);
      buffers_.sources[rank] = static_cast<std::byte*>(memory_.data()) + (rank + 1) * bytes;
    }
    buffers_.targets[0] = static_cast<std::byte*>(memory_.data());
  }

  // In microseconds, on the grid that suits the kernel best.
  double time(CudaKernel kernel, int threads) {
    constexpr int kLaunches = 20;
    detail::checkCuda(cudaMemset(memory_.data(), 0, bytes_), "clear the result");
    auto best = std::chrono::nanoseconds::max();
    for (const int depth : {1, 2, 4, 8}) {
      const int blocks = depth * platform_.attribute(0, cudaDevAttrMultiProcessorCount);
      for (int i = 0; i < kLaunches; ++i) {
        platform_.launch(kernel, {dim3(blocks), dim3(threads)}, buffers_, ranks_, bytes_);
      }
      best = std::min(best, platform_.takeProfile(0).front().total);
    }
    std::vector<float> sums(expected_.size());
    platform_.copy(std::span(sums), 0, memory_.view(), 0, bytes_, nullptr);
    platform_.synchronize(0);
    if (sums != expected_) throw Error("a sum is not that of the ranks in order");
    return best.count() / 1e3 / kLaunches;
  }

 private:
  CudaPlatform& platform_ = CudaPlatform::get();
  int ranks_;
  std::size_t bytes_;
  CudaDeviceBuffer memory_;
  Combination buffers_{};
  std::vector<float> expected_;
};

template <int kRanks>
void compare() {
  for (const std::size_t kibibytes : {256, 4 << 10, 64 << 10}) {
    Trial trial(kRanks, kibibytes << 10);
    const double inThreads = trial.time(CudaKernel::of(sumInThreads), kBlockThreads);
    const double two = trial.time(CudaKernel::of(sumInGroups<2, kRanks>), kRanks * kGroupThreads);
    const double four = trial.time(CudaKernel::of(sumInGroups<4, kRanks>), kRanks * kGroupThreads);
    std::printf("%5d %8zu %11.1f %11.1f %11.1f\n", kRanks, kibibytes, inThreads, two, four);
  }
}

}  // namespace

int main() try {
  CudaPlatform::get().setProfiling(true);
  std::printf("ranks      KiB  us: in use    2 stages    4 stages\n");
  compare<2>();
  compare<4>();
  compare<8>();
} catch (const Error& error) {
  std::fprintf(stderr, "ordered_trial: %s\n", error.what());
  return 1;
}
