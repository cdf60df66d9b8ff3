#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <wigwag/error.h>

#include <algorithm>
#include <set>
#include <string>

#include "algorithms/analysis/verifier.h"
#include "algorithms/methods.h"
#include "test/algorithms/placements.h"

namespace wigwag::detail {
namespace {

// A sanitizer finds nothing at 64 ranks that it does not find at 24, and takes ten times as long.
constexpr bool kSanitized = WIGWAG_SANITIZED;
constexpr int kEverySizeUpTo = kSanitized ? 24 : 64;

void verify(const Topology& topology, Collective collective, Recipe recipe, int root) {
  const bool inRankOrder = recipe.algorithm == Algorithm::kDirect && !recipe.hierarchical;
  const auto fault = findFault(buildAllSchedules(topology, collective, recipe, root), collective,
                               root, inRankOrder);
  ASSERT_EQ(fault, std::nullopt) << describe(recipe) << " " << nameOf(collective) << ", root "
                                 << root << " of " << topology.size() << " ranks on hosts "
                                 << testing::PrintToString(topology.hostOf);
}

// Verifies the recipes that `wanted` accepts, with every `rootStride`-th rank as the root, counted
// from the last.
template <typename Filter>
void verifyRecipes(const Topology& topology, int rootStride, Filter wanted) {
  for (const Collective collective : kEveryCollective) {
    for (const Recipe recipe : recipesFor(collective)) {
      if (!wanted(collective, recipe)) {
        continue;
      }
      for (int root = hasRoot(collective) ? topology.size() - 1 : 0;
           root >= 0 && !testing::Test::HasFailure(); root -= rootStride) {
        verify(topology, collective, recipe, root);
      }
    }
  }
}

bool all(Collective /*collective*/, Recipe /*recipe*/) { return true; }
bool flat(Collective /*collective*/, Recipe recipe) { return !recipe.hierarchical; }
bool hierarchical(Collective /*collective*/, Recipe recipe) { return recipe.hierarchical; }

// Those in which a rank has only a few steps, so that all ranks' schedules are small together.
bool sparse(Collective collective, Recipe recipe) {
  const bool hasManyChunks = methodOf(collective, recipe).cut == ChunkCut::kShares;
  return collective == Collective::kGather || collective == Collective::kScatter ||
         (!hasManyChunks && recipe.algorithm != Algorithm::kDirect);
}

TEST(Schedules, AreRightForEverySizeAndRoot) {
  for (int size = 1; size <= kEverySizeUpTo; ++size) {
    verifyRecipes(inBlocks(size, 1), 1, flat);
  }
}

TEST(Schedules, AreRightOverHostsForEverySizeAndRoot) {
  for (int size = 1; size <= kEverySizeUpTo; ++size) {
    verifyRecipes(dealtTo(size, 5), 1, hierarchical);
  }
}

TEST(Schedules, AreRightForEveryPlacementOfAFewRanks) {
  std::vector<Topology> placements = {inBlocks(1, 1)};
  for (std::size_t next = 0; next < placements.size(); ++next) {
    const Topology topology = placements[next];
    verifyRecipes(topology, 1, all);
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
      verifyRecipes(inBlocks(size, perHost), size / 2 + 1, all);
    }
    verifyRecipes(dealtTo(size, 3), size / 2 + 1, all);
  }
}

TEST(Schedules, AreRightForHundredsOfRanks) {
  verifyRecipes(dealtTo(kSanitized ? 100 : 257, 31), 200, all);
  verifyRecipes(inBlocks(kSanitized ? 128 : 384, 8), 400, all);
}

TEST(Schedules, AreRightForThousandsOfRanks) {
  verifyRecipes(dealtTo(kSanitized ? 300 : 1001, 77), 2000, sparse);
  verifyRecipes(inBlocks(kSanitized ? 512 : 4096, 4), 5000, sparse);
}

// The others have up to 67 million steps in all at this size: it takes minutes, and 5 GB.
TEST(Schedules, DISABLED_AreAllRightFor4096Ranks) { verifyRecipes(inBlocks(4096, 4), 5000, all); }

TEST(Schedules, UseEveryAlgorithm) {
  std::set<Algorithm> used;
  for (const Collective collective : kEveryCollective) {
    for (const Recipe recipe : recipesFor(collective)) {
      used.insert(recipe.family());
    }
  }
  EXPECT_EQ(used.size(), static_cast<std::size_t>(Algorithm::kHierarchical));
}

// What `rank` sends to other hosts, in units of the whole buffer.
double sentAway(const Topology& topology, Collective collective, Recipe recipe, int rank) {
  const Schedule schedule = buildSchedule(topology, collective, recipe, rank, 0);
  const auto sends = std::ranges::count_if(schedule.steps, [&](const Step& step) {
    return step.kind == StepKind::kSend && topology.hostOf[step.peer] != topology.hostOf[rank];
  });
  return static_cast<double>(sends) / schedule.chunks;
}

TEST(Schedules, ReduceScatterMovesHalfOfTheLeastThatAnAllreduceCan) {
  for (const int size : {2, 7, 12, 16}) {
    const Topology topology = inBlocks(size, 1);
    const double least = (size - 1.0) / size;
    for (const Recipe recipe : recipesFor(Collective::kReduceScatter)) {
      for (int rank = 0; rank < size; ++rank) {
        EXPECT_DOUBLE_EQ(sentAway(topology, Collective::kReduceScatter, recipe, rank), least);
        EXPECT_DOUBLE_EQ(sentAway(topology, Collective::kAllreduce, recipe, rank), 2 * least);
      }
    }
  }
}

TEST(Schedules, HierarchySendsNoMoreFromAHostThanOneRankWould) {
  const Topology topology = dealtTo(23, 5);
  const Recipe recipe{.algorithm = Algorithm::kHalvingDoubling, .hierarchical = true};
  std::vector<double> sent(5);
  for (int rank = 0; rank < topology.size(); ++rank) {
    sent[topology.hostOf[rank]] += sentAway(topology, Collective::kAllreduce, recipe, rank);
  }
  EXPECT_THAT(sent, testing::Each(testing::DoubleEq(2 * 4 / 5.0)));
}

TEST(Schedules, PipelinedTreeSendsEachByteOnceFromARank) {
  const Recipe recipe{.algorithm = Algorithm::kPipelinedTree};
  for (int size = 2; size <= 20; ++size) {
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_LE(sentAway(inBlocks(size, 1), Collective::kBroadcast, recipe, rank), 1);
    }
  }
}

