#include "algorithms/methods.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>

#include "algorithms/pieces.h"
#include "core/names.h"

namespace wigwag::detail {
namespace {

constexpr Piece kRingReduceScatter{ringReduceScatter, ringEffort};
constexpr Piece kRingAllgather{ringAllgather, ringEffort};
constexpr Piece kChainReduce{ringReduceScatter, chainEffort};
constexpr Piece kChainBroadcast{ringAllgather, chainEffort};
constexpr Piece kPairwiseReduceScatter{pairwiseReduceScatter, pairwiseEffort};
constexpr Piece kPairwiseAllgather{pairwiseAllgather, pairwiseEffort};
constexpr Piece kPairwiseAlltoall{pairwiseAlltoall, pairwiseEffort};
constexpr Piece kDoublingAllreduce{recursiveDoublingAllreduce, recursiveDoublingEffort};
constexpr Piece kHalvingReduceScatter{halvingReduceScatter, halvingEffort};
constexpr Piece kBruckAllgather{bruckAllgather, halvingEffort};
constexpr Piece kBruckAlltoall{bruckAlltoall, bruckAlltoallEffort};
constexpr Piece kDisseminationBarrier{disseminationBarrier, halvingEffort};
constexpr Piece kBcubeReduceScatter{bcubeReduceScatter, bcubeEffort};
constexpr Piece kBcubeAllgather{bcubeAllgather, bcubeEffort};
constexpr Piece kBinomialReduce{binomialReduce, binomialEffort};
constexpr Piece kBinomialBroadcast{binomialBroadcast, binomialEffort};
constexpr Piece kBinomialGather{binomialGather, binomialSharesEffort};
constexpr Piece kBinomialScatter{binomialScatter, binomialSharesEffort};
constexpr Piece kTwoTreeReduce{twoTreeReduce, twoTreeReduceEffort};
constexpr Piece kTwoTreeBroadcast{twoTreeBroadcast, twoTreeBroadcastEffort};
constexpr Piece kDirectAllreduce{directAllreduce, directEffort};
constexpr Piece kDirectReduce{directReduceScatter, starEffort};
constexpr Piece kDirectBroadcast{directAllgather, starEffort};
constexpr Piece kDirectReduceScatter{directReduceScatter, directSharesEffort};
constexpr Piece kDirectAllgather{directAllgather, directSharesEffort};
constexpr Piece kDirectAlltoall{directAlltoall, directSharesEffort};
constexpr Piece kDirectGather{directGather, starSharesEffort};
constexpr Piece kDirectScatter{directScatter, starSharesEffort};

// Slots of scratch, for a team of `size`.
int none(int /*size*/) { return 0; }
int one(int /*size*/) { return 1; }
int two(int size) { return std::min(size - 1, 2); }
int half(int size) { return (size + 1) / 2; }
int others(int size) { return size - 1; }

using enum Algorithm;
using enum ChunkCut;
using enum Collective;

// Those that are kinder to a network come first, and are chosen unless another is clearly cheaper.
constexpr Method kMethods[] = {
    {kAllreduce, kRecursiveDoubling, kWhole, one, kDoublingAllreduce, {}},
    {kAllreduce, kRing, kShares, none, kRingReduceScatter, kRingAllgather},
    {kAllreduce, kHalvingDoubling, kShares, none, kHalvingReduceScatter, kBruckAllgather},
    {kAllreduce, kBcube, kShares, others, kBcubeReduceScatter, kBcubeAllgather},
    {kAllreduce, kPairwise, kShares, none, kPairwiseReduceScatter, kPairwiseAllgather},
    {kAllreduce, kDirect, kShares, others, kDirectReduceScatter, kDirectAllgather},
    {kAllreduce, kDirect, kWhole, others, kDirectAllreduce, {}},
    {kAllreduce, kBinomialTree, kWhole, none, kBinomialReduce, kBinomialBroadcast},
    {kAllreduce, kPipelinedTree, kHalves, none, kTwoTreeReduce, kTwoTreeBroadcast},

    {kReduce, kBinomialTree, kWhole, one, kBinomialReduce, {}},
    {kReduce, kRing, kWhole, one, kChainReduce, {}},
    {kReduce, kPipelinedTree, kHalves, one, kTwoTreeReduce, {}},
    {kReduce, kHalvingDoubling, kShares, half, kHalvingReduceScatter, kBinomialGather},
    {kReduce, kDirect, kShares, others, kDirectReduceScatter, kDirectGather},
    {kReduce, kDirect, kWhole, others, kDirectReduce, {}},

    {kReduceScatter, kRing, kShares, two, kRingReduceScatter, {}},
    {kReduceScatter, kHalvingDoubling, kShares, half, kHalvingReduceScatter, {}},
    {kReduceScatter, kBcube, kShares, others, kBcubeReduceScatter, {}},
    {kReduceScatter, kPairwise, kShares, none, kPairwiseReduceScatter, {}},
    {kReduceScatter, kDirect, kShares, others, kDirectReduceScatter, {}},

    {kBroadcast, kBinomialTree, kWhole, none, kBinomialBroadcast, {}},
    {kBroadcast, kRing, kWhole, none, kChainBroadcast, {}},
    {kBroadcast, kPipelinedTree, kHalves, none, kTwoTreeBroadcast, {}},
    {kBroadcast, kHalvingDoubling, kShares, none, kBinomialScatter, kBruckAllgather},
    {kBroadcast, kDirect, kShares, none, kDirectScatter, kDirectAllgather},
    {kBroadcast, kDirect, kWhole, none, kDirectBroadcast, {}},

    {kAllgather, kRing, kShares, none, kRingAllgather, {}},
    {kAllgather, kBruck, kShares, none, kBruckAllgather, {}},
    {kAllgather, kBcube, kShares, none, kBcubeAllgather, {}},
    {kAllgather, kPairwise, kShares, none, kPairwiseAllgather, {}},
    {kAllgather, kDirect, kShares, none, kDirectAllgather, {}},

    {kGather, kDirect, kShares, none, kDirectGather, {}},
    {kGather, kBinomialTree, kShares, half, kBinomialGather, {}},

    {kScatter, kDirect, kShares, none, kDirectScatter, {}},
    {kScatter, kBinomialTree, kShares, half, kBinomialScatter, {}},

    {kAlltoall, kPairwise, kShares, none, kPairwiseAlltoall, {}},
    {kAlltoall, kDirect, kShares, none, kDirectAlltoall, {}},
    {kAlltoall, kBruck, kShares, others, kBruckAlltoall, {}},

    {kAlltoallv, kPairwise, kShares, none, kPairwiseAlltoall, {}},
    {kAlltoallv, kDirect, kShares, none, kDirectAlltoall, {}},

    {kBarrier, kDissemination, kWhole, none, kDisseminationBarrier, {}},
    {kBarrier, kRecursiveDoubling, kWhole, none, kDoublingAllreduce, {}},
    {kBarrier, kBinomialTree, kWhole, none, kBinomialReduce, kBinomialBroadcast},
    {kBarrier, kDirect, kWhole, none, kDirectAllreduce, {}},
};

Recipe recipeOf(const Method& method, bool hierarchical) {
  return {.algorithm = method.algorithm,
          .oneShot = method.algorithm == kDirect && method.cut == kWhole,
          .hierarchical = hierarchical};
}

// A hierarchy pays where a host can merge its ranks' data, or copy it to them. In a gather, a
// scatter or an alltoall, every byte has to cross the network anyway.
bool serves(const Method& method, Collective collective, bool hierarchical) {
  const bool hasHierarchy = collective != kGather && collective != kScatter &&
                            collective != kAlltoall && collective != kAlltoallv;
  return method.collective == collective && (hasHierarchy || !hierarchical);
}

}  // namespace

int Method::chunks(int size) const {
  if (cut == kShares) {
    return size;
  }
  return cut == kHalves ? 2 : 1;
}

int Method::rounds(int size) const {
  return first.effort(size, 1).rounds + (second ? second.effort(size, 1).rounds : 0);
}

void Method::addSteps(ScheduleBuilder& steps, const Team& team) const {
  first.addSteps(steps, team);
  if (reduces(collective)) {
    const bool allReduced = collective == kAllreduce && !second;
    steps.markFinished(allReduced ? team.allChunks() : team.shareOf(team.me()));
  }
  if (second) {
    second.addSteps(steps, team);
  }
}

std::vector<Recipe> recipesFor(Collective collective) {
  std::vector<Recipe> recipes;
  for (const bool hierarchical : {false, true}) {
    for (const Method& method : kMethods) {
      if (serves(method, collective, hierarchical)) {
        recipes.push_back(recipeOf(method, hierarchical));
      }
    }
  }
  return recipes;
}

const Method& methodOf(Collective collective, Recipe recipe) {
  for (const Method& method : kMethods) {
    if (serves(method, collective, recipe.hierarchical) &&
        recipeOf(method, recipe.hierarchical) == recipe) {
      return method;
    }
  }
  throw ArgumentError(fmt::format("{} has no {} schedule", nameOf(collective), describe(recipe)));
}

std::string describe(Recipe recipe) {
  return fmt::format("{}{}{}", recipe.hierarchical ? "hierarchical " : "",
                     recipe.oneShot ? "one-shot " : "", nameOf(recipe.algorithm));
}

}  // namespace wigwag::detail
