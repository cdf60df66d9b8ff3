#pragma once

#include <vector>

#include "algorithms/selection.h"

namespace wigwag::detail {

inline constexpr Collective kEveryCollective[] = {
    Collective::kAllreduce, Collective::kReduce, Collective::kReduceScatter, Collective::kBroadcast,
    Collective::kAllgather, Collective::kGather, Collective::kScatter,       Collective::kAlltoall,
    Collective::kAlltoallv, Collective::kBarrier};

// Consecutive ranks fill one host after another. The last host may have fewer.
inline Topology inBlocks(int size, int perHost) {
  Topology topology;
  for (int rank = 0; rank < size; ++rank) {
    topology.hostOf.push_back(rank / perHost);
  }
  return topology;
}

// The ranks are dealt to the hosts like cards, so none is next to another of its host.
inline Topology dealtTo(int size, int hosts) {
  Topology topology;
  for (int rank = 0; rank < size; ++rank) {
    topology.hostOf.push_back(rank % hosts);
  }
  return topology;
}

}  // namespace wigwag::detail
