// The bootstrap's promises, in seeded simulations. CHAOS_ROUNDS sets how many of each.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "communicator/control/gossip.h"
#include "test/communicator/control/programs.h"
#include "test/communicator/control/simulated_mesh.h"
#include "test/communicator/control/simulated_store.h"
#include "test/support/chaos.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr auto kTimeout = 10s;
constexpr Duration kLongestOutage = 4s;
constexpr Duration kFreezeTime = 1h;
constexpr int kAllgathers = 3;
const unsigned kSeeds = quickOrFull(20, 60);

struct CtrlC {};

// One call of set-up, and what came of it.
struct Process {
  int rank = 0;
  int size = 0;
  std::chrono::milliseconds timeout = kTimeout;
  Duration delay{};
  std::string setting = "the usual";
  int allgathers = kAllgathers;
  std::size_t partBytes = 0;
  bool isInterrupted = false;
  std::chrono::milliseconds linkTimeout = std::chrono::floor<std::chrono::seconds>(kLongestOutage);
  std::array<Duration, kAllgathers> delayOfAllgather{};  // in which it does not run
  Duration pollTime{};                                   // before the last allgather

  int node = -1;
  bool hasArrived = false;
  int allgathersEnded = 0;
  std::optional<SetupError> error{};
  std::optional<Duration> endedAt{};
};

// Processes that use one store, one job after another. Each job finds what the last has left.
class Cluster {
 public:
  Cluster(int nodes, Network::Settings settings, unsigned seed = 1)
      : random(seed), network(nodes, settings, random, [](const Event&) {}), mesh(network, nodes) {
    mesh.beforeSending = [this](int node) { step(node); };
  }

  // With delays, resets and hosts of any size.
  static Cluster ofSeed(int nodes, unsigned seed) {
    Random random(~seed);
    return {nodes,
            {50us, (1 << draw(random, 15)) * 1us, draw(random, 2) * (20 << draw(random, 6)),
             kLongestOutage},
            seed};
  }

  Duration upTo(Duration most) { return most * draw(random, 1000) / 1000; }

  std::vector<Process> makeJob(int size, Duration spread = {}) {
    mesh.nodesPerHost = 1 << draw(random, 7);
    std::vector<Process> job;
    for (int rank = 0; rank < size; ++rank) job.push_back({rank, size, kTimeout, upTo(spread)});
    return job;
  }

  // On the program of its node.
  void setUp(Process& own, bool servesStore = false) {
    Programs::sleep(own.delay);
    Options options;
    options.timeout = own.timeout;
    options.linkTimeout = own.linkTimeout;
    options.interruptCheck = [&] {
      if (own.isInterrupted) throw CtrlC{};
    };
    const auto beforeRequest = [&](bool isWrite) {
      step(own.node);
      own.hasArrived = own.hasArrived || isWrite;
    };
    const auto connections = mesh.connectionsOf(own.node);
    detail::setup::StoreExchange exchange(
        {store.connect(servesStore, beforeRequest), own.rank, own.size, options, {own.setting}},
        *connections);
    const auto partOf = [&](int rank) {
      return fmt::format("{} {}", rank, own.allgathersEnded) + std::string(own.partBytes, ' ');
    };
    try {
      for (; own.allgathersEnded < own.allgathers; ++own.allgathersEnded) {
        Programs::sleep(own.delayOfAllgather.at(own.allgathersEnded));
        for (Duration left = own.pollTime; own.allgathersEnded == kAllgathers - 1 && left > 0s;
             left -= 50ms) {
          exchange.poll();
          Programs::sleep(50ms);
        }
        const std::vector<std::string> parts = exchange.allgather(partOf(own.rank));
        ASSERT_EQ(std::ssize(parts), own.size);
        for (int rank = 0; rank < own.size; ++rank) ASSERT_EQ(parts[rank], partOf(rank));
      }
    } catch (const SetupError& error) {
      own.error = error;
      try {
        if (own.allgathersEnded == 1) exchange.allgather({});  // as `agreeAtStore` does
      } catch (const SetupError&) {
      }
    } catch (const CtrlC&) {
    }
    own.endedAt = network.now();
  }

