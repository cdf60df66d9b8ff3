// Kills, freezes and delays random ranks at random moments of random calls. Every call must give
// the right answer or the right error, in time, and the survivors must go on together.
//
// CHAOS_ROUNDS sets the number of rounds, and CHAOS_SEED the first round's seed.

#include <array>
#include <csignal>
#include <cstdlib>
#include <random>
#include <thread>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

using Random = std::mt19937;

int draw(Random& random, int bound) { return std::uniform_int_distribution(0, bound - 1)(random); }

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

struct Stage {
  std::atomic<int> ready;
  std::atomic<bool> isOver;  // the faults have all been dealt
};

// The same draws on every rank give the same call.
void makeCheckedCall(Communicator& group, Random& random) {
  const int rank = group.rank();
  const int size = group.size();
  const auto count = static_cast<std::size_t>(draw(random, 1 << draw(random, 17)));
  const auto whole = count * static_cast<std::size_t>(size);
  const int root = draw(random, size);
  const auto partOf = [&](const std::vector<int>& all, int part) {
    const auto first = all.begin() + part * static_cast<std::ptrdiff_t>(count);
    return std::vector(first, first + static_cast<std::ptrdiff_t>(count));
  };
  const auto fromEach = [&](const std::function<std::vector<int>(int)>& part) {
    std::vector<int> all;
    for (int other = 0; other < size; ++other) std::ranges::copy(part(other), back_inserter(all));
    return all;
  };

  const int kind = draw(random, 8);
  std::vector<int> input = patternOf<int>(rank, kind == 4 || kind == 5 ? whole : count);
  std::vector<int> output(kind == 3 || kind == 5 ? whole : count);
  std::vector<int> expected;
  if (kind == 0) {
    group.allreduce(std::span(input), std::span(output));
    expected = sumOfPatterns<int>(size, count);
  } else if (kind == 1) {
    const Request first = group.allreduceAsync(std::span(input), std::span(output));
    const Request second = group.barrierAsync();
    first.wait();
    second.wait();
    expected = sumOfPatterns<int>(size, count);
  } else if (kind == 2) {
    group.broadcast(std::span(input), std::span(output), root);
    expected = patternOf<int>(root, count);
  } else if (kind == 3) {
    group.allgather(std::span(input), std::span(output));
    expected = fromEach([&](int other) { return patternOf<int>(other, count); });
  } else if (kind == 4) {
    group.reduceScatter(std::span(input), std::span(output));
    expected = partOf(sumOfPatterns<int>(size, whole), rank);
  } else if (kind == 5) {
    group.alltoall(std::span(input), std::span(output));
    expected = fromEach([&](int other) { return partOf(patternOf<int>(other, whole), rank); });
  } else if (kind == 6) {
    group.reduce(std::span(input), std::span(output), root);
    expected = rank == root ? sumOfPatterns<int>(size, count) : output;
  } else {
    const Request sending = group.sendAsync(std::span(input), (rank + root) % size);
    const int source = (rank + size - root) % size;
    group.receive(std::span(output), source);
    sending.wait();
    expected = patternOf<int>(source, count);
  }
  EXPECT_TRUE(output == expected) << "a wrong result from call kind " << kind << " of " << count;
}

// Makes calls until the faults are over and a few more have succeeded, shrinking when one fails.
void takePart(Communicator& world, const Scenario& scenario, Stage& stage) {
  const int original = world.rank();
  std::vector<int> members(static_cast<std::size_t>(world.size()));
  bool knowsMembers = false;
  ++stage.ready;
  waitUntil([&] { return stage.ready == scenario.size; });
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
        isOver[0] = stage.isOver;
        world.allreduce(std::span(isOver), ReduceOp::kMin);
      }
      break;
    } catch (const Error& error) {
      EXPECT_LT(Clock::now() - callBegan, kPromptly) << error.what();
      EXPECT_EQ(dynamic_cast<const TimeoutError*>(&error) != nullptr,
                scenario.fault == Fault::kFreeze)
          << error.what();
      EXPECT_FALSE(error.ranks().empty()) << error.what();
      for (const int guilty : error.ranks()) {
        if (failures > 0 && !knowsMembers) break;
        const int named = failures == 0 ? guilty : members.at(static_cast<std::size_t>(guilty));
        EXPECT_TRUE(scenario.isVictim(named)) << "a bystander is blamed: " << error.what();
      }
    }
    world.setTimeout(1min);
    world = world.shrink();
  }
  EXPECT_EQ(world.size(), scenario.size - std::ssize(scenario.victims));
  for (const int member : members) EXPECT_FALSE(scenario.isVictim(member));
}

void playRound(unsigned seed) {
  SCOPED_TRACE("CHAOS_SEED=" + std::to_string(seed));
  Random random(seed);
  const Scenario scenario(random);
  const Shared<Stage> stage;
  RankProcesses ranks(scenario.size, scenario.placement,
                      [&](Communicator& world) { takePart(world, scenario, *stage); });
  const auto dawdle = [&](int mostMicroseconds) {
    std::this_thread::sleep_for(std::chrono::microseconds(draw(random, mostMicroseconds)));
  };
  waitUntil([&] { return stage->ready == scenario.size; });

  for (int delays = draw(random, scenario.fault == Fault::kDelay ? 6 : 2); delays > 0; --delays) {
    const int rank = draw(random, scenario.size);
    dawdle(10'000);
    ranks.signal(rank, SIGSTOP);
    dawdle(30'000);
    ranks.signal(rank, SIGCONT);
  }
  for (const int victim : scenario.victims) {
    dawdle(1 << (8 + draw(random, 8)));
    ranks.signal(victim, scenario.fault == Fault::kFreeze ? SIGSTOP : SIGKILL);
  }
  ranks.awaitSignals(scenario.victims);
  stage->isOver = true;
  ranks.joinAllBut(scenario.victims);
}

unsigned numberIn(const char* variable, unsigned usual) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): no threads here
  return text != nullptr ? static_cast<unsigned>(std::stoul(text)) : usual;
}

TEST(Chaos, EveryCallGivesTheRightAnswerOrTheRightError) {
  const unsigned first = numberIn("CHAOS_SEED", 1);
  const unsigned rounds = numberIn("CHAOS_ROUNDS", 24);
  for (unsigned seed = first; seed < first + rounds && !HasFailure(); ++seed) playRound(seed);
}

}  // namespace
}  // namespace wigwag::test
