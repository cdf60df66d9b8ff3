#include "core/os/caches.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

namespace wigwag::detail::os {
namespace {

constexpr std::size_t kMiB = 1 << 20;

cpu_set_t coresFrom(int first, int count = 1) {
  cpu_set_t cores{};
  for (int core = first; core < first + count; ++core) CPU_SET(core, &cores);
  return cores;
}

// Two sockets, each a NUMA node with two L3 caches of four cores.
class TwoSockets : public testing::Test {
 protected:
  void SetUp() override {
    setenv("HWLOC_SYNTHETIC",
           "package:2 [numa] l3:2(size=33554432) l2:4(size=2097152) l1d:1(size=49152) core:1 pu:1",
           1);
    caches_ = findCaches();
    unsetenv("HWLOC_SYNTHETIC");
    if (caches_.empty()) GTEST_SKIP() << "there is no hwloc";
  }

  std::size_t shareOfFirst(const std::vector<cpu_set_t>& ranks) const {
    return cacheSizesOf(ranks[0], ranks, caches_).thirdShare;
  }

  std::vector<Cache> caches_;
};

TEST_F(TwoSockets, ARankHasTheCachesOfItsCore) {
  const std::array ranks{coresFrom(5)};
  EXPECT_EQ(cacheSizesOf(ranks[0], ranks, caches_), (CacheSizes{48 << 10, 2 << 20, 32 * kMiB}));
}

TEST_F(TwoSockets, OnlyRanksAtOneL3DivideIt) {
  EXPECT_EQ(shareOfFirst({coresFrom(0), coresFrom(4), coresFrom(8)}), 32 * kMiB);
  EXPECT_EQ(shareOfFirst({coresFrom(0), coresFrom(3), coresFrom(8)}), 16 * kMiB);
  EXPECT_EQ(shareOfFirst({coresFrom(8), coresFrom(0), coresFrom(3)}), 32 * kMiB);
  EXPECT_EQ(shareOfFirst(std::vector(8, coresFrom(0, 4))), 4 * kMiB);
}

TEST_F(TwoSockets, RanksThatAreNotBoundSpreadOverTheCachesThatTheyMayUse) {
  EXPECT_EQ(shareOfFirst(std::vector(2, coresFrom(0, 16))), 32 * kMiB);
  EXPECT_EQ(shareOfFirst(std::vector(16, coresFrom(0, 16))), 8 * kMiB);
  EXPECT_EQ(shareOfFirst(std::vector(16, coresFrom(8, 8))), 4 * kMiB);
}

TEST(Caches, CoresOfTwoKindsCountAsTheSmaller) {
  const std::array caches{Cache{2, 2 * kMiB, coresFrom(0)}, Cache{2, kMiB / 2, coresFrom(1)}};
  const std::array ranks{coresFrom(0, 2), coresFrom(0)};
  EXPECT_EQ(cacheSizesOf(ranks[0], ranks, caches).second, kMiB / 2);
  EXPECT_EQ(cacheSizesOf(ranks[1], ranks, caches).second, 2 * kMiB);
}

TEST(Caches, AMachineThatReportsNoneGetsCommonSizes) {
  const std::array ranks{coresFrom(0)};
  EXPECT_EQ(cacheSizesOf(ranks[0], ranks, {}), CacheSizes{});
}

TEST(Caches, ANonTemporalCopyWritesExactlyItsBytesAtAnyAlignment) {
  alignas(kCacheLine) std::array<std::byte, 8 * kCacheLine> source{};
  for (std::size_t index = 0; index < source.size(); ++index)
    source[index] = static_cast<std::byte>(1 + index % 251);
  for (std::size_t start = 0; start <= kCacheLine; ++start) {
    for (std::size_t bytes = 0; bytes <= 4 * kCacheLine; ++bytes) {
      alignas(kCacheLine) std::array<std::byte, source.size()> target{};
      std::array<std::byte, source.size()> expected{};
      std::copy_n(&source[bytes % 17], bytes, &expected[start]);
      copyNonTemporal(&target[start], &source[bytes % 17], bytes);
      ASSERT_TRUE(target == expected) << bytes << " bytes at " << start;
    }
  }
}

}  // namespace
}  // namespace wigwag::detail::os
