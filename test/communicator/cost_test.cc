// What many pending calls, many peers on a host and many groups cost: in work and in memory.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <fstream>
#include <latch>
#include <map>
#include <numeric>
#include <sstream>

#include "communicator/p2p/tag_matcher.h"
#include "communicator/progress/call_queue.h"
#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

detail::communicator::Group& internalsOf(const Communicator& group) {
  return detail::communicator::Group::of(group);
}

// One value and one request for each of many calls.
struct ManyCalls {
  static constexpr int kCount = WIGWAG_SANITIZED ? 5000 : 100'000;
  static constexpr std::uint64_t kMostVisits = std::uint64_t{5} * kCount;

  explicit ManyCalls(int rank) : values(patternOf<int>(rank, kCount)) {}

  std::span<int> at(int call) { return std::span(values).subspan(call, 1); }
  void waitForAll() const {
    for (const Request& request : requests) request.wait();
  }

  std::vector<int> values;
  std::vector<Request> requests;
};

TEST(PendingCollectives, AreNotVisitedEachTimeTheFirstStalls) {
  std::latch posted(1);
  runRanks(2, Placement::kOneHost, [&](Communicator& world) {
    ManyCalls calls(world.rank());
    if (world.rank() == 1) posted.wait();
    for (int call = 0; call < ManyCalls::kCount; ++call) {
      calls.requests.push_back(world.allreduceAsync(calls.at(call)));
      calls.requests.back().setTimeout(1h);
    }
    if (world.rank() == 0) posted.count_down();
    calls.waitForAll();
    EXPECT_TRUE(calls.values == sumOfPatterns<int>(2, ManyCalls::kCount));
    EXPECT_LE(internalsOf(world).calls().visits(), ManyCalls::kMostVisits);
  });
}

TEST(PendingCollectives, ArePassedOverOnceWhileCallbacksWait) {
  std::latch posted(1);
  runRanks(2, Placement::kOneHost, [&](Communicator& world) {
    ManyCalls calls(world.rank());
    if (world.rank() == 1) {
      posted.wait();
      for (int call = 0; call < ManyCalls::kCount; ++call) world.allreduce(calls.at(call));
      return;
    }
    std::vector<int> order;
    for (int call = 0; call < ManyCalls::kCount; ++call)
      calls.requests.push_back(world.allreduceAsync(calls.at(call)));
    // The first callback waits for the last call, and then for one that it has passed over.
    constexpr int kLast = ManyCalls::kCount - 1;
    constexpr int kMiddle = kLast / 2;
    for (int call = 0; call < ManyCalls::kCount; ++call) {
      calls.requests[call].onDone([&, call](const std::exception_ptr&) {
        order.push_back(call);
        if (call > 0) return;
        calls.requests[kLast].wait();
        calls.requests[kMiddle].wait();
      });
    }
    posted.count_down();
    calls.waitForAll();
    std::vector<int> expected{0, kLast, kMiddle};
    for (int call = 1; call < kLast; ++call) {
      if (call != kMiddle) expected.push_back(call);
    }
    EXPECT_TRUE(order == expected);
    EXPECT_LE(internalsOf(world).calls().visits(), ManyCalls::kMostVisits);
  });
}

TEST(PendingMessages, MeetInOppositeOrdersWhicheverSideIsFirst) {
  for (const int first : {0, 1}) {
    runRanks(3, Placement::kOneHost, [&](Communicator& world) {
      ManyCalls calls(world.rank());
      const std::array<std::vector<int>, 3> sources{{{1}, {kAnySource}, {1, 2}}};
      if (world.rank() != first) world.barrier();
      for (int call = 0; call < ManyCalls::kCount && world.rank() < 2; ++call) {
        const int opposite = ManyCalls::kCount - 1 - call;
        calls.requests.push_back(world.rank() == 0
                                     ? world.receiveAsync(calls.at(call), sources[call % 3], call)
                                     : world.sendAsync(calls.at(opposite), 0, opposite));
      }
      if (world.rank() == first) world.barrier();
      calls.waitForAll();
      EXPECT_TRUE(calls.values == patternOf<int>(std::max(world.rank(), 1), ManyCalls::kCount));
      EXPECT_LE(internalsOf(world).tagMatcher().visits(), ManyCalls::kMostVisits);
      world.barrier();
    });
  }
}

