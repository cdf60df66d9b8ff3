#pragma once

#include "algorithms/hosts.h"
#include "algorithms/methods.h"
#include "algorithms/network_model.h"

namespace wigwag::detail {

// Seconds for one call, in closed form. `bytes` is the whole of the larger buffer at the root.
double estimateSeconds(const Method& method, bool hierarchical, const HostShape& shape,
                       double bytes, const NetworkModel& network);

}  // namespace wigwag::detail
