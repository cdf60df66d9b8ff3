#pragma once

#include <vector>

#include "communicator/status/report.h"
#include "transport/connect/endpoint.h"

namespace wigwag::detail::status {

// The reports of each job that one of `wanted` is in. If all of its wanted ranks are silent, this
// host's other ranks are asked. Meshes that have ended, and other users', are passed over.
//
// A mesh that is silent for `silenceLimit`, and is in no other's job, is a job by itself, and
// frozen.
std::vector<std::vector<RankReport>> askJobsOf(const std::vector<connect::Endpoint>& wanted,
                                               bool wantsCalls, Clock::duration silenceLimit);

}  // namespace wigwag::detail::status
