// The simulator against figures worked out by hand, and the selection against the simulator.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "algorithms/analysis/simulator.h"
#include "algorithms/collectives/algorithm_table.h"
#include "core/names.h"
#include "test/algorithms/placements.h"

namespace wigwag::detail::algorithms {
namespace {

using enum Algorithm;
using enum Collective;

constexpr double kLatency = 1e-3;
constexpr double kBandwidth = 1e6;

// Processors that cost nothing, beside a slow network.
cost::NetworkModel networkOf(double latency, double bandwidth) {
  cost::NetworkModel network;
  network.remote = {.latency = latency, .bandwidth = bandwidth, .window = 1e30};
  network.local = {.bandwidth = 1e30, .window = 1e30};
  network.reduceRate = 1e30;
  return network;
}

TEST(Simulator, CountsTheLatenciesOfTheTextbook) {
  const auto latencies = [](int hosts, Collective collective, collectives::AlgorithmId id) {
    return analysis::Simulator(inBlocks(hosts, 1), collective, id)
               .seconds(8, networkOf(kLatency, 1e30)) /
           kLatency;
  };
  EXPECT_NEAR(latencies(16, kAllreduce, {kRing}), 2 * 15, 1e-6);
  EXPECT_NEAR(latencies(16, kAllreduce, {kRecursiveDoubling}), 4, 1e-6);
  EXPECT_NEAR(latencies(13, kAllreduce, {kHalvingDoubling}), 2 * 4, 1e-6);
  EXPECT_NEAR(latencies(16, kAllreduce, {kBcube}), 2 * 2, 1e-6);
  EXPECT_NEAR(latencies(16, kAllreduce, {.algorithm = kDirect, .oneShot = true}), 1, 1e-6);
  EXPECT_NEAR(latencies(16, kBroadcast, {kBinomialTree}), 4, 1e-6);
  EXPECT_NEAR(latencies(13, kBarrier, {kDissemination}), 4, 1e-6);
}

TEST(Simulator, CountsTheTrafficOfTheTextbook) {
  constexpr double kBytes = 256 << 20;
  const auto buffers = [](const cost::Topology& topology, Collective collective,
                          collectives::AlgorithmId id) {
    return analysis::Simulator(topology, collective, id).seconds(kBytes, networkOf(0, kBandwidth)) /
           (kBytes / kBandwidth);
  };
  const cost::Topology eight = inBlocks(8, 1);
  EXPECT_NEAR(buffers(eight, kAllreduce, {kRing}), 2 * 7 / 8.0, 0.01);
  EXPECT_NEAR(buffers(eight, kReduceScatter, {kRing}), 7 / 8.0, 0.01);
  EXPECT_NEAR(buffers(eight, kBroadcast, {kBinomialTree}), 3, 0.01);
  EXPECT_NEAR(buffers(eight, kBroadcast, {kRing}), 1, 0.01);
  EXPECT_NEAR(buffers(eight, kGather, {kDirect}), 7 / 8.0, 0.01);

  EXPECT_EQ(analysis::Simulator(eight, kAllreduce, {kRing}).messages(8, {}), 8 * 2 * 7);

  // The ranks of a host share its link.
  const cost::Topology twoHosts = inBlocks(8, 4);
  EXPECT_NEAR(buffers(twoHosts, kAlltoall, {kDirect}), 2, 0.01);
  EXPECT_NEAR(buffers(twoHosts, kAllreduce, {.algorithm = kRing, .hierarchical = true}), 1, 0.01);
}

TEST(Selection, IsNeverFarFromTheBestInTheSimulator) {
  for (const cost::Topology& topology : {inBlocks(2, 1), inBlocks(7, 1), inBlocks(32, 1),
                                         inBlocks(8, 4), inBlocks(48, 8), dealtTo(23, 5)}) {
    const cost::Selector selector(topology);
    for (const Collective collective : kEveryCollective) {
      if (collective == kAlltoallv) continue;  // its choice cannot depend on the size
      // One choice serves all roots, so it is judged by a host's first rank and by another.
      std::multimap<collectives::AlgorithmId, analysis::Simulator> simulators;
      for (const collectives::AlgorithmId id : collectives::algorithmsFor(collective)) {
        for (int root = 0; root < (hasRoot(collective) ? 2 : 1); ++root) {
          simulators.emplace(id, analysis::Simulator(topology, collective, id, root));
        }
      }
      const std::size_t largest = collective == kBarrier ? 8
                                  : WIGWAG_SANITIZED     ? 1 << 20
                                                         : 32 << 20;
      for (std::size_t bytes = 8; bytes <= largest; bytes *= 4) {
        std::map<collectives::AlgorithmId, double> seconds;
        for (const auto& [id, simulator] : simulators) {
          seconds[id] += simulator.seconds(static_cast<double>(bytes), {});
        }
        const auto best =
            *std::ranges::min_element(seconds, {}, [](const auto& entry) { return entry.second; });
        const collectives::AlgorithmId chosen = selector.choose(collective, bytes);
        EXPECT_LT(seconds[chosen] / best.second, 1.3)
            << nameOf(collective) << " of " << bytes << " bytes among " << topology.size()
            << " ranks: " << collectives::describe(chosen) << ", not "
            << collectives::describe(best.first);
      }
    }
  }
}

TEST(Selection, ForFloat16IsNeverFarFromTheBestInTheSimulator) {
  constexpr auto kRounding = cost::roundingOf(DataType::kFloat16, ReduceOp::kSum);
  for (const cost::Topology& topology : {inBlocks(7, 1), inBlocks(32, 1), inBlocks(16, 4)}) {
    const cost::Selector selector(topology, kRounding);
    for (const Collective collective : {kAllreduce, kReduce, kReduceScatter}) {
      for (std::size_t bytes = 8; bytes <= (WIGWAG_SANITIZED ? 1 << 20 : 8 << 20); bytes *= 16) {
        const auto secondsOf = [&](collectives::AlgorithmId id) {
          return analysis::Simulator(topology, collective, id)
              .seconds(static_cast<double>(bytes), {});
        };
        const collectives::AlgorithmId chosen = selector.choose(collective, bytes);
        const double seconds = secondsOf(chosen);
        for (const collectives::AlgorithmId id :
             collectives::algorithmsFor(collective, kRounding)) {
          EXPECT_LT(seconds / secondsOf(id), 1.3)
              << nameOf(collective) << " of " << bytes << " bytes among " << topology.size()
              << " ranks: " << collectives::describe(chosen) << ", not "
              << collectives::describe(id);
        }
      }
    }
  }
}

TEST(Selection, TakesAForcedAlgorithmWhereverItServes) {
  cost::Topology topology = inBlocks(12, 4);
  const cost::Selector byCost(topology);
  for (int index = 1; index <= static_cast<int>(kHierarchical); ++index) {
    topology.forced = static_cast<Algorithm>(index);
    const cost::Selector selector(topology);
    const auto isForced = [&](collectives::AlgorithmId id) {
      return id.family() == topology.forced;
    };
    for (const Collective collective : kEveryCollective) {
      for (const std::size_t bytes : {std::size_t{0}, std::size_t{5000}, ~std::size_t{0}}) {
        const collectives::AlgorithmId chosen = selector.choose(collective, bytes);
        EXPECT_TRUE(std::ranges::any_of(collectives::algorithmsFor(collective), isForced)
                        ? isForced(chosen)
                        : chosen == byCost.choose(collective, bytes))
            << nameOf(topology.forced) << " " << nameOf(collective) << ": "
            << collectives::describe(chosen);
      }
    }
  }
}

TEST(Selection, SendsTheFewestSmallMessagesOverLoopback) {
  for (const int ranks : {4, 8, 16}) {
    cost::Topology topology = inBlocks(ranks, 1);
    topology.remote = kLoopbackCost;
    EXPECT_EQ(cost::Selector(topology).choose(kAllreduce, 1024).family(), kRecursiveDoubling)
        << ranks;
  }
}

// With a shorter latency, an algorithm with more hops and less traffic pays off at a smaller size.
TEST(Selection, FollowsTheCostOfTheLinks) {
  const auto leastBytesForRing = [](const LinkCost& remote) {
    cost::Topology topology = inBlocks(16, 1);
    topology.remote = remote;
    const cost::Selector selector(topology);
    std::size_t bytes = 1;
    while (bytes != 0 && selector.choose(kAllreduce, bytes).family() != kRing) bytes *= 2;
    return bytes;
  };
  const std::size_t withShortLatency = leastBytesForRing({1e-6, 0.2e-6, kSocketCost.bandwidth});
  EXPECT_GT(withShortLatency, 0);
  EXPECT_LT(withShortLatency, leastBytesForRing(kSocketCost));
}

TEST(Selection, OfAReproducibleReductionIsAlwaysDirect) {
  const cost::Selector selector({inBlocks(64, 8).hostOf, kRing, /*reproducible=*/true});
  for (std::size_t bytes = 1; bytes != 0; bytes *= 16) {
    for (const Collective collective : {kAllreduce, kReduce, kReduceScatter}) {
      EXPECT_EQ(selector.choose(collective, bytes).family(), kDirect);
    }
    EXPECT_EQ(selector.choose(kAllgather, bytes).family(), kRing);
  }
}

TEST(Selection, OfAnAlltoallvIgnoresTheSizeWhichRanksDoNotShare) {
  const cost::Selector selector(inBlocks(64, 8));
  for (std::size_t bytes = 1; bytes != 0; bytes *= 16) {
    EXPECT_EQ(selector.choose(kAlltoallv, bytes), selector.choose(kAlltoallv, 0));
  }
}

}  // namespace
}  // namespace wigwag::detail::algorithms
