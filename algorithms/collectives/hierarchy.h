#pragma once

#include "algorithms/collectives/algorithm_table.h"
#include "algorithms/hosts.h"
#include "algorithms/schedule/schedule.h"

namespace wigwag::detail::collectives {

// A collective in three phases: each host reduces its ranks' data, `entry` runs between the hosts,
// and each host broadcasts the result. So a byte crosses a host's link once, not once for each
// rank.
//
// The data is divided among rails. One rank of each host leads a rail, and the leaders of a rail
// are a team. There are never more rails than ranks on the smallest host.
struct Hierarchy {
  Hierarchy(const AlgorithmEntry& entry, Rounding rounding, const algorithms::HostShape& shape);

  int lanes = 1;
  int chunks = 1;
  int scratchSlots = 0;
  bool wide = false;          // partial sums are wide
  bool wideHostSums = false;  // also those that leave a host
  Phase merge;                // within a host, before; may be absent
  Phase handOut;              // within a host, after; may be absent
};

schedule::Schedule buildHierarchical(const AlgorithmEntry& entry, Rounding rounding,
                                     const algorithms::HostMap& hosts, int host, int rank,
                                     int root);

}  // namespace wigwag::detail::collectives
