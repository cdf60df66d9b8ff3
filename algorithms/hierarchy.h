#pragma once

#include "algorithms/hosts.h"
#include "algorithms/methods.h"
#include "algorithms/schedule.h"

namespace wigwag::detail {

// A collective in three phases: each host merges its ranks' data, `method` runs between the hosts,
// and each host hands out the result. So a byte crosses a host's link once, not once for each rank.
//
// The data is divided among lanes. One rank of each host leads a lane, and the leaders of a lane
// are a team. There are never more lanes than ranks on the smallest host.
struct Hierarchy {
  Hierarchy(const Method& method, const HostShape& shape);

  int lanes = 1;
  int chunks = 1;
  int scratchSlots = 0;
  Piece merge;    // within a host, before; may be absent
  Piece handOut;  // within a host, after; may be absent
};

Schedule buildHierarchical(const Method& method, const HostMap& hosts, int host, int rank,
                           int root);

}  // namespace wigwag::detail
