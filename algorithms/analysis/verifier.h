#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "algorithms/selection.h"

namespace wigwag::detail {

// Every rank's schedule, in rank order.
std::vector<Schedule> buildAllSchedules(const Topology& topology, Collective collective,
                                        Recipe recipe, int root);

// Proves, without moving data, that `schedules` keep every rule of schedule.h and compute
// `collective`, with the same bits on all ranks, whichever of them run in place. If `inRankOrder`,
// each result must also be one reduction of the raw inputs, in rank order. Returns the first fault.
std::optional<std::string> findFault(std::span<const Schedule> schedules, Collective collective,
                                     int root, bool inRankOrder = false);

}  // namespace wigwag::detail
