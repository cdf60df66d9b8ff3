#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <climits>
#include <set>
#include <string>

#include "algorithms/analysis/verifier.h"
#include "algorithms/collectives/algorithm_table.h"
#include "test/algorithms/placements.h"

namespace wigwag::detail::algorithms {
namespace {

using enum collectives::Rounding;

constexpr std::array kReductions = {Collective::kAllreduce, Collective::kReduce,
                                    Collective::kReduceScatter};

// A sanitizer finds nothing at 64 ranks that it does not find at 24, and takes ten times as long.
constexpr bool kSanitized = WIGWAG_SANITIZED;
constexpr int kEverySizeUpTo = kSanitized ? 24 : 64;

void verify(const cost::Topology& topology, Collective collective, collectives::AlgorithmId id,
            int root) {
  const bool inRankOrder = id.algorithm == Algorithm::kDirect && !id.hierarchical;
  const int mostRoundings = id.rounding == kAtEachStep                   ? INT_MAX
                            : id.rounding == kPerHost && id.hierarchical ? 2
                                                                         : 1;
  const auto fault =
      analysis::findFault(analysis::buildAllSchedules(topology, collective, id, root), collective,
                          root, inRankOrder, mostRoundings);
  ASSERT_EQ(fault, std::nullopt) << collectives::describe(id) << " " << nameOf(collective)
                                 << ", at most " << mostRoundings << " roundings, root " << root
                                 << " of " << topology.size() << " ranks on hosts "
                                 << testing::PrintToString(topology.hostOf);
}

// Verifies the algorithms that `wanted` accepts, with every `rootStride`-th rank as the root,
// counted from the last.
template <typename Filter>
void verifyAlgorithms(const cost::Topology& topology, int rootStride, Filter wanted,
                      collectives::Rounding rounding = kAtEachStep) {
  for (const Collective collective : kEveryCollective) {
    for (const collectives::AlgorithmId id : collectives::algorithmsFor(collective, rounding)) {
      if (!wanted(collective, id)) {
        continue;
      }
      for (int root = hasRoot(collective) ? topology.size() - 1 : 0;
           root >= 0 && !testing::Test::HasFailure(); root -= rootStride) {
        verify(topology, collective, id, root);
      }
    }
  }
}

bool all(Collective /*collective*/, collectives::AlgorithmId /*id*/) { return true; }
bool flat(Collective /*collective*/, collectives::AlgorithmId id) { return !id.hierarchical; }
bool hierarchical(Collective /*collective*/, collectives::AlgorithmId id) {
  return id.hierarchical;
}

// Those in which a rank has only a few steps, so that all ranks' schedules are small together.
bool sparse(Collective collective, collectives::AlgorithmId id) {
  const bool hasManyChunks =
      collectives::methodOf(collective, id).cut == collectives::ChunkCut::kShares;
  return collective == Collective::kGather || collective == Collective::kScatter ||
         (!hasManyChunks && id.algorithm != Algorithm::kDirect);
}

TEST(Schedules, AreRightForEverySizeAndRoot) {
  for (int size = 1; size <= kEverySizeUpTo; ++size) {
    verifyAlgorithms(inBlocks(size, 1), 1, flat);
  }
}

TEST(Schedules, AreRightOverHostsForEverySizeAndRoot) {
  for (int size = 1; size <= kEverySizeUpTo; ++size) {
    verifyAlgorithms(dealtTo(size, 5), 1, hierarchical);
  }
}

TEST(Schedules, AreRightForEveryPlacementOfAFewRanks) {
  std::vector<cost::Topology> placements = {inBlocks(1, 1)};
  for (std::size_t next = 0; next < placements.size(); ++next) {
    const cost::Topology topology = placements[next];
    verifyAlgorithms(topology, 1, all);
    verifyAlgorithms(topology, 1, all, kOnce);
    verifyAlgorithms(topology, 1, hierarchical, kPerHost);
    const int hosts = *std::max_element(topology.hostOf.begin(), topology.hostOf.end()) + 1;
    for (int host = 0; host <= hosts && topology.size() < 6; ++host) {
      placements.push_back(topology);
      placements.back().hostOf.push_back(host);
    }
  }
  EXPECT_EQ(placements.size(), 1 + 2 + 5 + 15 + 52 + 203);  // the Bell numbers
}

TEST(Schedules, AreRightForLargerPlacements) {
  for (int size = 7; size <= kEverySizeUpTo; size += 3) {
    for (const int perHost : {1, 2, 3, 8, size - 1, size}) {
      verifyAlgorithms(inBlocks(size, perHost), size / 2 + 1, all);
    }
    verifyAlgorithms(dealtTo(size, 3), size / 2 + 1, all);
  }
}

TEST(Schedules, OfNarrowFloatsRoundOnceOrOnceMoreForEachHost) {
  for (int size = 7; size <= kEverySizeUpTo; ++size) {
    verifyAlgorithms(inBlocks(size, 1), size / 2 + 1, flat, size % 2 == 0 ? kOnce : kPerHost);
    for (const collectives::Rounding rounding : {kOnce, kPerHost}) {
      for (const cost::Topology& topology :
           {inBlocks(size, 2), inBlocks(size, 8), dealtTo(size, 5)}) {
        verifyAlgorithms(topology, size, hierarchical, rounding);
      }
    }
  }
  verifyAlgorithms(dealtTo(kSanitized ? 100 : 257, 31), 300, all, kPerHost);
}

TEST(Schedules, AreRightForHundredsOfRanks) {
  verifyAlgorithms(dealtTo(kSanitized ? 100 : 257, 31), 200, all);
  verifyAlgorithms(inBlocks(kSanitized ? 128 : 384, 8), 400, all);
}

TEST(Schedules, AreRightForThousandsOfRanks) {
  verifyAlgorithms(dealtTo(kSanitized ? 300 : 1001, 77), 2000, sparse);
  verifyAlgorithms(inBlocks(kSanitized ? 512 : 4096, 4), 5000, sparse);
}

// The others have up to 67 million steps in all at this size: it takes minutes, and 5 GB.
TEST(Schedules, DISABLED_AreAllRightFor4096Ranks) {
  for (const collectives::Rounding rounding : {kAtEachStep, kOnce, kPerHost}) {
    verifyAlgorithms(inBlocks(4096, 4), 5000, all, rounding);
  }
}

TEST(Schedules, UseEveryAlgorithm) {
  std::set<Algorithm> used;
  for (const Collective collective : kEveryCollective) {
    for (const collectives::AlgorithmId id : collectives::algorithmsFor(collective)) {
      used.insert(id.family());
    }
  }
  EXPECT_EQ(used.size(), static_cast<std::size_t>(Algorithm::kHierarchical));
}

// What `rank` sends to other hosts, in units of the whole buffer, whose elements have 16 bits.
double sentAway(const cost::Topology& topology, Collective collective, collectives::AlgorithmId id,
                int rank) {
  const schedule::Schedule schedule = cost::buildSchedule(topology, collective, id, rank, 0);
  double chunks = 0;
  for (const schedule::Step& step : schedule.steps) {
    if (step.kind == schedule::StepKind::kSend &&
        topology.hostOf[step.peer] != topology.hostOf[rank]) {
      chunks += step.wide ? 2 : 1;
    }
  }
  return chunks / schedule.chunks;
}

TEST(Schedules, ReduceScatterMovesHalfOfTheLeastThatAnAllreduceCan) {
  for (const int size : {2, 7, 12, 16}) {
    const cost::Topology topology = inBlocks(size, 1);
    const double least = (size - 1.0) / size;
    for (const collectives::AlgorithmId id :
         collectives::algorithmsFor(Collective::kReduceScatter)) {
      for (int rank = 0; rank < size; ++rank) {
        EXPECT_DOUBLE_EQ(sentAway(topology, Collective::kReduceScatter, id, rank), least);
        EXPECT_DOUBLE_EQ(sentAway(topology, Collective::kAllreduce, id, rank), 2 * least);
      }
    }
  }
}

TEST(Schedules, HierarchySendsNoMoreFromAHostThanOneRankWould) {
  const cost::Topology topology = dealtTo(23, 5);
  const collectives::AlgorithmId id{.algorithm = Algorithm::kHalvingDoubling, .hierarchical = true};
  std::vector<double> sent(5);
  for (int rank = 0; rank < topology.size(); ++rank) {
    sent[topology.hostOf[rank]] += sentAway(topology, Collective::kAllreduce, id, rank);
  }
  EXPECT_THAT(sent, testing::Each(testing::DoubleEq(2 * 4 / 5.0)));
}

// No schedule of any type sends less in an allreduce or a reduce-scatter. A reduce adds the
// finished parts' way to the root.
TEST(Schedules, OfLargeBFloat16BuffersSendTheLeastBytesAmongUpTo32Hosts) {
  for (const int hosts : {2, 3, 4, 7, 8, 12, 31, 32}) {
    for (cost::Topology topology : {inBlocks(hosts, 1), inBlocks(4 * hosts, 4),
                                    inBlocks(3 * hosts - 2, 3), dealtTo(2 * hosts + 1, hosts)}) {
      topology.remote = hosts % 2 == 0 ? kSocketCost : LinkCost{3e-6, 0.5e-6, 25e9};
      const cost::Selector selector(topology,
                                    cost::roundingOf(DataType::kBFloat16, ReduceOp::kSum));
      for (const Collective collective : kReductions) {
        const double most = (hosts - 1) * (collective == Collective::kAllreduce ? 2
                                           : collective == Collective::kReduce  ? 1 + 1.0 / hosts
                                                                                : 1);
        std::set<collectives::AlgorithmId> chosen;
        for (std::size_t bytes = 256 << 10; bytes != 0; bytes *= 2)
          chosen.insert(selector.choose(collective, bytes));
        for (const collectives::AlgorithmId id : chosen) {
          double sent = 0;
          for (int rank = 0; rank < topology.size(); ++rank)
            sent += sentAway(topology, collective, id, rank);
          EXPECT_LE(sent, most + 1e-9)
              << collectives::describe(id) << " " << nameOf(collective) << ", " << topology.size()
              << " ranks on " << hosts << " hosts";
        }
      }
    }
  }
}

TEST(Schedules, OfNarrowFloatsNeedFewConnectionsAmongManyHosts) {
  // A bcube of 997 is direct, and one of 993 has a side of 331.
  for (const cost::Topology& topology :
       {inBlocks(100, 1), inBlocks(993, 1), inBlocks(997, 1), inBlocks(4000, 4)}) {
    for (const collectives::Rounding rounding : {kOnce, kPerHost}) {
      const cost::Selector selector(topology, rounding);
      for (const Collective collective : kReductions) {
        std::set<collectives::AlgorithmId> chosen;
        for (std::size_t bytes = 1; bytes != 0; bytes *= 2)
          chosen.insert(selector.choose(collective, bytes));
        for (const collectives::AlgorithmId id : chosen) {
          std::set<int> peers;
          for (const schedule::Step& step :
               cost::buildSchedule(topology, collective, id, 0, 0).steps)
            peers.insert(step.peer);
          EXPECT_LE(peers.size(), 48) << collectives::describe(id) << " " << nameOf(collective)
                                      << " among " << topology.size();
        }
      }
    }
  }
}

TEST(Schedules, PipelinedTreeSendsEachByteOnceFromARank) {
  const collectives::AlgorithmId id{.algorithm = Algorithm::kPipelinedTree};
  for (int size = 2; size <= 20; ++size) {
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_LE(sentAway(inBlocks(size, 1), Collective::kBroadcast, id, rank), 1);
    }
  }
}

TEST(Schedules, OfReductionsNeverCopy) {
  const cost::Topology topology = dealtTo(11, 3);
  for (const Collective collective : kReductions) {
    for (const collectives::AlgorithmId id : collectives::algorithmsFor(collective)) {
      for (const schedule::Schedule& schedule :
           analysis::buildAllSchedules(topology, collective, id, 4)) {
        EXPECT_EQ(
            std::ranges::count(schedule.steps, schedule::StepKind::kCopy, &schedule::Step::kind), 0)
            << collectives::describe(id) << " " << nameOf(collective);
      }
    }
  }
}

TEST(Schedules, AreRefusedForNonsense) {
  const collectives::AlgorithmId ring{.algorithm = Algorithm::kRing};
  const cost::Topology three = inBlocks(3, 1);
  EXPECT_THROW(cost::buildSchedule(three, Collective::kAllreduce, ring, 3, 0), ArgumentError);
  EXPECT_THROW(cost::buildSchedule(three, Collective::kBroadcast, ring, 0, -1), ArgumentError);
  EXPECT_THROW(cost::buildSchedule(three, Collective::kGather, ring, 0, 0), ArgumentError);
  EXPECT_THROW(cost::buildSchedule({{0, 2, 1}}, Collective::kAllreduce, ring, 0, 0), ArgumentError);
  EXPECT_THROW(cost::Selector(cost::Topology{}), ArgumentError);
}

}  // namespace
}  // namespace wigwag::detail::algorithms
