#pragma once

// Puts into words what a rank's kernel has reported.

#include <string>

#include "communicator/failure.h"
#include "communicator/monitor.h"
#include "gloo_cuda/workspace.h"

namespace wigwag::detail::gpu {

// "allreduce #12", or "send".
std::string nameOfCall(const Report& report);

Failure lengthsDiffer(const Roster& roster, int sender, std::size_t sent, int receiver,
                      std::size_t expected);

// How long the ranks get to tell their side, or a death to become known.
inline constexpr std::chrono::milliseconds kHearing{300};

// Fails the group for the trouble in this rank's report, which is `age` old, or opens an inquiry
// that will. While the peers' reports are needed and may yet come, it does nothing.
void judgeReport(Monitor& monitor, const Workspace& workspace, Clock::duration age);

}  // namespace wigwag::detail::gpu
