#include "communicator/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "test/support/ranks.h"

namespace wigwag::detail {
namespace {

// Ranks that cut a call differently would read each other's slots at the wrong places.
TEST(Arena, RanksOnUnlikeCoresGoByTheSameCaches) {
  constexpr std::size_t kSlotBytes = 1024;
  constexpr CacheSizes kSmall{32 << 10, 512 << 10};
  constexpr CacheSizes kLarge{48 << 10, 2 << 20};
  const FileDescriptor file = SharedMemory::createFile(Arena::bytesFor(2, kSlotBytes));
  const Doorbell doorbell;
  const Arena first(SharedMemory(file), 1, 2, kSlotBytes, doorbell, kLarge);
  const Arena second(SharedMemory(file), 0, 2, kSlotBytes, doorbell, kSmall);
  EXPECT_EQ(first.caches(), kLarge);
  EXPECT_EQ(second.caches(), kLarge);
}

// Two ranks refill their slots as they read them, unless a rank's own buffer is strided.
TEST(Arena, TwoRanksReduceBuffersThatEndAnywhereInAStep) {
  test::runRanks(2, test::Placement::kOneHost, [](Communicator& world) {
    const Reduction difference = Reduction::custom<float>(std::minus());
    for (std::size_t count = 3001; count < 400'000; count += 4099 + count / 16) {
      const std::vector<float> own = test::patternOf<float>(world.rank(), count);
      const std::vector<float> sums = test::sumOfPatterns<float>(2, count);
      std::vector<float> result(count);
      world.allreduce(std::span(own), std::span(result));
      ASSERT_TRUE(result == sums) << count;

      result = own;
      world.allreduce(std::span(result), difference);
      for (std::size_t i = 0; i < count; ++i) {
        result[i] += static_cast<float>(2 * test::patternAt(1, i));
      }
      ASSERT_TRUE(result == sums) << count << " in rank order";

      const bool isReversed = count % 2 == static_cast<std::size_t>(world.rank());
      result = own;
      if (isReversed) std::ranges::reverse(result);
      world.allreduceArray(isReversed ? ArrayDescriptor::of(&result.back(), {{count, -4}})
                                      : ArrayDescriptor::of(result.data(), {{count, 4}}));
      if (isReversed) std::ranges::reverse(result);
      ASSERT_TRUE(result == sums) << count << " with one rank's strided";
    }
  });
}

}  // namespace
}  // namespace wigwag::detail
