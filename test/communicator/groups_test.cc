#include <array>
#include <barrier>
#include <latch>
#include <numeric>
#include <thread>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Groups);

std::vector<int> membersOf(Communicator& group, int worldRank) {
  std::vector<int> members(static_cast<std::size_t>(group.size()));
  group.allgather(std::span(&worldRank, 1), std::span(members));
  return members;
}

TEST_P(Groups, SplitByColourAndRankByKey) {
  runRanks(7, GetParam(), [](Communicator& world) {
    const int rank = world.rank();
    auto group = world.split(rank == 3 ? kNoColour : rank % 2, rank < 4 ? 0 : -rank);
    ASSERT_EQ(group.has_value(), rank != 3);
    if (!group) return;
    const auto expected = rank % 2 == 0 ? std::vector{6, 4, 0, 2} : std::vector{5, 1};
    EXPECT_EQ(membersOf(*group, rank), expected);
    expectAllreduceWorks(*group);
  });
}

TEST_P(Groups, FromAListNeedOnlyTheirMembersAndOutliveTheirParent) {
  runRanks(4, GetParam(), [](Communicator& world) {
    const int rank = world.rank();
    if (rank == 2) return;
    Communicator group = world.subgroup(std::array{3, 0, 1});
    leave(world);
    EXPECT_THAT(membersOf(group, rank), ElementsAre(3, 0, 1));
    expectAllreduceWorks(group, 200'000);
  });
}

TEST_P(Groups, ThatListARankThatHasLeftFailEachTimeAndSpareTheirParent) {
  std::latch finished(3);
  runRanks(4, GetParam(), [&](Communicator& world) {
    if (world.rank() == 1) return;
    for (int attempt = 0; attempt < 5; ++attempt) {
      const auto error = errorOf<PeerError>([&] { world.subgroup(std::array{0, 1, 2, 3}); });
      EXPECT_THAT(error.ranks(), ElementsAre(1)) << error.what();
    }
    Communicator rest = world.subgroup(std::array{0, 2, 3});
    expectAllreduceWorks(rest);
    finished.arrive_and_wait();
  });
}

// Rank 17 is the only child of rank 1 in the tree through which the members form their group.
TEST(ALargeSubgroup, FormsThroughATreeThatNamesAMissingMember) {
  std::vector<int> all(18);
  std::iota(all.begin(), all.end(), 0);
  for (const bool leaves : {true, false}) {
    std::latch failed(17);
    std::latch rootWaits(1);
    runRanks(18, Placement::kOneHost, [&](Communicator& world) {
      Communicator group = world.subgroup(all);
      EXPECT_EQ(membersOf(group, world.rank()), all);
      if (world.rank() == 17) return leaves ? void() : failed.wait();
      const std::jthread other([&] {
        if (!leaves) setTimeoutOnceRootWaits(world, 1, rootWaits, 1s);
      });
      const auto error = errorOf<Error>([&] { world.subgroup(all); });
      EXPECT_THAT(error.ranks(), ElementsAre(17)) << error.what();
      failed.arrive_and_wait();
    });
  }
}

TEST(ALargeSubgroup, DoesNotBlameAParentThatCameLateButInTime) {
  std::vector<int> all(18);
  std::iota(all.begin(), all.end(), 0);
  std::latch failed(17);
  std::latch ready(18);
  std::latch isTimeForParent(1);
  const ScopedTestClock clock;
  runRanks(18, Placement::kOneHost, [&](Communicator& world) {
    world.subgroup(all);  // makes the tree's links before the clock runs fast
    world.setTimeout(20s);
    ready.arrive_and_wait();
    if (world.rank() == 17) return failed.wait();
    if (world.rank() == 1) isTimeForParent.wait();
    // The clock runs fast only while ranks wait, and no further than the parent's timeout.
    const std::jthread time([&] {
      if (world.rank() == 0) {
        awaitBlockedOn(world, 1, 200ms);
        advanceClockInSteps(10s);
        isTimeForParent.count_down();
      } else if (world.rank() == 1) {
        awaitBlockedOn(world, 17, 200ms);
        advanceClockInSteps(20s);
      }
    });
    const auto error = errorOf<Error>([&] { world.subgroup(all); });
    EXPECT_THAT(error.ranks(), ElementsAre(17)) << error.what();
    failed.arrive_and_wait();
  });
}

TEST_P(Groups, ThatOverlapServeDifferentThreadsAtOnce) {
  runRanks(4, GetParam(), [](Communicator& world) {
    std::vector<Communicator> groups;
    for (int leftOut = 0; leftOut < 4; ++leftOut) {
      if (auto group = world.split(world.rank() == leftOut ? kNoColour : 0))
        groups.push_back(std::move(*group));
    }
    runThreads(3, [&](int thread) {
      for (int i = 0; i < 30; ++i)
        expectAllreduceWorks(groups[static_cast<std::size_t>(thread)], i % 5 == 0 ? 100'000 : 17);
    });
  });
}

TEST_P(Groups, ThatAreNotServedBlockNoOther) {
  runRanks(2, GetParam(), [](Communicator& world) {
    Communicator other = world.subgroup(std::array{0, 1});
    auto values = patternOf<int>(world.rank(), 4'000'000);
    Request stuck;
    if (world.rank() == 0) stuck = other.broadcastAsync(std::span(values), 0);
    for (int i = 0; i < 5; ++i) expectAllreduceWorks(world, 200'000);
    if (world.rank() == 1) other.broadcast(std::span(values), 0);
    stuck.wait();
    EXPECT_TRUE(values == patternOf<int>(0, values.size()));
  });
}

TEST_P(Groups, FailAlone) {
  runRanks(3, GetParam(), [](Communicator& world) {
    Communicator group = world.subgroup(std::array{0, 1, 2});
    world.barrier();
    if (world.rank() == 1) group.abort("enough");
    errorOf<AbortError>([&] { expectAllreduceWorks(group, 500'000); });
    expectAllreduceWorks(world, 500'000);
  });
}

// Torch makes each group from a store of its own, with no parent.
TEST_P(Groups, ShareThreadsAndDescriptorsAlsoWithNoParent) {
  std::barrier together(3);
  const auto store = std::make_shared<MemoryStore>();
  runRanks(3, GetParam(), [&](Communicator& world) {
    const auto countResources = [&] {
      together.arrive_and_wait();
      const std::pair counts(countOwn("task"), countOwn("fd"));
      together.arrive_and_wait();
      return counts;
    };
    std::vector<int> all(3);
    std::vector<int> got(3);
    world.alltoall(std::span(all), std::span(got));
    const auto [threads, descriptors] = countResources();
    std::vector<Communicator> groups;
    for (int i = 0; i < 30; ++i) {
      groups.emplace_back(store, world.rank(), 3, place(testOptions(), GetParam(), world.rank()));
      expectAllreduceWorks(groups.back());
    }
    const auto [threadsNow, descriptorsNow] = countResources();
    EXPECT_EQ(threadsNow, threads);
    EXPECT_LT(descriptorsNow, descriptors + 30);  // one each would be 90; links come up lazily
  });
}

TEST(ManyGroups, LeakNothing) {
  const std::array before{countOwn("fd"), countSharedMappings()};
  std::barrier together(2);
  runRanks(2, Placement::kOneHost, [&](Communicator& world) {
    const auto churn = [&](int groups) {
      for (int i = 0; i < groups; ++i) world.subgroup(std::array{i % 2, 1 - i % 2}).barrier();
      together.arrive_and_wait();
      const std::array<std::ptrdiff_t, 3> held{
          countOwn("task"), countSharedMappings(),
          static_cast<std::ptrdiff_t>(detail::communicator::Group::of(world).budget().granted())};
      together.arrive_and_wait();
      return held;
    };
    const auto early = churn(10);
    const auto descriptors = countOwn("fd");
    EXPECT_EQ(churn(1000), early);
    waitUntil([&] { return countOwn("fd") <= descriptors + 2; });
  });
  EXPECT_EQ((std::array{countOwn("fd"), countSharedMappings()}), before);
}

TEST(ManyGroups, StayWithinTheMemoryLimitAndThenNameIt) {
  Options options = testOptions();
  options.memoryLimit = 1 << 20;
  runRanks(
      2, Placement::kOneHost,
      [](Communicator& world) {
        std::vector<Communicator> groups;
        Clock::time_point callBegan;
        try {
          while (groups.size() < 1000) {
            callBegan = Clock::now();
            groups.push_back(world.subgroup(std::array{0, 1}));
          }
          ADD_FAILURE() << "every call succeeded";
        } catch (const ResourceError& error) {
          EXPECT_LT(Clock::now() - callBegan, kPromptly);
          EXPECT_THAT(error.what(), HasSubstr("WIGWAG_MEMORY_LIMIT"));
        }
        EXPECT_GT(groups.size(), 50);
        expectAllreduceWorks(groups.back(), 100'000);
        expectAllreduceWorks(world);
        EXPECT_THAT(errorOf<ResourceError>([&] { groups.back().shrink(); }).what(),
                    HasSubstr("WIGWAG_MEMORY_LIMIT"));
      },
      options);
}

TEST(GroupArguments, AreRefusedAndLeaveTheCommunicatorUsable) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    EXPECT_THROW(world.split(-2), ArgumentError);
    EXPECT_THROW(world.subgroup(std::array{0, 1, 2}), ArgumentError);
    EXPECT_THROW(world.subgroup(std::array{0, 1, 1}), ArgumentError);
    EXPECT_THROW(world.subgroup(std::array{1 - world.rank()}), ArgumentError);
    EXPECT_THROW(world.setTimeout(0ms), ArgumentError);
    Communicator moved = std::move(world);
    EXPECT_THROW(world.barrier(), ArgumentError);  // NOLINT(bugprone-use-after-move)
    expectAllreduceWorks(moved);
  });
}

}  // namespace
}  // namespace wigwag::test
