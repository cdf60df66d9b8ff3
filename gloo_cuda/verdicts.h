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

// Fails the group for the trouble in this rank's report, or opens an inquiry that will. If the
// peers' reports are needed and are not all there, it does nothing unless `isFinal`.
void judgeReport(Monitor& monitor, const Workspace& workspace, bool isFinal);

}  // namespace wigwag::detail::gpu