  // Each on a new node, until all have ended or `isDone`. Returns when that began.
  Duration run(std::vector<Process>& job, const std::function<bool()>& isDone = {}) {
    const Duration start = network.now();
    Programs programs(network);
    for (Process& process : job) {
      process.node = nextNode_++;
      programs.start(process.node, [&] {
        setUp(process, process.rank == 0);
        mesh.exit(process.node);
      });
    }
    EXPECT_TRUE(network.run(start + 2 * kFreezeTime, [&] { return isDone && isDone(); }));
    beforeStep = {};
    return start;
  }

  void pauseAt(Duration time, int node, Duration length) {
    network.schedule(time, -1, [=, this] { network.pause(node, length); });
  }

  // Stops ranks now and then, and cuts the network once. Each is brief beside the timeouts.
  void addLoad(int node, int size) {
    if (draw(random, 20 * size) == 0) network.pause(node, upTo(300ms));
    if (draw(random, 500 * size) == 0) network.partition({node, node ^ 1}, upTo(500ms));
  }

  Random random;
  Network network;
  SimulatedStore store;
  SimulatedMesh mesh;
  // Before each request to the store and each message.
  std::function<void(int node)> beforeStep;

 private:
  void step(int node) {
    if (!beforeStep) return;
    beforeStep(node);
    Programs::sleep({});  // a pause or a death takes effect here
  }

  int nextNode_ = 0;
};

// Up to 64, and mostly few.
int drawSize(unsigned seed, int fewest = 2) {
  Random random(seed * 7919);
  return fewest + draw(random, (draw(random, 4) == 0 ? 65 : 12) - fewest);
}

bool haveAllArrived(const std::vector<Process>& job) {
  return std::ranges::all_of(job, &Process::hasArrived);
}

void expectSuccess(const Process& process) {
  EXPECT_EQ(process.allgathersEnded, process.allgathers)
      << "rank " << process.rank << ": " << (process.error ? process.error->what() : "no end");
}

void expectFailure(const Process& process, const std::string& text,
                   const std::vector<int>& blamed) {
  ASSERT_TRUE(process.error) << "rank " << process.rank << " has not heard that: " << text;
  EXPECT_THAT(process.error->what(), HasSubstr(text));
  EXPECT_EQ(process.error->ranks(), blamed) << process.error->what();
}

class SimulatedSetUp : public testing::Test {
 protected:
  void SetUp() override {
    if (WIGWAG_SANITIZED) GTEST_SKIP() << "sanitizers do not follow a switch of stacks";
  }

  // Returns how long the last one took.
  Duration expectAllToFail(std::vector<Process> job, const std::string& text,
                           const std::vector<int>& blamed) {
    const Duration start = cluster_.run(job);
    Duration longest{};
    for (const Process& process : job) {
      expectFailure(process, text, blamed);
      longest = std::max(longest, process.endedAt.value_or(kFreezeTime) - start);
    }
    return longest;
  }

  Cluster cluster_{64, {50us, {}, 0, kLongestOutage}};
};

TEST_F(SimulatedSetUp, SucceedsThroughLoadInOneGroupAfterAnother) {
  runChaosRounds(kSeeds, [](unsigned seed) {
    const int size = drawSize(seed, 3);
    Cluster cluster = Cluster::ofSeed(size + 1, seed);
    cluster.mesh.nodesPerHost = 1 << draw(cluster.random, 7);
    cluster.beforeStep = [&](int node) { cluster.addLoad(node, size); };
    // The processes change ranks. Then some wait while the others form a smaller group.
    const int fewer = 1 + draw(cluster.random, size - 1);
    Programs programs(cluster.network);
    for (int node = 0; node < size; ++node) {
      programs.start(node, [&, node] {
        for (const auto& [rank, ranks] :
             {std::pair{(node + 1) % size, size}, {node, size}, {node, fewer}, {node, size}}) {
          if (rank >= ranks) continue;
          Process own{rank, ranks, 10 * kTimeout, draw(cluster.random, 2) * cluster.upTo(300ms)};
          own.node = node;
          cluster.setUp(own);
          expectSuccess(own);
        }
        cluster.mesh.exit(node);
      });
    }
    EXPECT_TRUE(cluster.network.run(kFreezeTime, [] { return false; }));
  });
}

