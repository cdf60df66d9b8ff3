#include "test/gloo_cuda/runtime/on_gpu.h"

namespace wigwag::test {
namespace {

class Barrier : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && platform.attribute(0, cudaDevAttrComputeCapabilityMajor) < 8) {
      GTEST_SKIP() << "the barrier needs compute capability 8.0";
    }
  }

  int entriesOutOfOrder(const BarrierKernel& barrier, int blocks, int rounds, bool waits) {
    const std::vector<Entry> never(std::size_t{1} * blocks * rounds * barrier.groups, {~0U, 0});
    const CudaDeviceBuffer log(never.size() * sizeof(Entry));
    platform.copy(log.view(), 0, std::span(never), 0, log.bytes(), nullptr);
    platform.launch(barrier.kernel, {dim3(blocks), dim3(barrier.groups * kGroupThreads)},
                    log.data(), rounds, waits);
    int wrong = 0;
    int index = 0;
    for (const Entry entry : fetch<Entry>(log.view())) {
      const int round = index / barrier.groups % rounds;
      const unsigned turn = round / barrier.stages * barrier.groups + index++ % barrier.groups;
      wrong += entry.turn != turn || entry.mistakes > 0 ? 1 : 0;
    }
    return wrong;
  }

  void expectOrder(int blocks, int rounds) {
    for (const BarrierKernel& barrier : barrierKernels()) {
      EXPECT_EQ(entriesOutOfOrder(barrier, blocks, rounds, true), 0)
          << barrier.stages << " stages, " << barrier.groups << " groups";
    }
  }
};

// Short enough for a race checker.
TEST_F(Barrier, LetsTheGroupsOfABlockEnterInOrder) { expectOrder(1, 45); }

TEST_F(Barrier, KeepsTheOrderOverManyRoundsOnAFullGpu) { expectOrder(300, 2001); }

TEST_F(Barrier, IsWhatMakesTheOrder) {
  EXPECT_GT(entriesOutOfOrder(barrierKernels().front(), 1, 1000, false), 0);
}

}  // namespace
}  // namespace wigwag::test
