#include "communicator/engines/shm_buffer.h"

#include <gtest/gtest.h>
#include <poll.h>

#include <algorithm>
#include <functional>

#include "test/support/ranks.h"

namespace wigwag::detail::communicator {
namespace {

// Ranks that cut a call differently would read each other's slots at the wrong places.
TEST(ShmBuffer, RanksOnUnlikeCoresGoByTheSameCaches) {
  constexpr std::size_t kSlotBytes = 1024;
  constexpr os::CacheSizes kSmall{32 << 10, 512 << 10};
  constexpr os::CacheSizes kLarge{48 << 10, 2 << 20};
  const os::FileDescriptor file =
      os::SharedMemory::createFile(engines::ShmBuffer::bytesFor(2, kSlotBytes));
  const transport::Doorbell doorbell;
  const engines::ShmBuffer first(os::SharedMemory(file), 1, 2, kSlotBytes, doorbell, kLarge);
  const engines::ShmBuffer second(os::SharedMemory(file), 0, 2, kSlotBytes, doorbell, kSmall);
  EXPECT_EQ(first.caches(), kLarge);
  EXPECT_EQ(second.caches(), kLarge);
}

// The kernel puts a page on the NUMA node of the rank that reserves it.
TEST(ShmBuffer, EachRankReservesItsOwnSlotsAndNothingIsLeftOut) {
  constexpr std::size_t kSlotBytes = 1024;
  const transport::Doorbell doorbell;
  for (const int size : {2, 3, 8}) {
    const std::size_t bytes = engines::ShmBuffer::bytesFor(size, kSlotBytes);
    const os::FileDescriptor file = os::SharedMemory::createFile(bytes);
    std::size_t covered = 0;
    for (int rank = 0; rank < size; ++rank) {
      const schedule::Extent part = engines::ShmBuffer::partOf(rank, size, kSlotBytes);
      EXPECT_EQ(part.offset, covered);
      covered += part.bytes;
      os::SharedMemory memory(file);
      const std::byte* const start = memory.data() + part.offset;
      engines::ShmBuffer buffer(std::move(memory), rank, size, kSlotBytes, doorbell);
      for (int step = 0; step < 2 && size > 2; ++step) {  // two ranks swap their slots
        EXPECT_GE(buffer.ownSlot(kSlotBytes), start);
        EXPECT_LE(buffer.ownSlot(kSlotBytes) + kSlotBytes, start + part.bytes);
        buffer.publish(7, /*usesSlots=*/true);
      }
    }
    EXPECT_EQ(covered, bytes);
  }
}

TEST(ShmBuffer, ASleeperIsRungByTheLastRankUntilItDisarms) {
  constexpr std::size_t kSlotBytes = 1024;
  const os::FileDescriptor file =
      os::SharedMemory::createFile(engines::ShmBuffer::bytesFor(3, kSlotBytes));
  transport::Doorbell doorbell;
  const transport::Doorbell others;
  engines::ShmBuffer sleeper(os::SharedMemory(file), 0, 3, kSlotBytes, doorbell);
  engines::ShmBuffer early(os::SharedMemory(file), 1, 3, kSlotBytes, others);
  engines::ShmBuffer late(os::SharedMemory(file), 2, 3, kSlotBytes, others);
  const auto isRung = [&] {
    pollfd descriptor{doorbell.descriptor(), POLLIN, 0};
    return poll(&descriptor, 1, 0) == 1;
  };

  for (const bool disarms : {false, true, false}) {
    progress::SleepPlan plan;
    sleeper.publish(7);
    sleeper.arm(plan);
    EXPECT_GT(plan.until, Deadline::min());
    EXPECT_LT(plan.until, Deadline::max()) << "a ring that races with arming may be lost";
    early.publish(7);
    EXPECT_FALSE(isRung());
    sleeper.arm(plan);
    if (disarms) sleeper.disarm();
    late.publish(7);
    EXPECT_EQ(isRung(), !disarms);
    EXPECT_EQ(sleeper.poll(), engines::ShmBuffer::Arrival::kComplete);
    sleeper.disarm();
    doorbell.clear();
  }
}

// Two ranks refill their slots as they read them, unless a rank's own buffer is strided.
TEST(ShmBuffer, TwoRanksReduceBuffersThatEndAnywhereInAStep) {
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
}  // namespace wigwag::detail::communicator
