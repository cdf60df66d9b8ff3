#pragma once

#include <optional>

#include "communicator/control/diagnosis.h"
#include "communicator/fault/failure.h"
#include "communicator/setup/roster.h"

namespace wigwag::detail::fault {

// Blames those that have not passed the most usual of at least two `versions` of the call.
Failure blameMismatch(std::uint64_t sequence, std::string_view name,
                      const control::Diagnosis::Versions& versions, const setup::Roster& roster);

// Puts a finding into words. Nothing if it blames nobody. `history` and `probes` are this rank's.
std::optional<Failure> blame(const control::Diagnosis::Finding& finding,
                             const setup::Roster& roster, const call::CallHistory& history,
                             const control::CallProbes& probes);

}  // namespace wigwag::detail::fault
