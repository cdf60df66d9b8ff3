#pragma once

#include <wigwag/options.h>

#include <cstddef>
#include <vector>

#include "algorithms/schedule.h"
#include "core/collective.h"

namespace wigwag::detail {

// What the ranks agreed on at set-up. Every choice comes from this, so all ranks choose alike.
struct Topology {
  // For each rank, its host, numbered from 0 in order of first appearance. Ranks of one host talk
  // through shared memory. They need not be adjacent, nor equally many on each host.
  std::vector<int> hostOf;
  Algorithm forced = Algorithm::kAuto;
  bool reproducible = false;

  int size() const { return static_cast<int>(hostOf.size()); }
};

// The forced algorithm if it serves `collective`, otherwise the cheapest; never kAuto. Reproducible
// mode overrules both for a reduction. `bytes` is the whole of the larger buffer at the root, and
// is ignored for alltoallv. Allocates nothing.
Algorithm chooseAlgorithm(const Topology& topology, Collective collective, std::size_t bytes);

// `algorithm` must be one that chooseAlgorithm can give for `collective`. Needs two ranks or more.
Schedule buildSchedule(const Topology& topology, Collective collective, Algorithm algorithm,
                       int rank, int root);

}  // namespace wigwag::detail
