// Connections between hosts that are closed while nothing uses them.

#include <atomic>
#include <barrier>
#include <csignal>
#include <latch>
#include <thread>

#include "test/communicator/helpers.h"
#include "test/support/chaos.h"

namespace wigwag::test {
namespace {

// Of 8 ranks, those 3 apart are no neighbours.
constexpr int kRanksWithStrangers = 8;

const detail::mesh::Peer& peerAt(const Communicator& world, int distance) {
  return detail::communicator::Group::of(world).roster().peer((world.rank() + distance) %
                                                              world.size());
}

Options withDirectAlgorithms() {
  Options options = testOptions();
  options.algorithm = Algorithm::kDirect;
  options.timeout = options.linkTimeout = 1000h;  // the clock jumps by minutes
  return options;
}

void awaitClosing(const Communicator& world) {
  waitUntil([&] {
    if (world.rank() == 0) advanceClock(detail::timing::kUnusedTimeout);
    return !peerAt(world, 3).isControlConnected() && !peerAt(world, 5).isControlConnected();
  });
}

// Rank 0 keeps the clock going until all are done.
void closeStrangers(const Communicator& world, std::atomic<int>& done, int target) {
  awaitClosing(world);
  ++done;
  waitUntil([&] {
    if (world.rank() == 0) advanceClock(detail::timing::kUnusedTimeout);
    return done >= target;
  });
}

TEST(UnusedConnections, AreClosedAndMadeAgainAtTheNextCall) {
  const ScopedTestClock clock;
  std::atomic<int> done = 0;
  std::barrier together(kRanksWithStrangers);
  const auto body = [&](Communicator& world) {
    for (int turn = 1; turn <= 3; ++turn) {
      expectAllreduceWorks(world, 1'000'000);
      EXPECT_TRUE(peerAt(world, 3).isControlConnected());
      together.arrive_and_wait();
      const std::ptrdiff_t before = world.rank() == 0 ? countOwn("fd") : 0;
      together.arrive_and_wait();
      closeStrangers(world, done, turn * world.size());
      EXPECT_TRUE(peerAt(world, 1).isControlConnected());
      // Each rank has two strangers, with a control connection and a link to each. A frame that
      // crosses the closing opens them again, until the next jump of the clock.
      if (world.rank() == 0) {
        waitUntil([&] {
          advanceClock(detail::timing::kUnusedTimeout);
          return countOwn("fd") <= before - 3 * world.size();
        });
      }
      together.arrive_and_wait();
    }
    EXPECT_EQ(peerAt(world, 3).faultCounts().linkBreaks, 0U);
    EXPECT_EQ(peerAt(world, 3).faultCounts().controlBreaks, 0U);
  };
  runRanks(kRanksWithStrangers, Placement::kTcp, body, withDirectAlgorithms());
}

TEST(UnusedConnections, StayOpenBetweenRanksThatExchangeMessages) {
  const ScopedTestClock clock;
  std::latch connected(kRanksWithStrangers);
  std::latch closed(kRanksWithStrangers - 2);
  const auto body = [&](Communicator& world) {
    expectAllreduceWorks(world);
    std::array value{world.rank()};
    if (world.rank() == 3) world.send(std::span(value), 0);
    if (world.rank() == 0) world.receive(std::span(value), 3);
    connected.arrive_and_wait();  // the jumps of the clock would use up a dial's time
    if (world.rank() != 0 && world.rank() != 3) {
      awaitClosing(world);
      closed.count_down();
    }
    waitUntil([&] {
      if (world.rank() == 0) advanceClock(detail::timing::kUnusedTimeout);
      return closed.try_wait();
    });
    EXPECT_TRUE(world.rank() != 0 || peerAt(world, 3).isControlConnected());
    expectAllreduceWorks(world);
  };
  runRanks(kRanksWithStrangers, Placement::kTcp, body, withDirectAlgorithms());
}

// Calls begin at every step of the closing.
TEST(UnusedConnections, LoseNothingIfTheyAreUsedJustAsTheyClose) {
  const ScopedTestClock clock;
  runChaosRounds(1, [](unsigned seed) {
    const auto body = [&](Communicator& world) {
      Random same(seed);
      Random own(seed * 100 + world.rank());
      for (int call = 0; call < 60; ++call) {
        expectAllreduceWorks(world, 1 + draw(same, 100'000));
        for (int beats = draw(same, 10); beats > 0; --beats) {
          if (world.rank() == 0) advanceClock(detail::timing::kUnusedTimeout);
          std::this_thread::sleep_for(std::chrono::microseconds(2000 + draw(own, 6000)));
        }
      }
    };
    runRanks(kRanksWithStrangers, Placement::kTcp, body, withDirectAlgorithms());
  });
}

TEST(UnusedConnections, HideNeitherADeathNorALeave) {
  for (const bool dies : {true, false}) {
    const ScopedTestClock clock;
    const Shared<std::atomic<int>> connected;
    const Shared<std::atomic<int>> done;
    const auto body = [&](Communicator& world) {
      expectAllreduceWorks(world);
      ++*connected;
      waitUntil([&] { return *connected == world.size(); });
      closeStrangers(world, *done, world.size());
      if (world.rank() == 3) return dies ? void(raise(SIGKILL)) : void();
      const auto error = errorOf<PeerError>([&] { expectAllreduceWorks(world); });
      EXPECT_THAT(error.what(), HasSubstr(dies ? "died" : "left"));
      EXPECT_THAT(error.ranks(), ElementsAre(3)) << error.what();
      world = world.shrink();
      EXPECT_EQ(world.size(), kRanksWithStrangers - 1);
      expectAllreduceWorks(world);
    };
    RankProcesses(kRanksWithStrangers, Placement::kTcp, body, withDirectAlgorithms())
        .joinAllBut({3});
  }
}

}  // namespace
}  // namespace wigwag::test