TEST(PendingMessages, GoToTheOldestReceiveWhateverItsSources) {
  runRanks(3, Placement::kOneHost, [](Communicator& world) {
    const std::array<std::vector<int>, 6> sources{
        {{kAnySource}, {1}, {1, 2}, {1}, {kAnySource}, {0, 1}}};
    std::array<int, sources.size()> values{};
    std::vector<Request> requests;
    for (std::size_t i = 0; i < sources.size() && world.rank() == 0; ++i)
      requests.push_back(world.receiveAsync(std::span(&values[i], 1), sources[i], 7));
    world.barrier();
    for (int value = 1; value <= 6 && world.rank() == 1; ++value)
      world.send(std::span(&value, 1), 0, 7);
    for (const Request& request : requests) request.wait();
    if (world.rank() == 0) {
      EXPECT_THAT(values, ElementsAre(1, 2, 3, 4, 5, 6));
    }
    world.barrier();
  });
}

TEST(PendingMessages, AreNotVisitedEachTimeOnceARankHasLeft) {
  runRanks(3, Placement::kOneHost, [](Communicator& world) {
    if (world.rank() == 2) return;
    ManyCalls calls(world.rank());
    if (world.rank() == 0) {
      for (int call = 0; call < ManyCalls::kCount; ++call)
        calls.requests.push_back(world.receiveAsync(calls.at(call), 1, call));
      errorOf<PeerError>([&] { world.receive(calls.at(0), 2, 0); });
      world.send(std::span<int>(), 1, 0);
    } else {
      world.receive(std::span<int>(), 0, 0);
      for (int call = 0; call < ManyCalls::kCount; ++call) world.send(calls.at(call), 0, call);
    }
    calls.waitForAll();
    EXPECT_TRUE(calls.values == patternOf<int>(1, ManyCalls::kCount));
    EXPECT_LE(internalsOf(world).tagMatcher().visits(), ManyCalls::kMostVisits);
  });
}

TEST(PendingMessages, AreNotVisitedEachTimeOneIsWithdrawnOrDrained) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    ManyCalls calls(world.rank());
    if (world.rank() == 1) {
      world.barrier();
      for (int call = 0; call < ManyCalls::kCount; ++call) world.receive(calls.at(call), 0, call);
      EXPECT_TRUE(calls.values == patternOf<int>(0, ManyCalls::kCount));
      return;
    }
    for (int call = 0; call < ManyCalls::kCount; ++call)
      calls.requests.push_back(world.receiveAsync(calls.at(call), 1, call));
    while (!calls.requests.empty()) calls.requests.pop_back();
    for (int call = 0; call < ManyCalls::kCount; ++call)
      calls.requests.push_back(world.sendAsync(calls.at(call), 1, call));
    world.barrier();
    internalsOf(world).drain();
    EXPECT_TRUE(std::ranges::all_of(calls.requests, &Request::isDone));
    EXPECT_LE(internalsOf(world).tagMatcher().visits(), ManyCalls::kMostVisits);
  });
}

// For each file of shared memory that this process has mapped, the bytes that have been touched.
std::map<std::string, std::size_t> touchedSharedFiles() {
  std::map<std::string, std::size_t> touched;
  std::ifstream maps("/proc/self/smaps");
  std::string inode;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:wigwag") != line.npos) {
      std::istringstream fields(line);
      for (int field = 0; field < 5; ++field) fields >> inode;
    } else if (!inode.empty() && line.starts_with("Rss:")) {
      touched[inode] = std::max<std::size_t>(touched[inode], std::stoull(line.substr(4)) * 1024);
      inode.clear();
    }
  }
  return touched;
}

Options withMemoryLimit(std::size_t bytes) {
  Options options = testOptions();
  options.memoryLimit = bytes;
  return options;
}

TEST(SharedMemoryLinks, BetweenAllPairsTouchNoMoreThanTheRanksAreCharged) {
  constexpr int kRanks = 12;
  const std::size_t limit = std::max(1 << 20, 64 * getpagesize());  // a ring takes a page at least
  constexpr std::size_t kCount = 70'001;  // more than a lap of the largest ring
  std::atomic<std::size_t> charged = 0;
  runRanks(
      kRanks, Placement::kOneHost,
      [&](Communicator& world) {
        const std::vector<int> own = patternOf<int>(world.rank(), kCount);
        for (int distance = 1; distance < kRanks; ++distance) {
          const int source = (world.rank() + kRanks - distance) % kRanks;
          const Request sent =
              world.sendAsync(std::span(own), (world.rank() + distance) % kRanks, 0);
          std::vector<int> got(kCount);
          world.receive(std::span(got), source, 0);
          EXPECT_TRUE(got == patternOf<int>(source, kCount));
        }
        charged += internalsOf(world).budget().granted();
        world.barrier();
        if (world.rank() == 0) {
          std::size_t touched = 0;
          for (const auto& [inode, bytes] : touchedSharedFiles()) touched += bytes;
          EXPECT_GT(touched, 0);
          EXPECT_LE(touched, charged);
          EXPECT_LE(charged, kRanks * limit / 2);
        }
        world.barrier();
      },
      withMemoryLimit(limit));
}

