#include "communicator/status/job.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <tuple>
#include <utility>

namespace wigwag::detail::status {
namespace {

// A rank's own report counts for more than what its neighbours say of it, and a proof of its end
// for more than silence.
std::map<std::uint64_t, RankReport> mergeByRank(std::vector<RankReport> reports) {
  std::map<std::uint64_t, RankReport> merged;
  for (RankReport& report : reports) {
    const auto [entry, isNew] = merged.try_emplace(report.numbers.id);
    RankReport& known = entry->second;
    if (isNew || report.numbers.state == RankState::kRunning) {
      known = std::move(report);
    } else if (known.numbers.state != RankState::kRunning) {
      known.numbers.state = std::max(known.numbers.state, report.numbers.state);
      std::ranges::move(report.groups, std::back_inserter(known.groups));
    }
  }
  return merged;
}

std::string groupNameOf(const GroupReport& report) {
  return fmt::format("{}{}",
                     report.label.empty() ? (report.numbers.isPending ? "a new world" : "the world")
                                          : "group " + report.label,
                     report.numbers.isForGpu ? " on the GPU" : "");
}

double sumOver(const std::vector<GroupReport>& groups, double DelayCaused::* delay) {
  double sum = 0;
  for (const GroupReport& group : groups) sum += group.numbers.delay.*delay;
  return sum;
}

}  // namespace

double JobReport::Rank::delayInAll() const { return sumOver(groups, &DelayCaused::inAll); }
double JobReport::Rank::delayLately() const { return sumOver(groups, &DelayCaused::lately); }

std::string JobReport::Rank::identify() const {
  return fmt::format("rank {} ({}, pid {})", rank, hostName, numbers.pid);
}

JobReport::JobReport(std::vector<RankReport> reports) {
  std::set<std::uint64_t> failed;
  for (const RankReport& report : reports) {
    for (const GroupReport& group : report.groups) {
      if (!group.failure.empty()) failed.insert(group.numbers.id);
    }
  }
  const auto importance = [&](const GroupReport& group) {
    return std::tuple(!group.numbers.isPending, !failed.contains(group.numbers.id),
                      group.numbers.size, !group.numbers.isForGpu, group.label.empty(),
                      group.numbers.id);
  };
  for (auto& [id, report] : mergeByRank(std::move(reports))) {
    const int rank =
        report.groups.empty()
            ? -1
            : std::ranges::max_element(report.groups, {}, importance)->numbers.globalRank;
    ranks.push_back({std::move(report), rank});
  }
  std::ranges::stable_sort(ranks, {}, &Rank::rank);

  std::map<std::uint64_t, Group> byId;
  std::map<std::uint64_t, const Rank*> rankOf;
  for (const Rank& rank : ranks) {
    rankOf[rank.numbers.id] = &rank;
    hosts[rank.numbers.hostKey].push_back(&rank);
    for (const GroupReport& report : rank.groups) {
      Group& group =
          byId.try_emplace(
                  report.numbers.id,
                  Group{report.numbers.id, report.numbers.size, groupNameOf(report), {}, {}})
              .first->second;
      group.members.try_emplace(report.numbers.rank, Member{&rank, &report});
      if (group.failure.empty()) group.failure = report.failure;
    }
  }
  for (auto& [id, group] : byId) groups.push_back(std::move(group));
  std::ranges::stable_sort(groups, {}, [](const Group& group) {
    const Member& first = group.members.begin()->second;
    return std::tuple(first.report->numbers.isPending, !group.failure.empty(), -group.size,
                      first.report->numbers.isForGpu, !first.report->label.empty(),
                      first.rank->rank);
  });
  if (!groups.empty()) unheardRanks = std::max(0, groups[0].size - static_cast<int>(ranks.size()));

  for (const Rank& rank : ranks) {
    for (const LinkReport& link : rank.links) {
      if (const auto peer = rankOf.find(link.numbers.peer); peer != rankOf.end())
        links.push_back({&rank, peer->second, &link});
    }
  }
}

// A world that is smaller than the job is another job, whose ranks are not these.
std::vector<const JobReport::Rank*> JobReport::absentFrom(const Group& pending,
                                                          const std::vector<int>& expected) const {
  std::set<const Rank*> present;
  for (const auto& [index, member] : pending.members) present.insert(member.rank);
  const std::set<int> listed(expected.begin(), expected.end());
  std::vector<const Rank*> absent;
  for (const Rank& rank : ranks) {
    const bool isExpected =
        listed.empty() ? pending.size >= groups.front().size : listed.contains(rank.rank);
    if (isExpected && !present.contains(&rank)) absent.push_back(&rank);
  }
  return absent;
}

std::vector<JobReport::Wait> JobReport::longWaitsIn(const Group& group) const {
  return waitsIn(group, secondsOf(timing::kShortestStall) / 2);
}

std::vector<JobReport::Wait> JobReport::waitsIn(const Group& group, double seconds) const {
  static constexpr std::array kMessageCalls{"a send", "a receive", "the forming of a subgroup"};
  std::vector<Wait> waits;
  std::map<std::uint64_t, Wait> collectives;
  for (const auto& [rank, member] : group.members) {
    const GroupReport::Numbers& numbers = member.report->numbers;
    if (numbers.stalledFor >= seconds && numbers.stalledFor > 0) {
      Wait& wait = collectives[numbers.entered];
      if (wait.waiters.empty())
        wait.call = numbers.numberOf(numbers.entered) == 0
                        ? "the set-up"
                        : fmt::format("call #{} ({})", numbers.numberOf(numbers.entered),
                                      member.report->call);
      wait.seconds = std::max(wait.seconds, numbers.stalledFor);
      wait.waiters.push_back(member.rank);
      if (!numbers.isBlocked) wait.unblocked.push_back(member.rank);
    }
    for (const MessageWait& message : member.report->messageWaits) {
      if (message.seconds < seconds) continue;
      Wait& wait = waits.emplace_back();
      wait.call = kMessageCalls.at(static_cast<std::size_t>(message.kind));
      wait.seconds = message.seconds;
      wait.waiters = {member.rank};
      if (!message.isBlocked) wait.unblocked = wait.waiters;
      wait.takesAnySource = message.peer < 0;
      if (const auto peer = group.members.find(message.peer); peer != group.members.end()) {
        wait.awaited = {peer->second.rank};
      } else {
        wait.unheardMembers = wait.takesAnySource ? 0 : 1;
      }
    }
  }
  // A rank that does not answer counts as having made no call.
  for (auto& [sequence, wait] : collectives) {
    for (const auto& [rank, member] : group.members) {
      if (member.report->numbers.entered < sequence) wait.awaited.push_back(member.rank);
    }
    wait.unheardMembers = group.size - static_cast<int>(group.members.size());
    const GroupReport& any = *group.members.begin()->second.report;
    if (any.numbers.isPending) wait.awaited = absentFrom(group, any.expected);
    waits.push_back(std::move(wait));
  }
  for (Wait& wait : waits) wait.group = &group;
  return waits;
}

std::vector<JobReport::Wait> JobReport::waits(double seconds) const {
  std::vector<Wait> waits;
  for (const Group& group : groups)
    std::ranges::move(waitsIn(group, seconds), std::back_inserter(waits));
  std::ranges::stable_sort(waits, std::greater(), &Wait::seconds);
  return waits;
}

std::vector<int> numbersOf(const std::vector<const JobReport::Rank*>& ranks) {
  std::set<int> numbers;
  for (const JobReport::Rank* rank : ranks) numbers.insert(rank->rank);
  return {numbers.begin(), numbers.end()};
}

std::string describeTime(double seconds) {
  if (seconds <= 0) return "0";
  if (seconds >= 9.95) return fmt::format("{:.0f} s", seconds);
  if (seconds >= 0.0995) return fmt::format("{:.2g} s", seconds);
  if (seconds >= 0.000995) return fmt::format("{:.2g} ms", seconds * 1e3);
  return fmt::format("{:.0f} us", seconds * 1e6);
}

std::string describeShare(double share) {
  return share >= 0.0095 ? fmt::format("{:.0f}%", 100 * share)
                         : fmt::format("{:.1f}%", 100 * share);
}

std::string describeBytes(double bytes) {
  for (const char* unit : {"B", "kB", "MB", "GB", "TB"}) {
    if (bytes < 999.5) return fmt::format("{:.3g} {}", bytes, unit);
    bytes /= 1000;
  }
  return fmt::format("{:.0f} PB", bytes);
}

}  // namespace wigwag::detail::status
