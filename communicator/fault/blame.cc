#include "communicator/fault/blame.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "communicator/fault/group_health.h"

namespace wigwag::detail::fault {
namespace {

using Finding = control::Diagnosis::Finding;

std::string describeLate(const Finding& finding, const setup::Roster& roster,
                         const call::CallHistory& history) {
  const control::Diagnosis::Position& position = finding.latePosition;
  const std::string latest =
      history.numberOf(position.call) == 0
          ? "no collective was entered there yet"
          : fmt::format("the last one entered there was #{}, {}", history.numberOf(position.call),
                        std::bit_cast<call::Signature>(position.signature).describe());
  return fmt::format("{} {} not made {}; {}", roster.identify(finding.late.ranks()),
                     finding.late.size() == 1 ? "is alive but has" : "are alive but have",
                     history.nameOf(position.call + 1), latest);
}

std::string describeBusy(const Finding& finding, const setup::Roster& roster) {
  return fmt::format("{} {} a chain of ranks that wait for each other",
                     roster.identify(finding.busy.ranks()),
                     finding.busy.size() == 1 ? "is alive but holds up" : "are alive but hold up");
}

// A silent rank has entered the call that it last showed, and any that has ended here and could
// not have without it.
std::string describeSilent(const Finding& finding, const setup::Roster& roster,
                           const call::CallHistory& history, const control::CallProbes& probes) {
  const std::vector<int> silent = finding.silent.ranks();
  control::Probe last = silent.size() == 1 ? probes.latestOf(silent[0]) : control::Probe{};
  for (std::uint64_t sequence = history.finished(); sequence > last.entered; --sequence) {
    const std::optional<call::Signature> signature = history.find(sequence);
    if (!signature) break;
    if (needsAllRanks(*signature, roster.rank)) last = {sequence, 0, *signature};
  }
  return fmt::format("{} {} {}; {}", roster.identify(silent), silent.size() == 1 ? "is" : "are",
                     finding.isUnreachable ? "unreachable: not even the host answers"
                                           : "frozen: the host answers, the process does not",
                     history.numberOf(last.entered) == 0
                         ? "no collective is known to have been entered there"
                         : fmt::format("the last call known to have been entered there was #{}, {}",
                                       history.numberOf(last.entered), last.signature.describe()));
}

}  // namespace

Failure blameMismatch(std::uint64_t sequence, std::string_view name,
                      const control::Diagnosis::Versions& versions, const setup::Roster& roster) {
  constexpr std::size_t kVersionsShown = 4;
  struct Version {
    std::string text;
    std::vector<int> ranks;
  };
  std::vector<Version> sorted;
  for (const auto& [words, ranks] : versions)
    sorted.push_back({std::bit_cast<call::Signature>(words).describe(), ranks.ranks()});
  std::ranges::sort(sorted, {}, [](const Version& version) {
    return std::pair(-std::ssize(version.ranks), version.ranks.front());
  });

  // With no most usual version, nobody can say who is right.
  const bool hasUsual = sorted[0].ranks.size() > sorted[1].ranks.size();
  const std::size_t firstOdd = hasUsual ? 1 : 0;
  Failure failure{Failure::Kind::kMismatch, {}, fmt::format("{} differs: ", name), sequence};
  for (std::size_t i = firstOdd; i < sorted.size(); ++i) {
    failure.ranks.insert(failure.ranks.end(), sorted[i].ranks.begin(), sorted[i].ranks.end());
    if (i > kVersionsShown) continue;
    failure.cause += fmt::format("{}{} called {}", i == firstOdd ? "" : "; ",
                                 roster.identify(sorted[i].ranks), sorted[i].text);
  }
  if (hasUsual) failure.cause += fmt::format("; the others called {}", sorted[0].text);
  std::ranges::sort(failure.ranks);
  return failure;
}

std::optional<Failure> blame(const Finding& finding, const setup::Roster& roster,
                             const call::CallHistory& history, const control::CallProbes& probes) {
  if (!finding.versions.empty())
    return blameMismatch(finding.sequence, history.nameOf(finding.sequence), finding.versions,
                         roster);
  std::string cause;
  if (!finding.silent.empty()) cause = describeSilent(finding, roster, history, probes);
  if (!finding.late.empty())
    cause += (cause.empty() ? "" : "; ") + describeLate(finding, roster, history);
  if (!finding.busy.empty()) cause += (cause.empty() ? "" : "; ") + describeBusy(finding, roster);
  if (cause.empty()) return std::nullopt;
  if (!finding.heldUp.empty())
    cause += fmt::format("; the call waits for that through {}",
                         roster.identify(finding.heldUp.ranks()));
  return Failure{Failure::Kind::kTimeout,
                 (finding.silent | finding.late | finding.busy).ranks(),
                 cause,
                 finding.sequence,
                 finding.overdue.ranks(),
                 finding.silent.ranks()};
}

}  // namespace wigwag::detail::fault