TEST(SharedMemoryLinks, OfASmallJobHaveFullRings) {
  constexpr int kRanks = 8;
  runRanks(kRanks, Placement::kOneHost, [](Communicator& world) {
    EXPECT_GE(internalsOf(world).budget().granted(),
              detail::HostWorkspace::preferred(kRanks, false).bytes +
                  (kRanks - 1) * detail::kShmRingBytes);
  });
}

TEST(SharedMemoryLinks, WithSmallRingsEndEagerSendsThoughTheReceiverIsInNoCall) {
  constexpr std::size_t kMessages = 50;
  constexpr std::size_t kCount = 1000;
  std::latch sent(1);
  runRanks(
      6, Placement::kOneHost,
      [&](Communicator& world) {
        std::vector<int> values = patternOf<int>(world.rank(), kMessages * kCount);
        if (world.rank() > 1) return;
        if (world.rank() == 1) sent.wait();
        for (std::size_t message = 0; message < kMessages; ++message) {
          const auto part = std::span(values).subspan(message * kCount, kCount);
          world.rank() == 0 ? world.send(part, 1, 0) : void(world.receive(part, 0, 0));
        }
        if (world.rank() == 0) sent.count_down();
        EXPECT_TRUE(values == patternOf<int>(0, values.size()));
      },
      withMemoryLimit(1 << 20));
}

TEST(SharedMemoryLinks, AreNoLongerChargedOnceThePeerHasGone) {
  const Communicator alone(std::make_shared<MemoryStore>(), 0, 1, testOptions());
  const detail::MemoryBudget& budget = internalsOf(alone).budget();
  const std::size_t before = budget.granted();
  for (const bool makesLink : {false, true}) {
    const auto store = std::make_shared<MemoryStore>();
    const auto meet = [&](int rank) {
      Communicator pair(store, rank, 2, testOptions());
      if (makesLink) pair.subgroup(std::array{0, 1});
      pair.barrier();
    };
    std::jthread other(meet, 1);
    meet(0);
    other.join();
    waitUntil([&] { return budget.granted() == before; });
  }
}

std::vector<Communicator> makeSubgroups(Communicator& world, std::size_t count) {
  std::vector<int> ranks(static_cast<std::size_t>(world.size()));
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<Communicator> groups;
  while (groups.size() < count) groups.push_back(world.subgroup(ranks));
  return groups;
}

TEST(IdleGroups, OfSixteenRanksLeaveRoomForTenThousand) {
  runRanks(16, Placement::kOneHost, [](Communicator& world) {
    const detail::MemoryBudget& budget = internalsOf(world).budget();
    const std::vector<Communicator> early = makeSubgroups(world, 40);
    const std::size_t before = budget.granted();
    std::vector<Communicator> late = makeSubgroups(world, 1);
    expectAllreduceWorks(late.back(), 100'000);
    EXPECT_LE(10'000 * (budget.granted() - before), budget.left() / 2);
  });
}

TEST(IdleGroups, TakeNoMappingsOrDescriptorsAndWorkAtOnceInOppositeOrders) {
  constexpr std::size_t kGroups = WIGWAG_SANITIZED ? 500 : 10'000;
  constexpr std::size_t kUsed = 250;
  constexpr std::size_t kCount = 301;
  std::barrier together(2);
  runRanks(2, Placement::kOneHost, [&](Communicator& world) {
    std::vector<Communicator> groups = makeSubgroups(world, kGroups);
    const std::size_t idle = internalsOf(world).budget().granted();
    std::vector<std::vector<int>> values(kUsed, patternOf<int>(world.rank(), kCount));
    std::vector<Request> requests;
    for (std::size_t i = 0; i < kUsed; ++i) {
      Communicator& group = groups[(world.rank() == 0 ? i : kUsed - 1 - i) * (kGroups / kUsed)];
      requests.push_back(group.allreduceAsync(std::span(values[i])));
    }
    for (const Request& request : requests) request.wait();
    EXPECT_EQ(std::ranges::count(values, sumOfPatterns<int>(2, kCount)), kUsed);
    EXPECT_EQ(internalsOf(world).budget().granted(), idle);
    together.arrive_and_wait();
    EXPECT_LT(touchedSharedFiles().size(), 50);
    EXPECT_LT(countOwn("fd"), 100);
  });
}

}  // namespace
}  // namespace wigwag::test
