#pragma once

#include "algorithms/hosts.h"
#include "algorithms/methods.h"

namespace wigwag::detail {

// One kind of link. Times are in seconds.
struct LinkModel {
  double latency = 0;    // of an empty message, from the sender's call to the receiver's return
  double overhead = 0;   // the part of that for which each end's processor is busy
  double bandwidth = 0;  // in bytes a second, each way
};

// The machines that schedules are priced for. The defaults are what selection assumes.
struct NetworkModel {
  LinkModel remote{15e-6, 3e-6, 3e9};    // the bandwidth is a host's, shared by its ranks
  LinkModel local{0.5e-6, 0.1e-6, 8e9};  // the bandwidth is a rank's
};

// Seconds for one call, in closed form. `bytes` is the whole of the larger buffer at the root.
double estimateSeconds(const Method& method, bool hierarchical, const HostShape& shape,
                       double bytes, const NetworkModel& network);

}  // namespace wigwag::detail
