#pragma once

// Turns the report of a rank's failed kernel into a failure of the group.

#include <string>

#include "communicator/fault/failure.h"
#include "communicator/fault/group_health.h"
#include "gloo_cuda/group/workspace.h"

namespace wigwag::detail::gpu::group {

// "allreduce #12", or "send".
std::string nameOfCall(const protocol::DeviceReport& report);

fault::Failure messagesDiffer(const setup::Roster& roster, int sender,
                              protocol::MessageSignature sent, int receiver,
                              protocol::MessageSignature expected);

// Fails the group for the error in this rank's report, or starts a diagnosis that will. It does
// nothing while the peers' reports are needed and may yet come, so call it until the group has
// failed.
void diagnoseReport(fault::GroupHealth& health, const Workspace& workspace,
                    Clock::time_point reportedAt);

// For ranks that have left, though the call of that name needs them.
fault::Failure leftWithout(const setup::Roster& roster, std::vector<int> ranks,
                           std::string_view call);

// Why a rank aborts, if the call of that name was to start in a failed epoch.
std::string cameAfterFailure(std::string_view call);

}  // namespace wigwag::detail::gpu::group
