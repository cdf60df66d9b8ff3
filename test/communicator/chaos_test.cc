// Kills, freezes and delays random ranks at random moments of random calls. Every call must give
// the right answer or the right error, in time, and the survivors must go on together.

#include "test/support/chaos.h"

#include <array>
#include <csignal>
#include <thread>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

enum class Fault : std::uint8_t { kDelay, kKill, kTwoKills, kFreeze };

struct Scenario {
  explicit Scenario(Random& random)
      : size(3 + draw(random, 4)),
        placement(kPlacements.at(static_cast<std::size_t>(draw(random, kPlacements.size())))),
        fault(std::array{Fault::kDelay, Fault::kDelay, Fault::kDelay, Fault::kKill, Fault::kKill,
                         Fault::kKill, Fault::kKill, Fault::kTwoKills, Fault::kTwoKills,
                         Fault::kTwoKills, Fault::kTwoKills, Fault::kFreeze}
                  .at(static_cast<std::size_t>(draw(random, 12)))),
        callSeed(static_cast<unsigned>(random())) {
    if (fault != Fault::kDelay) victims.push_back(draw(random, size));
    if (fault == Fault::kTwoKills)
      victims.push_back((victims[0] + 1 + draw(random, size - 1)) % size);
    std::ranges::sort(victims);
  }

  bool isVictim(int rank) const { return std::ranges::binary_search(victims, rank); }

  int size;
  Placement placement;
  Fault fault;
  unsigned callSeed;
  std::vector<int> victims;
};

struct SharedState {
  std::atomic<int> ready;
  std::atomic<bool> isOver;  // the faults have all been injected
};

// Makes calls until the faults are over and a few more have succeeded, shrinking when one fails.
void runRank(Communicator& world, const Scenario& scenario, SharedState& state) {
  const int original = world.rank();
  std::vector<int> members(static_cast<std::size_t>(world.size()));
  bool knowsMembers = false;
  ++state.ready;
  waitUntil([&] { return state.ready == scenario.size; });
  if (scenario.fault == Fault::kFreeze) world.setTimeout(2s);

  for (int failures = 0;; ++failures) {
    ASSERT_LE(failures, std::ssize(scenario.victims));
    Random random(scenario.callSeed);
    Clock::time_point callBegan;
    try {
      callBegan = Clock::now();
      members.resize(static_cast<std::size_t>(world.size()));
      knowsMembers = false;
      world.allgather(std::span(&original, 1), std::span(members));
      knowsMembers = true;
      for (std::array isOver{false}; !isOver[0];) {
        for (int call = 0; call < 4; ++call) {
          callBegan = Clock::now();
          makeCheckedCall(world, random);
        }
        isOver[0] = state.isOver;
        world.allreduce(std::span(isOver), ReduceOp::kMin);
      }
      break;
    } catch (const Error& error) {
      EXPECT_LT(Clock::now() - callBegan, kPromptly) << error.what();
      EXPECT_EQ(dynamic_cast<const TimeoutError*>(&error) != nullptr,
                scenario.fault == Fault::kFreeze)
          << error.what();
      EXPECT_FALSE(error.ranks().empty()) << error.what();
      for (const int blamed : error.ranks()) {
        if (failures > 0 && !knowsMembers) break;
        const int named = failures == 0 ? blamed : members.at(static_cast<std::size_t>(blamed));
        EXPECT_TRUE(scenario.isVictim(named)) << "a bystander is blamed: " << error.what();
      }
    }
    world.setTimeout(1min);
    world = world.shrink();
  }
  EXPECT_EQ(world.size(), scenario.size - std::ssize(scenario.victims));
  for (const int member : members) EXPECT_FALSE(scenario.isVictim(member));
}

void runRound(unsigned seed) {
  Random random(seed);
  const Scenario scenario(random);
  const Shared<SharedState> state;
  Options options = testOptions();
  // A rank that freezes in a call is waited for that long.
  if (scenario.fault == Fault::kFreeze) options.linkTimeout = 1s;
  RankProcesses ranks(
      scenario.size, scenario.placement,
      [&](Communicator& world) { runRank(world, scenario, *state); }, options);
  const auto pauseAtRandom = [&](int mostMicroseconds) {
    std::this_thread::sleep_for(std::chrono::microseconds(draw(random, mostMicroseconds)));
  };
  waitUntil([&] { return state->ready == scenario.size; });

  for (int delays = draw(random, scenario.fault == Fault::kDelay ? 6 : 2); delays > 0; --delays) {
    const int rank = draw(random, scenario.size);
    pauseAtRandom(10'000);
    ranks.signal(rank, SIGSTOP);
    pauseAtRandom(30'000);
    ranks.signal(rank, SIGCONT);
  }
  for (const int victim : scenario.victims) {
    pauseAtRandom(1 << (8 + draw(random, 8)));
    ranks.signal(victim, scenario.fault == Fault::kFreeze ? SIGSTOP : SIGKILL);
  }
  ranks.awaitSignals(scenario.victims);
  state->isOver = true;
  ranks.joinAllBut(scenario.victims);
}

TEST(Chaos, EveryCallGivesTheRightAnswerOrTheRightError) { runChaosRounds(24, runRound); }

}  // namespace
}  // namespace wigwag::test
