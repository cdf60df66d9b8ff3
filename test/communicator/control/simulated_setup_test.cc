// The rounds of set-up that go through the store, run as they are in simulated time.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <utility>

#include "communicator/control/gossip.h"
#include "rendezvous/bootstrap/store_allgather.h"
#include "test/communicator/control/programs.h"
#include "test/communicator/control/simulated_store.h"
#include "test/support/chaos.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;

constexpr auto kSetUpTimeout = 10s;

// Runs `body(0)` to `body(count - 1)` to their ends, and returns how long that took.
Duration runPrograms(Network& network, int count, const std::function<void(int)>& body) {
  const Duration start = network.now();
  Programs programs(network);
  for (int index = 0; index < count; ++index) programs.start(-1, std::bind_front(body, index));
  network.run(Duration::max(), [] { return false; });
  return network.now() - start;
}

// With parts as long as the real ones.
void runStoreRounds(const std::shared_ptr<Store>& store, int rank, int size) {
  Options options;
  options.timeout = kSetUpTimeout;
  const auto allgather = detail::bootstrap::StoreAllgather::make(
      {store, rank, size, options, nullptr, detail::control::neighboursOf});
  for (int round = 0; round < 3; ++round) {
    const std::string toAll(round == 0 ? 200 : 18, static_cast<char>('a' + round));
    const auto endpointOf = [&](int owner) {
      return round == 2 ? std::string() : fmt::format("{:>150}{}", owner, round);
    };
    const detail::bootstrap::Gathered gathered = allgather->exchange(toAll, endpointOf(rank));

    std::map<int, std::string> expected;
    for (const int other : detail::control::neighboursOf(rank, size))
      if (round < 2) expected[other] = endpointOf(other);
    EXPECT_TRUE(gathered.fromNeighbours == expected);
    ASSERT_EQ(gathered.runs.size(), 1U);
    EXPECT_TRUE(gathered.runs[0].part == toAll && std::cmp_equal(gathered.runs[0].ranks, size));
  }
}

class SimulatedSetUp : public testing::Test {
  void SetUp() override {
    if (WIGWAG_SANITIZED) GTEST_SKIP() << "sanitizers do not follow a switch of stacks";
  }
};

// Three jobs use one store in turn, so each finds what the last has left. Ranks come late, pause
// before any request, and may die before any.
TEST_F(SimulatedSetUp, NamesOnlyRanksThatHaveDiedAndAlwaysEnds) {
  struct Killed {};
  runChaosRounds(40, [](unsigned seed) {
    Random random(seed);
    Network network(0, {}, random, {});
    SimulatedStore store;
    const int size = 2 + draw(random, 1 + draw(random, 63));
    for (int job = 0; job < 3; ++job) {
      const int victim = draw(random, 2) == 0 ? draw(random, size) : -1;
      const bool isServedByRoot = draw(random, 2) == 0;
      bool hasDied = false;
      std::set<std::vector<int>> blamed;
      const Duration time = runPrograms(network, size, [&](int rank) {
        Programs::sleep(draw(random, 1000) * 1ms);
        int requestsLeft = rank == victim ? draw(random, 40) : -1;
        int pausesLeft = 3;
        const auto beforeRequest = [&](bool /*isWrite*/) {
          if (requestsLeft-- == 0) throw Killed{};
          if (draw(random, 50) == 0 && pausesLeft-- > 0) Programs::sleep(draw(random, 200) * 1ms);
        };
        try {
          runStoreRounds(store.connect(isServedByRoot && rank == 0, beforeRequest), rank, size);
        } catch (const Killed&) {
          hasDied = true;
        } catch (const SetupError& error) {
          blamed.insert(error.ranks());
          EXPECT_EQ(error.ranks(), std::vector{victim}) << error.what();
        }
      });
      EXPECT_TRUE(hasDied || blamed.empty());
      EXPECT_LT(time, kSetUpTimeout + 10s);
    }
  });
}

// Returns the bytes that the store serves for each rank.
std::uint64_t setUpHealthyJob(int size) {
  Random random;
  Network network(0, {}, random, {});
  SimulatedStore store;
  const Duration time = runPrograms(network, size, [&](int rank) {
    EXPECT_NO_THROW(runStoreRounds(store.connect(/*isLocal=*/rank == 0), rank, size));
  });
  EXPECT_LT(time, 5s);
  fmt::print("{} simulated ranks: {} ms at the store, which serves {} bytes for each\n", size,
             time / 1ms, store.bytesServed() / size);
  return store.bytesServed() / size;
}

TEST_F(SimulatedSetUp, CostsTheStoreTheSameForEachRankOfALargeJob) {
  const std::uint64_t few = setUpHealthyJob(512);
  EXPECT_LT(setUpHealthyJob(16384), few * 5 / 4);
}

}  // namespace
}  // namespace wigwag::test
