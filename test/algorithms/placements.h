#pragma once

#include <array>

#include "algorithms/cost/selection.h"

namespace wigwag::detail::algorithms {

inline constexpr auto kEveryCollective = [] {
  std::array<Collective, kCollectiveCount> all{};
  for (int index = 0; index < kCollectiveCount; ++index)
    all[index] = static_cast<Collective>(index);
  return all;
}();

// Consecutive ranks fill one host after another. The last host may have fewer.
inline cost::Topology inBlocks(int size, int perHost) {
  cost::Topology topology;
  for (int rank = 0; rank < size; ++rank) {
    topology.hostOf.push_back(rank / perHost);
  }
  return topology;
}

// Consecutive ranks go to different hosts, so none is next to another of its host.
inline cost::Topology dealtTo(int size, int hosts) {
  cost::Topology topology;
  for (int rank = 0; rank < size; ++rank) {
    topology.hostOf.push_back(rank % hosts);
  }
  return topology;
}

}  // namespace wigwag::detail::algorithms
