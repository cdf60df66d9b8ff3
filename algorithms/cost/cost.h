#pragma once

#include "algorithms/collectives/algorithm_table.h"
#include "algorithms/cost/network_model.h"
#include "algorithms/hosts.h"

namespace wigwag::detail::cost {

// Seconds for one call, in closed form. `bytes` is the whole of the larger buffer at the root.
double estimateSeconds(const collectives::AlgorithmEntry& entry, collectives::AlgorithmId id,
                       const algorithms::HostShape& shape, double bytes,
                       const NetworkModel& network);

}  // namespace wigwag::detail::cost