// It dies, freezes or is interrupted at any step. Only in the last allgather may some finish.
TEST_F(SimulatedSetUp, NamesToAllTheRankThatStops) {
  runChaosRounds(kSeeds, [](unsigned seed) {
    const int size = drawSize(seed);
    Cluster cluster = Cluster::ofSeed(3 * size + 1, seed);
    for (const std::string text : {"", "did not", "was interrupted"}) {
      std::vector<Process> job = cluster.makeJob(size, cluster.upTo(1s));
      Process& victim = job[draw(cluster.random, size)];
      int stepsLeft = draw(cluster.random, 8 << draw(cluster.random, 5));
      cluster.beforeStep = [&](int node) {
        cluster.addLoad(node, size);
        if (node != victim.node || !haveAllArrived(job) || stepsLeft-- != 0) return;
        if (text.empty()) cluster.network.kill(node);
        if (text == "did not") cluster.network.pause(node, kFreezeTime);
        victim.isInterrupted = true;
      };
      const Duration start = cluster.run(job);
      for (const Process& process : job) {
        if (&process == &victim) continue;
        EXPECT_LT(process.endedAt.value_or(Duration::max()), start + 2 * kTimeout);
        if (process.error) {
          expectFailure(process, text, {victim.rank});
        } else {
          expectSuccess(process);
        }
      }
      if (stepsLeft >= 0) expectSuccess(victim);
    }
  });
}

TEST_F(SimulatedSetUp, NamesExactlyTheRanksThatDoNotCome) {
  runChaosRounds(kSeeds / 3, [](unsigned seed) {
    const int size = drawSize(seed);
    Cluster cluster = Cluster::ofSeed(3 * size + 1, seed);
    for (int turn = 0; turn < 3; ++turn) {
      std::set<int> missing;
      for (int left = draw(cluster.random, size); left > 0; --left)
        missing.insert(draw(cluster.random, size));
      std::vector<Process> job = cluster.makeJob(size, 1s);
      std::erase_if(job, [&](const Process& process) { return missing.contains(process.rank); });
      if (!missing.empty()) job[draw(cluster.random, std::ssize(job))].timeout = 3s;
      cluster.beforeStep = [&](int node) {
        if (!haveAllArrived(job)) cluster.addLoad(node, size);
      };
      cluster.run(job);
      for (const Process& process : job) {
        missing.empty()
            ? expectSuccess(process)
            : expectFailure(process, "did not arrive within 3 s", {missing.begin(), missing.end()});
      }
    }
  });
}