TEST(Schedules, OfReductionsNeverCopy) {
  const Topology topology = dealtTo(11, 3);
  for (const Collective collective :
       {Collective::kAllreduce, Collective::kReduce, Collective::kReduceScatter}) {
    for (const Recipe recipe : recipesFor(collective)) {
      for (const Schedule& schedule : buildAllSchedules(topology, collective, recipe, 4)) {
        EXPECT_EQ(std::ranges::count(schedule.steps, StepKind::kCopy, &Step::kind), 0)
            << describe(recipe) << " " << nameOf(collective);
      }
    }
  }
}

TEST(Schedules, AreRefusedForNonsense) {
  const Recipe ring{.algorithm = Algorithm::kRing};
  const Topology three = inBlocks(3, 1);
  EXPECT_THROW(buildSchedule(three, Collective::kAllreduce, ring, 3, 0), ArgumentError);
  EXPECT_THROW(buildSchedule(three, Collective::kBroadcast, ring, 0, -1), ArgumentError);
  EXPECT_THROW(buildSchedule(three, Collective::kGather, ring, 0, 0), ArgumentError);
  EXPECT_THROW(buildSchedule({{0, 2, 1}}, Collective::kAllreduce, ring, 0, 0), ArgumentError);
  EXPECT_THROW(Selector(Topology{}), ArgumentError);
}

}  // namespace
}  // namespace wigwag::detail
