#pragma once

// Tools that judge schedules without running them: `findFault` says whether they are right, and
// `Simulator` how long they take. They serve tests and wigwag-simulate, run on the caller's thread,
// and are not in libwigwag.

#include <climits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "algorithms/cost/selection.h"

namespace wigwag::detail::analysis {

// Every rank's schedule, in rank order.
std::vector<schedule::Schedule> buildAllSchedules(const cost::Topology& topology,
                                                  Collective collective,
                                                  collectives::AlgorithmId id, int root);

// Proves, without moving data, that `schedules` keep every rule of schedule.h and compute
// `collective`, with the same bits on all ranks, whichever of them run in place. If `inRankOrder`,
// each result must also be one reduction of the raw inputs, in rank order. No input may
// be rounded to the elements' type more than `mostRoundings` times on its way to a result: that is,
// by a reduction whose target is not wide. Returns the first fault.
std::optional<std::string> findFault(std::span<const schedule::Schedule> schedules,
                                     Collective collective, int root, bool inRankOrder = false,
                                     int mostRoundings = INT_MAX);

}  // namespace wigwag::detail::analysis
