#include <array>
#include <atomic>
#include <barrier>
#include <fstream>
#include <latch>
#include <thread>

#include "communicator/group.h"
#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Groups);
WIGWAG_ON_EACH_PLACEMENT(Requests);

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
    {
      const Communicator ended = std::move(world);
    }
    EXPECT_THAT(membersOf(group, rank), ElementsAre(3, 0, 1));
    expectAllreduceWorks(group, 200'000);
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
    const auto census = [&] {
      together.arrive_and_wait();
      const std::pair counts(countOwn("task"), countOwn("fd"));
      together.arrive_and_wait();
      return counts;
    };
    std::vector<int> all(3);
    std::vector<int> got(3);
    world.alltoall(std::span(all), std::span(got));
    const auto [threads, descriptors] = census();
    std::vector<Communicator> groups;
    for (int i = 0; i < 30; ++i) {
      groups.emplace_back(store, world.rank(), 3, place(testOptions(), GetParam(), world.rank()));
      expectAllreduceWorks(groups.back());
    }
    const auto [threadsNow, descriptorsNow] = census();
    EXPECT_EQ(threadsNow, threads);
    EXPECT_LT(descriptorsNow, descriptors + 30);  // one each would be 90; links come up lazily
  });
}

std::ptrdiff_t countArenas() {
  std::ifstream maps("/proc/self/maps");
  std::ptrdiff_t count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:") != line.npos;
  return count;
}

TEST(ManyGroups, LeakNothing) {
  const std::array before{countOwn("fd"), countArenas()};
  std::barrier together(2);
  runRanks(2, Placement::kOneHost, [&](Communicator& world) {
    const auto churn = [&](int groups) {
      for (int i = 0; i < groups; ++i) world.subgroup(std::array{i % 2, 1 - i % 2}).barrier();
      together.arrive_and_wait();
      const std::array<std::ptrdiff_t, 3> held{
          countOwn("task"), countArenas(),
          static_cast<std::ptrdiff_t>(detail::Group::of(world).budget().granted())};
      together.arrive_and_wait();
      return held;
    };
    const auto early = churn(10);
    const auto descriptors = countOwn("fd");
    EXPECT_EQ(churn(1000), early);
    waitUntil([&] { return countOwn("fd") <= descriptors + 2; });
  });
  EXPECT_EQ((std::array{countOwn("fd"), countArenas()}), before);
}

TEST(ManyGroups, StayWithinTheMemoryLimitAndThenNameIt) {
  Options options = testOptions();
  options.memoryLimit = 1 << 20;
  runRanks(
      2, Placement::kOneHost,
      [](Communicator& world) {
        std::vector<Communicator> groups;
        const auto error = errorOf<ResourceError>([&] {
          while (groups.size() < 1000) groups.push_back(world.subgroup(std::array{0, 1}));
        });
        EXPECT_THAT(error.what(), HasSubstr("WIGWAG_MEMORY_LIMIT"));
        EXPECT_GT(groups.size(), 50);
        expectAllreduceWorks(groups.back(), 100'000);
        expectAllreduceWorks(world);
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

TEST_P(Requests, EndInCallOrderWithNobodyWaiting) {
  runRanks(3, GetParam(), [](Communicator& world) {
    std::vector<std::vector<float>> buffers(20);
    std::vector<Request> requests;
    std::vector<std::size_t> order;
    std::latch posted(1);
    // The first callback holds the others back until all are in place.
    const Request gate = world.rank() == 0 ? world.barrierAsync() : Request();
    if (world.rank() == 0) gate.onDone([&](const std::exception_ptr&) { posted.wait(); });
    std::array<int, 1> go{};
    if (world.rank() != 0) {
      world.receive(std::span(go), 0);
      world.barrier();
    }
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      buffers[i] = patternOf<float>(world.rank(), i % 3 == 0 ? 100'000 : i);
      requests.push_back(world.allreduceAsync(std::span(buffers[i])));
      if (world.rank() == 0)
        requests.back().onDone([&order, i](const std::exception_ptr&) { order.push_back(i); });
    }
    posted.count_down();
    for (int other = 1; world.rank() == 0 && other < 3; ++other) world.send(std::span(go), other);
    waitUntil([&] { return requests.back().isDone(); });
    for (const auto& buffer : buffers)
      EXPECT_TRUE(buffer == sumOfPatterns<float>(3, buffer.size()));
    EXPECT_EQ(order.size(), world.rank() == 0 ? buffers.size() : 0);
    EXPECT_TRUE(std::ranges::is_sorted(order));
  });
}

TEST_P(Requests, LetACallbackMakeBlockingCalls) {
  runRanks(2, GetParam(), [](Communicator& world) {
    std::atomic<bool> ran = false;
    if (world.rank() == 1) std::this_thread::sleep_for(20ms);
    const Request first = world.barrierAsync();
    first.onDone([&](const std::exception_ptr& error) {
      EXPECT_FALSE(error);
      if (world.rank() == 1) std::this_thread::sleep_for(20ms);
      expectAllreduceWorks(world, 100'000);
      std::array value{world.rank()};
      world.send(std::span(value), 1 - world.rank());
      world.receive(std::span(value), 1 - world.rank());
      ran = value[0] == 1 - world.rank();
    });
    waitUntil([&] { return first.isDone(); });
    EXPECT_TRUE(ran);
  });
}

TEST_P(Requests, GoOnAfterATimedWaitAndOutliveTheirCommunicator) {
  std::latch waited(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    auto values = patternOf<float>(world.rank(), 1000);
    if (world.rank() == 1) waited.wait();
    const Request request = world.allreduceAsync(std::span(values));
    if (world.rank() == 0) {
      EXPECT_FALSE(request.waitFor(20ms));
      waited.count_down();
    }
    {
      const Communicator ended = std::move(world);
    }
    EXPECT_TRUE(request.isDone());
    request.wait();
    EXPECT_EQ(values, sumOfPatterns<float>(2, 1000));
  });
}

}  // namespace
}  // namespace wigwag::test
