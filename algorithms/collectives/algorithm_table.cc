#include "algorithms/collectives/algorithm_table.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>

#include "core/names.h"

namespace wigwag::detail::collectives {
namespace {

// Slots of scratch, for a team of `size`.
int none(int /*size*/) { return 0; }
int one(int /*size*/) { return 1; }
int both(int /*size*/) { return 2; }
int two(int size) { return std::min(size - 1, 2); }
int half(int size) { return (size + 1) / 2; }
int overHalf(int size) { return half(size) + 1; }
int others(int size) { return size - 1; }
int all(int size) { return size; }

constexpr Phase kRingReduceScatter{ringReduceScatter, cost::ringCost, two};
constexpr Phase kRingAllgather{ringAllgather, cost::ringCost};
constexpr Phase kChainReduce{ringReduceScatter, cost::chainCost, one};
constexpr Phase kChainBroadcast{ringAllgather, cost::chainCost};
constexpr Phase kPairwiseReduceScatter{pairwiseReduceScatter, cost::pairwiseCost, one};
constexpr Phase kPairwiseAllgather{pairwiseAllgather, cost::pairwiseCost};
constexpr Phase kPairwiseAlltoall{pairwiseAlltoall, cost::pairwiseCost};
constexpr Phase kDoublingAllreduce{recursiveDoublingAllreduce, cost::recursiveDoublingCost, two};
constexpr Phase kHalvingReduceScatter{halvingReduceScatter, cost::halvingCost, overHalf};
constexpr Phase kBruckAllgather{bruckAllgather, cost::halvingCost};
constexpr Phase kBruckAlltoall{bruckAlltoall, cost::bruckAlltoallCost};
constexpr Phase kDisseminationBarrier{disseminationBarrier, cost::halvingCost};
constexpr Phase kBcubeReduceScatter{bcubeReduceScatter, cost::bcubeCost, all};
constexpr Phase kBcubeAllgather{bcubeAllgather, cost::bcubeCost};
constexpr Phase kBinomialReduce{binomialReduce, cost::binomialCost, one};
constexpr Phase kBinomialBroadcast{binomialBroadcast, cost::binomialCost};
constexpr Phase kBinomialGather{binomialGather, cost::binomialPartsCost};
constexpr Phase kBinomialScatter{binomialScatter, cost::binomialPartsCost};
constexpr Phase kTwoTreeReduce{twoTreeReduce, cost::twoTreeReduceCost, both};
constexpr Phase kTwoTreeBroadcast{twoTreeBroadcast, cost::twoTreeBroadcastCost};
constexpr Phase kDirectAllreduce{directAllreduce, cost::directCost};
constexpr Phase kDirectReduce{directReduceScatter, cost::starCost};
constexpr Phase kDirectBroadcast{directAllgather, cost::starCost};
constexpr Phase kDirectReduceScatter{directReduceScatter, cost::directPartsCost};
constexpr Phase kDirectAllgather{directAllgather, cost::directPartsCost};
constexpr Phase kDirectAlltoall{directAlltoall, cost::directPartsCost};
constexpr Phase kDirectGather{directGather, cost::starPartsCost};
constexpr Phase kDirectScatter{directScatter, cost::starPartsCost};

using enum Algorithm;
using enum ChunkCut;
using enum Collective;

// Those that cause less congestion come first, and are chosen unless another is clearly cheaper.
constexpr AlgorithmEntry kAlgorithms[] = {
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

constexpr bool isEveryCollectiveServed() {
  for (int index = 0; index < kCollectiveCount; ++index) {
    if (std::ranges::count(kAlgorithms, static_cast<Collective>(index),
                           &AlgorithmEntry::collective) == 0)
      return false;
  }
  return true;
}
static_assert(isEveryCollectiveServed(), "each collective needs a row in the table above");

AlgorithmId idOf(const AlgorithmEntry& entry, bool hierarchical, Rounding rounding) {
  return {.algorithm = entry.algorithm,
          .oneShot = entry.algorithm == kDirect && entry.cut == kWhole,
          .hierarchical = hierarchical,
          .rounding = rounding};
}

// A hierarchy pays where a host can merge its ranks' data, or copy it to them. In a gather, a
// scatter or an alltoall, every byte has to cross the network anyway.
bool hasHierarchy(Collective collective) {
  switch (collective) {
    case kAllreduce:
    case kReduce:
    case kReduceScatter:
    case kBroadcast:
    case kAllgather:
    case kBarrier:
      return true;
    case kGather:
    case kScatter:
    case kAlltoall:
    case kAlltoallv:
      break;
  }
  return false;
}

bool serves(const AlgorithmEntry& entry, Collective collective, bool hierarchical,
            Rounding rounding) {
  return entry.collective == collective && (!hierarchical || hasHierarchy(collective)) &&
         (rounding == Rounding::kAtEachStep || reduces(collective));
}

}  // namespace

int AlgorithmEntry::chunks(int size) const {
  if (cut == kShares) {
    return size;
  }
  return cut == kHalves ? 2 : 1;
}

int AlgorithmEntry::rounds(int size) const {
  return first.costTerms(size, 1).rounds + (second ? second.costTerms(size, 1).rounds : 0);
}

void AlgorithmEntry::addSteps(ScheduleBuilder& steps, const Team& team) const {
  if (first.forwards(team.size())) steps.carryWideFrom(steps.round() + 1);
  first.addSteps(steps, team);
  if (reduces(collective)) {
    steps.markFinished(finishesEverywhere() ? team.allChunks() : team.partOf(team.me()));
  }
  if (second) {
    second.addSteps(steps, team);
  }
}

std::vector<AlgorithmId> algorithmsFor(Collective collective, Rounding rounding) {
  std::vector<AlgorithmId> ids;
  for (const bool hierarchical : {false, true}) {
    for (const AlgorithmEntry& entry : kAlgorithms) {
      if (serves(entry, collective, hierarchical, rounding)) {
        ids.push_back(idOf(entry, hierarchical, rounding));
      }
    }
  }
  return ids;
}

const AlgorithmEntry& methodOf(Collective collective, AlgorithmId id) {
  for (const AlgorithmEntry& entry : kAlgorithms) {
    if (serves(entry, collective, id.hierarchical, id.rounding) &&
        idOf(entry, id.hierarchical, id.rounding) == id) {
      return entry;
    }
  }
  throw ArgumentError(fmt::format("{} has no {} schedule", nameOf(collective), describe(id)));
}

std::string describe(AlgorithmId id) {
  return fmt::format("{}{}{}", id.hierarchical ? "hierarchical " : "",
                     id.oneShot ? "one-shot " : "", nameOf(id.algorithm));
}

}  // namespace wigwag::detail::collectives
