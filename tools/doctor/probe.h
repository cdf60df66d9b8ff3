#pragma once

#include <wigwag/communicator.h>

#include <string>

namespace wigwag::doctor {

// The titles of the columns that `probeLink` fills.
std::string linkHeading();

// Times messages to `peer`, which makes the same call. Returns a row with the transport, the
// latency, the bandwidth and the reason for that transport. Throws if a byte arrives wrong.
std::string probeLink(Communicator& world, int peer);

}  // namespace wigwag::doctor