// Once all have come, every step takes so long that the timeout passes. The store's server is
// spared in some runs, and so reads the answers long before they are there.
TEST_F(SimulatedSetUp, BlamesNoRankWhenAllAreSlow) {
  int failures = 0;
  runChaosRounds(kSeeds, [&](unsigned seed) {
    const int size = drawSize(seed, 3);
    Cluster cluster(size + 1, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(size, 100ms);
    for (Process& process : job) process.linkTimeout = Options().linkTimeout;
    const Duration longestStep = 200ms + cluster.upTo(800ms);
    const int spared = -draw(cluster.random, 2);
    cluster.beforeStep = [&](int node) {
      if (node != spared && haveAllArrived(job))
        cluster.network.pause(node, cluster.upTo(longestStep));
    };
    const Duration start = cluster.run(job);
    for (const Process& process : job) {
      EXPECT_LT(process.endedAt.value_or(Duration::max()), start + 3 * process.linkTimeout);
      failures += process.error.has_value();
      process.error ? expectFailure(process, "did not finish within 10 s", {})
                    : expectSuccess(process);
    }
  });
  EXPECT_GT(failures, 0);
}

// The timeouts are shorter than the time between two heartbeats of an asker.
TEST_F(SimulatedSetUp, EndsWhenAllAreFarSlowerThanTheirTimeouts) {
  runChaosRounds(kSeeds / 10, [](unsigned seed) {
    constexpr int kSize = 40;
    Cluster cluster(kSize + 1, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(kSize);
    for (Process& process : job) process.timeout = 100ms;
    cluster.beforeStep = [&](int node) { cluster.network.pause(node, cluster.upTo(1s)); };
    job.pop_back();
    const Duration start = cluster.run(job);
    for (const Process& process : job) {
      ASSERT_TRUE(process.error);
      EXPECT_THAT(process.error->ranks(), testing::Contains(kSize - 1));
      EXPECT_LT(process.endedAt, start + 10min);
    }
  });
}

TEST_F(SimulatedSetUp, TellsAllOfADeathWithinASecondWhileRanksAreMissing) {
  runChaosRounds(kSeeds / 3, [](unsigned seed) {
    const int size = drawSize(seed, 3);
    Cluster cluster(size, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(size, 1s);
    // One of its neighbours has come, and any of the other ranks but not all.
    const int victim = draw(cluster.random, size);
    const std::vector<int> neighbours = control::neighboursOf(victim, size);
    const int witness = neighbours[draw(cluster.random, std::ssize(neighbours))];
    const int oneIn = 1 + draw(cluster.random, 4);
    std::erase_if(job, [&](const Process& process) {
      return process.rank != victim && process.rank != witness && draw(cluster.random, oneIn) == 0;
    });
    if (std::ssize(job) == size) return;
    cluster.network.schedule(2s, -1, [&] {
      cluster.network.kill(std::ranges::find(job, victim, &Process::rank)->node);
    });
    cluster.run(job);
    for (const Process& process : job) {
      if (process.rank == victim) continue;
      expectFailure(process, ") died", {victim});
      EXPECT_LT(process.endedAt, 3s);
    }
  });
}

// However late the others come.
TEST_F(SimulatedSetUp, TellsAllOfARankThatCannotTakePart) {
  runChaosRounds(kSeeds / 3, [](unsigned seed) {
    const int size = drawSize(seed, 3);
    Cluster cluster = Cluster::ofSeed(3 * size + 1, seed);
    for (const std::string text : {"has another", "no ports", "gave the size"}) {
      std::vector<Process> job = cluster.makeJob(size, text == "gave the size" ? 1s : 5s);
      Process& odd = job[draw(cluster.random, size)];
      if (text == "has another") odd.setting = "another";
      if (text == "gave the size") odd.size += 1 + draw(cluster.random, 3);
      int listenersLeft = cluster.mesh.nodesPerHost == 1 ? draw(cluster.random, 3) : 0;
      cluster.mesh.beforeListening = [&](int node) {
        if (text == "no ports" && node == odd.node && listenersLeft-- <= 0)
          throw SetupError(text, {odd.rank});
      };
      cluster.beforeStep = [&](int node) { cluster.addLoad(node, size); };
      const Duration start = cluster.run(job);
      for (const Process& process : job) {
        expectFailure(process, text, {odd.rank});
        EXPECT_LT(process.endedAt, start + kTimeout);
      }
    }
  });
}

TEST_F(SimulatedSetUp, EndsOnEveryRankWhateverHappens) {
  runChaosRounds(kSeeds, [](unsigned seed) {
    const int size = drawSize(seed);
    Cluster cluster = Cluster::ofSeed(2 * size + 3, seed);
    for (int turn = 0; turn < 2; ++turn) {
      std::vector<Process> job = cluster.makeJob(size, cluster.upTo(2s));
      if (draw(cluster.random, 4) == 0) job.push_back(job[draw(cluster.random, size)]);
      int faultsLeft = 1 + draw(cluster.random, 5);
      const int oneIn = size * (4 << draw(cluster.random, 5));
      cluster.beforeStep = [&](int node) {
        if (draw(cluster.random, oneIn) != 0 || faultsLeft-- <= 0) return;
        const int kind = draw(cluster.random, 4);
        const int other = job[draw(cluster.random, size)].node;
        if (kind == 0) cluster.network.kill(node);
        if (kind == 1) cluster.network.pause(node, cluster.upTo(2 * kTimeout));
        if (kind == 2) cluster.network.partition({node, other}, cluster.upTo(2 * kLongestOutage));
        if (kind == 3 && other != node) cluster.network.loseConnection(node, other);
      };
      const Duration start = cluster.run(job);
      for (const Process& process : job) {
        if (!process.endedAt) {
          EXPECT_TRUE(cluster.mesh.hasDied(process.node));
        } else {
          EXPECT_LT(process.endedAt, start + 12 * kTimeout);
          if (!process.error) expectSuccess(process);
        }
      }
    }
  });
}

TEST_F(SimulatedSetUp, NamesToAllTheServerOfAStoreThatClosesWhileRanksMeet) {
  runChaosRounds(kSeeds / 3, [](unsigned seed) {
    const int size = drawSize(seed, 3);
    Cluster cluster(size, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(size, 1s);
    job.erase(job.begin() + 2 + draw(cluster.random, size - 2));
    cluster.network.schedule(2s, -1, [&] { cluster.store.close(); });
    cluster.run(job);
    for (const Process& process : job) {
      expectFailure(process, "the store of rank 0 is gone", {0});
      EXPECT_LT(process.endedAt, 3s);
    }
  });
}

// The store closes once all have ended their first allgather. Then a rank pauses or freezes.
TEST_F(SimulatedSetUp, DoesNotBlameTheServerOfAStoreThatClosesLater) {
  int failures = 0;
  runChaosRounds(kSeeds, [&](unsigned seed) {
    const int size = drawSize(seed);
    Cluster cluster(size, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(size, 1s);
    const Process& victim = job[1 + draw(cluster.random, size - 1)];
    const bool freezes = draw(cluster.random, 3) != 0;
    bool hasStopped = false;
    cluster.beforeStep = [&](int node) {
      if (node != victim.node || victim.allgathersEnded < kAllgathers - 1 ||
          std::exchange(hasStopped, true))
        return;
      cluster.store.close();
      cluster.network.pause(node, freezes ? kFreezeTime : kTimeout / 2);
    };
    const Duration start = cluster.run(job);
    for (const Process& process : job) {
      if (!freezes) expectSuccess(process);
      if (!freezes || &process == &victim) continue;
      EXPECT_LT(process.endedAt.value_or(Duration::max()), start + kTimeout + 2s);
      if (!process.error) continue;
      ++failures;
      EXPECT_THAT(process.error->what(), HasSubstr("which has stopped or waits for another"));
      ASSERT_EQ(process.error->ranks().size(), 1U);
      const Process& blamed = job[process.error->ranks()[0]];
      EXPECT_TRUE(&blamed == &victim || blamed.error) << process.error->what();
    }
  });
  EXPECT_GT(failures, 0);
}

TEST_F(SimulatedSetUp, TellsAllOfTwoRanksThatCannotConnect) {
  std::vector<Process> job = cluster_.makeJob(13);
  cluster_.network.loseConnection(4, 6);
  cluster_.run(job);
  for (const Process& process : job) {
    ASSERT_TRUE(process.error);
    EXPECT_THAT(process.error->what(), HasSubstr("cannot reach"));
    EXPECT_LT(process.endedAt, kLongestOutage + 1s);
  }
}

TEST_F(SimulatedSetUp, NamesMissingRanksToAllAtTheFirstTimeout) {
  EXPECT_LT(expectAllToFail({{0, 4, 1s}, {1, 4}, {3, 4}}, "rank 2 did not arrive within 1 s", {2}),
            2500ms);
  expectAllToFail({{0, 5}, {2, 5, 1s}, {4, 5}}, "ranks 1 and 3 did not arrive within 1 s", {1, 3});
}

TEST_F(SimulatedSetUp, WaitsForASilentRankUntilTheLinkTimeoutOrAnotherTimeout) {
  for (const std::chrono::seconds linkTimeout : {4s, 120s}) {
    std::vector<Process> job = cluster_.makeJob(5);
    for (Process& process : job) process.linkTimeout = linkTimeout;
    job[3].delayOfAllgather[1] = kFreezeTime;
    const Duration due = cluster_.run(job) + kTimeout + std::min(linkTimeout, kTimeout);
    job.erase(job.begin() + 3);
    for (const Process& process : job) {
      expectFailure(process, "rank 3 arrived, but then did not answer", {3});
      EXPECT_THAT(process.endedAt.value(), testing::AllOf(testing::Gt(due), testing::Lt(due + 2s)));
    }
  }
}

// Rank 2 gives up on rank 3, whose part comes while rank 2 is slow to tell the others. Rank 0 lacks
// only the parts that rank 2 passes on, and reads all of its messages at once.
TEST_F(SimulatedSetUp, PassesOnNoWrongPartAfterAFailure) {
  std::vector<Process> job = cluster_.makeJob(4);
  for (Process& process : job) process.timeout = process.rank == 2 ? 2s : 1min;
  job[3].delayOfAllgather[1] = 4s;
  cluster_.network.schedule(500ms, -1, [&] { cluster_.store.close(); });
  cluster_.pauseAt(1s, 0, 10s);
  bool hasPaused = false;
  cluster_.beforeStep = [&](int node) {
    if (node == 2 && cluster_.network.now() > 2s && !std::exchange(hasPaused, true))
      cluster_.network.pause(node, 4s);
  };
  cluster_.run(job);
  for (const Process& process : job) expectFailure(process, "has waited 2 s for rank 3", {3});
}

TEST_F(SimulatedSetUp, NamesASilentRankBesideAMissingOne) {
  cluster_.pauseAt(500ms, 2, kFreezeTime);
  std::vector<Process> job{{0, 4}, {1, 4}, {2, 4}};
  cluster_.run(job);
  for (const int rank : {0, 1})
    expectFailure(job[rank], "rank 3 did not arrive within 10 s; rank 2 arrived, but", {2, 3});
}

TEST_F(SimulatedSetUp, NamesAnAskerThatStops) {
  cluster_.pauseAt(3400ms, 1, kFreezeTime);
  std::vector<Process> job{{0, 4, 4s}, {1, 4, 3s}, {2, 4, 4s}, {3, 4, 4s, 3500ms}};
  cluster_.run(job);
  for (const int rank : {0, 2, 3}) expectFailure(job[rank], "rank 1 arrived, but then", {1});
}

// Another rank may take over meanwhile.
TEST_F(SimulatedSetUp, NamesNoRunningRankAfterAPauseOfTheAsker) {
  runChaosRounds(kSeeds, [](unsigned seed) {
    const int size = drawSize(seed, 4);
    Cluster cluster(size + 1, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(size);
    job[3].timeout = kTimeout - 500ms;
    job[2].delayOfAllgather[1] = kFreezeTime;
    int stepsLeft = draw(cluster.random, 60);
    cluster.beforeStep = [&](int node) {
      if (node == 3 && cluster.network.now() > kTimeout - 400ms && stepsLeft-- == 0)
        cluster.network.pause(node, cluster.upTo(kTimeout));
    };
    cluster.run(job);
    for (const Process& process : job) {
      EXPECT_THAT(process.error.value().ranks(),
                  testing::AnyOf(testing::ElementsAre(2), testing::ElementsAre(2, 3)));
    }
  });
}

TEST_F(SimulatedSetUp, SucceedsIfTheStepAfterALateAllgatherTakesLong) {
  std::vector<Process> job = cluster_.makeJob(4);
  job[2].delayOfAllgather[1] = kTimeout + 2s;
  for (Process& process : job) process.pollTime = kTimeout / 2;
  cluster_.run(job);
  for (const Process& process : job) expectSuccess(process);
}

// In the last allgather, rank 0 waits for rank 1 until after the timeout, and then for rank 2.
TEST_F(SimulatedSetUp, NamesTheRankThatIsWaitedForInTheEnd) {
  std::vector<Process> job = cluster_.makeJob(4);
  job[0].timeout = kTimeout - 1s;  // so it asks
  job[1].delayOfAllgather.back() = kTimeout + 2s;
  int steps = 0;
  cluster_.beforeStep = [&](int node) {
    if (node == 2 && job[2].allgathersEnded == kAllgathers - 1 && ++steps == 2)
      cluster_.network.pause(node, kFreezeTime);
  };
  cluster_.run(job);
  expectSuccess(job[1]);
  expectFailure(job[0], "rank 2 arrived, but then did not answer", {2});
}

// It stops before or after it has met a neighbour.
TEST_F(SimulatedSetUp, SucceedsIfASilentRankGoesOnWhileItIsWaitedFor) {
  runChaosRounds(kSeeds / 3, [](unsigned seed) {
    Cluster cluster(9, {50us, 1ms, 0, kLongestOutage}, seed);
    std::vector<Process> job = cluster.makeJob(8);
    for (Process& process : job) process.delay = 1s;
    job[3].delay = job[seed % 2 == 0 ? 0 : 2].delay = {};
    cluster.pauseAt(500ms, 3, kTimeout + 1s + cluster.upTo(2s));
    cluster.run(job);
    for (const Process& process : job) expectSuccess(process);
  });
}

TEST_F(SimulatedSetUp, NamesAMissingRankZeroDespiteStaleRecords) {
  expectAllToFail({{1, 3, 100ms}}, "ranks 0 and 2 did not arrive", {0, 2});
  std::vector<Process> earlier = cluster_.makeJob(3);
  cluster_.run(earlier);
  expectAllToFail({{1, 3, 500ms}, {2, 3, 500ms}}, "rank 0 did not arrive", {0});
}

TEST_F(SimulatedSetUp, TellsARankThatComesTooLateWhatHadFailed) {
  expectAllToFail({{0, 3, 1s}, {1, 3}}, "rank 2 did not arrive", {2});
  expectAllToFail({{2, 3}}, "had already failed: rank 2 did not arrive within 1 s", {0, 1});
}

TEST_F(SimulatedSetUp, NamesADuplicatedRank) {
  for (const int twice : {0, 1}) {
    expectAllToFail({{0, 4}, {twice, 4}, {1, 4}, {2, 4}},
                    "rank " + std::to_string(twice) + " was given to more than one process",
                    {twice, 3});
  }
}

TEST_F(SimulatedSetUp, NamesADuplicateThatComesAfterTheOtherHasConnected) {
  expectAllToFail({{0, 4}, {1, 4}, {2, 4}, {1, 4, kTimeout, 1s}, {3, 4, kTimeout, 2s}},
                  "rank 1 was given to more than one process", {1});
}

TEST_F(SimulatedSetUp, NamesTheRanksThatWereToldAnotherSize) {
  expectAllToFail({{0, 3}, {1, 3}, {2, 4}}, "rank 2 gave the size as 4, but ranks 0 and 1 as 3",
                  {2});
  expectAllToFail({{0, 2}, {1, 3}, {2, 3}}, "rank 0 gave the size as 2", {0});
  expectAllToFail({{0, 3}, {1, 2}, {2, 3}}, "rank 1 gave the size as 2", {1});
}

// The asker knows of ranks 0 to 3 alone, until it reads that the others were told more.
TEST_F(SimulatedSetUp, DoesNotTakeTheRanksBeyondAWrongSizeForMissing) {
  expectAllToFail({{1, 4, 1ms}, {2, 8}, {3, 8}, {4, 8}, {5, 8}, {6, 8}, {7, 8}},
                  "rank 1 gave the size as 4", {0, 1});
}

struct Cost {
  std::uint64_t storeBytes;
  std::int64_t messages;
};

// For each rank, until all have dialled all their neighbours. The allgathers that follow take
// memory that grows with the square of the size, so their messages are dropped.
Cost connectHealthyJob(int size) {
  Cluster cluster(size, {50us, {}, 0, 2min});
  std::vector<Process> job = cluster.makeJob(size);
  cluster.mesh.nodesPerHost = 8;
  cluster.mesh.longestMessage = 1000;
  for (Process& process : job) process.partBytes = cluster.mesh.longestMessage;
  const std::int64_t dials = size * std::ssize(control::neighboursOf(0, size));
  Cost cost{};
  cluster.run(job, [&] {
    cost = {cluster.store.bytesServed() / size, cluster.network.sentBy(0)};
    return cluster.mesh.dials() == dials;
  });
  EXPECT_EQ(cluster.mesh.dials(), dials);
  EXPECT_LT(cluster.network.now(), 5s);
  fmt::print(
      "{} simulated ranks: connected in {} ms, with {} bytes at the store and {} messages "
      "for each\n",
      size, cluster.network.now() / 1ms, cost.storeBytes, cost.messages);
  return cost;
}

TEST_F(SimulatedSetUp, CostsTheStoreTheSameForEachRankOfALargeJob) {
  const Cost few = connectHealthyJob(512);
  const int bits = static_cast<int>(quickOrFull(12, 14));
  const Cost many = connectHealthyJob(1 << bits);
  EXPECT_LT(many.storeBytes, few.storeBytes * 5 / 4);
  EXPECT_LT(many.messages, few.messages * (2 * bits - 1) / 17 * 5 / 4);  // as the neighbours grow
}

}  // namespace
}  // namespace wigwag::test
