#include "algorithms/analysis/verifier.h"

#include <fmt/core.h>

#include "algorithms/analysis/checks.h"

namespace wigwag::detail::analysis {

using schedule::Schedule;

std::vector<Schedule> buildAllSchedules(const cost::Topology& topology, Collective collective,
                                        collectives::AlgorithmId id, int root) {
  std::vector<Schedule> schedules;
  schedules.reserve(topology.hostOf.size());
  for (int rank = 0; rank < topology.size(); ++rank) {
    schedules.push_back(cost::buildSchedule(topology, collective, id, rank, root));
  }
  return schedules;
}

std::optional<std::string> findFault(std::span<const Schedule> schedules, Collective collective,
                                     int root, bool inRankOrder, int mostRoundings) {
  const BufferRules rules{collective, static_cast<int>(schedules.size()), root};
  if (root < 0 || root >= rules.size) {
    return fmt::format("there is no rank {} among {} ranks", root, rules.size);
  }
  try {
    checkForm(schedules, rules);
    checkResults(schedules, rules, inRankOrder, mostRoundings);
  } catch (const ScheduleFault& fault) {
    return fault.what();
  }
  return std::nullopt;
}

}  // namespace wigwag::detail::analysis
