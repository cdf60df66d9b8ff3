#include "communicator/status/findings.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "core/names.h"
#include "core/timing.h"

namespace wigwag::detail::status {
namespace {

using Ranks = std::vector<const JobReport::Rank*>;

// More of one kind would bury the verdict. The tables have them all.
constexpr std::size_t kMostOfAKind = 3;

// A rank is late if its habit costs this share of the time, or if one delay was this long.
constexpr double kLeastLateShare = 0.02;
constexpr double kLeastSingleDelay = timing::kStatusLongDelay.count();
// Or if ranks that spend this share of their time in calls wait for its messages.
constexpr double kLeastPipelineShare = 0.5;

// A link is slow if the usual one is this much faster, and it is waited for this share of the time.
constexpr double kLeastSlowdown = 4;
constexpr double kLeastLinkShare = 0.05;

template <class T>
T quantileOf(std::vector<T> values, std::size_t thirds) {
  std::ranges::sort(values);
  return values[values.size() * thirds / 3];
}

void addFailures(const JobReport& job, std::vector<Finding>& findings) {
  std::set<std::string_view> causes;
  for (const JobReport::Group& group : job.groups) {
    if (!group.failure.empty() && causes.size() < kMostOfAKind &&
        causes.insert(group.failure).second)
      findings.push_back({Finding::Kind::kFailed,
                          {},
                          fmt::format("{} has failed: {}", group.name, group.failure)});
  }
}

// Those that no rank is waiting for yet.
void addSilentRanksAndLinks(const JobReport& job, std::vector<Finding>& findings) {
  std::set<int> named;
  for (const Finding& finding : findings) named.insert(finding.ranks.begin(), finding.ranks.end());
  std::map<RankState, Ranks> silent;
  for (const JobReport::Rank& rank : job.ranks) {
    if (!rank.isRunning() && rank.numbers.state != RankState::kLeft && !named.contains(rank.rank))
      silent[rank.numbers.state].push_back(&rank);
  }
  for (const auto& [state, ranks] : silent)
    findings.push_back({kindOf(state), numbersOf(ranks), describeState(ranks)});
  for (const JobReport::Link& link : job.links) {
    if (link.report->whyDown.empty() || !link.peer->isRunning() || named.contains(link.rank->rank))
      continue;
    findings.push_back({Finding::Kind::kLinkDown, numbersOf({link.rank, link.peer}),
                        fmt::format("the link between {} and {} is down: {}", link.rank->identify(),
                                    link.peer->identify(), link.report->whyDown)});
    return;
  }
}

// The links that carry data from one host to another, over one transport.
struct HostLink {
  std::vector<double> rates;  // as each receiver sees it
  double awaitedRate = 0;     // the bytes that they have waited for, over all the time
  double share = 0;           // of the time, for which the most affected receiver has waited
  double bytes = 0;

  // Each receiver may see only its part of the link.
  double rate() const { return std::max(quantileOf(rates, 2), awaitedRate); }
};

std::string describeHost(const JobReport& job, std::uint64_t key) {
  const Ranks& ranks = job.hosts.at(key);
  return fmt::format("{} ({})", ranks.front()->hostName, describeRanks(numbersOf(ranks)));
}

void addSlowLinks(const JobReport& job, std::vector<Finding>& findings) {
  std::map<std::string_view, std::map<std::pair<std::uint64_t, std::uint64_t>, HostLink>>
      byTransport;
  for (const auto& [rank, peer, report] : job.links) {
    if (rank->numbers.hostKey == peer->numbers.hostKey) continue;
    HostLink& link = byTransport[report->transport][{peer->numbers.hostKey, rank->numbers.hostKey}];
    const resume::ReceiveRate& rate = report->numbers.rate;
    link.bytes += static_cast<double>(report->numbers.bytesReceived);
    link.share = std::max(link.share, rate.secondsWaited / rank->numbers.window);
    if (rate.bytesPerSecond == 0) continue;
    link.rates.push_back(rate.bytesPerSecond);
    link.awaitedRate += rate.bytesPerSecond * rate.secondsWaited / rank->numbers.window;
  }

  std::multimap<double, Finding> slow;
  for (const auto& [transport, links] : byTransport) {
    // A link that has no rate was too fast to be waited for, if it has carried as much.
    constexpr double kNeverAwaited = std::numeric_limits<double>::infinity();
    double mostBytes = 0;
    for (const auto& [hosts, link] : links) mostBytes = std::max(mostBytes, link.bytes);
    std::vector<double> rates;
    for (const auto& [hosts, link] : links) {
      if (!link.rates.empty()) rates.push_back(link.rate());
      if (link.rates.empty() && link.bytes > mostBytes / 4) rates.push_back(kNeverAwaited);
    }
    if (rates.empty()) continue;
    const double usual = quantileOf(rates, 2);
    std::set<std::pair<std::uint64_t, std::uint64_t>> named;
    for (const auto& [hosts, link] : links) {
      const double rate = link.rates.empty() ? usual : link.rate();
      if (link.share < kLeastLinkShare || rate * kLeastSlowdown > usual) continue;
      if (!named.insert(std::minmax(hosts.first, hosts.second)).second) continue;
      auto [one, other] = hosts;
      if (job.hosts.at(other).front() < job.hosts.at(one).front()) std::swap(one, other);
      Ranks ends = job.hosts.at(one);
      std::ranges::copy(job.hosts.at(other), std::back_inserter(ends));
      const std::string comparison =
          usual == kNeverAwaited ? "and no other is slow enough to be waited for"
                                 : fmt::format("{} of the others' {}/s",
                                               describeShare(rate / usual), describeBytes(usual));
      slow.emplace(rate, Finding{Finding::Kind::kSlowLink, numbersOf(ends),
                                 fmt::format("the link between {} and {} runs at {}/s, {}",
                                             describeHost(job, one), describeHost(job, other),
                                             describeBytes(rate), comparison)});
    }
  }
  for (std::size_t count = 0; auto& [rate, finding] : slow) {
    if (count++ < kMostOfAKind) findings.push_back(std::move(finding));
  }
  if (slow.size() > kMostOfAKind)
    findings.back().text += fmt::format("; {} more are slow too", slow.size() - kMostOfAKind);
}

// For each rank, how long it has lately stayed out of its calls in one stretch, which may be going
// on, while others waited. What it has itself waited in one call does not count.
std::map<const JobReport::Rank*, double> longestAbsences(const JobReport& job) {
  std::map<const JobReport::Rank*, double> awaited;
  std::map<const JobReport::Rank*, double> waited;
  const auto raise = [](double& value, double least) { value = std::max(value, least); };
  for (const JobReport::Wait& wait : job.waits(secondsOf(timing::kLongCall))) {
    for (const JobReport::Rank* rank : wait.awaited) raise(awaited[rank], wait.seconds);
    for (const JobReport::Rank* rank : wait.waiters) raise(waited[rank], wait.seconds);
  }
  for (const JobReport::Rank& rank : job.ranks) {
    for (const GroupReport& group : rank.groups) {
      raise(awaited[&rank], group.numbers.delay.longest);
      raise(waited[&rank], group.numbers.longestCall);
    }
    awaited[&rank] = std::max(awaited[&rank] - waited[&rank], 0.0);
  }
  return awaited;
}

// A rank may be late for one call only because it was held up in another, by a rank or by a link.
// Then it spends as long in calls as those that wait for it. A rank that is late by itself does
// not. One long absence also keeps a rank out of calls, but is no proof of a habit.
void addLateRanks(const JobReport& job, std::vector<Finding>& findings) {
  const std::map<const JobReport::Rank*, double> absences = longestAbsences(job);
  std::map<const JobReport::Rank*, std::pair<double, std::string>> late;
  for (const JobReport::Group& group : job.groups) {
    std::vector<double> shares;
    for (const auto& [index, member] : group.members) {
      if (member.rank->isRunning()) shares.push_back(member.rank->shareInCalls());
    }
    if (shares.empty() || !group.failure.empty()) continue;
    const double usual = quantileOf(shares, 2);
    for (const auto& [index, member] : group.members) {
      const DelayCaused& delay = member.report->numbers.delay;
      const double window = member.rank->numbers.window;
      double share =
          delay.span > 0 ? delay.usual * static_cast<double>(delay.lateCalls) / delay.span : 0;
      std::string text =
          fmt::format("arrives {} late at {} of the calls of {}", describeTime(delay.usual),
                      describeShare(static_cast<double>(delay.lateCalls) /
                                    static_cast<double>(std::max<std::uint64_t>(delay.calls, 1))),
                      group.name);
      const double spared = usual - member.rank->shareInCalls();
      if (share < kLeastLateShare || spared - absences.at(member.rank) / window < share / 2) {
        if (delay.longest < kLeastSingleDelay) continue;
        share = delay.longest / window;
        text = fmt::format("has lately come {} late to a call of {}", describeTime(delay.longest),
                           group.name);
      }
      if (spared < share / 2) continue;
      late[member.rank] = std::max(late[member.rank], std::pair(share, std::move(text)));
    }
  }

  Ranks ranks;
  for (const auto& [rank, worst] : late) ranks.push_back(rank);
  std::ranges::stable_sort(ranks, std::greater(),
                           [&](const JobReport::Rank* rank) { return late.at(rank).first; });
  const std::size_t shown = ranks.size() > kMostOfAKind ? 1 : ranks.size();
  for (const JobReport::Rank* rank : std::span(ranks).first(shown))
    findings.push_back({Finding::Kind::kLate,
                        {rank->rank},
                        fmt::format("{} {}", rank->identify(), late.at(rank).second)});
  if (shown == ranks.size()) return;
  findings.back().ranks = numbersOf(ranks);
  ranks.erase(ranks.begin());
  findings.back().text += fmt::format(", and {} are late too", describeRanks(numbersOf(ranks)));
}

// The stages of a pipeline wait for messages by design, but not most of the time.
void addSlowStage(const JobReport& job, std::vector<Finding>& findings) {
  std::vector<double> shares;
  for (const JobReport::Rank& rank : job.ranks) {
    if (rank.isRunning()) shares.push_back(rank.shareInCalls());
  }
  const double usual = shares.empty() ? 0 : quantileOf(shares, 2);
  std::set<const JobReport::Rank*> slow;
  for (const JobReport::Group& group : job.groups) {
    for (const auto& [index, member] : group.members) {
      const auto awaited = group.members.find(member.report->numbers.mostAwaited);
      if (awaited == group.members.end() || member.rank->numbers.inCalls < kLeastSingleDelay)
        continue;
      const JobReport::Rank* const rank = awaited->second.rank;
      if (usual > kLeastPipelineShare && rank->isRunning() && rank->shareInCalls() < usual / 2)
        slow.insert(rank);
    }
  }
  if (slow.empty()) return;
  const JobReport::Rank* const slowest =
      *std::ranges::min_element(slow, {}, &JobReport::Rank::shareInCalls);
  const std::vector<int> ranks = numbersOf({slow.begin(), slow.end()});
  findings.push_back({Finding::Kind::kLate, ranks,
                      fmt::format("the others wait for the messages of {}: they spend {} of their "
                                  "time in calls, and {} only {}",
                                  describeRanks(ranks), describeShare(usual), slowest->identify(),
                                  describeShare(slowest->shareInCalls()))});
}

}  // namespace

std::string_view nameOf(Finding::Kind kind) {
  static constexpr std::array kNames{"failed", "deadlock",  "stuck",     "frozen", "unreachable",
                                     "died",   "link_down", "slow_link", "late"};
  static_assert(kNames.size() == static_cast<std::size_t>(Finding::Kind::kLate) + 1);
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view nameOf(RankState state) {
  static constexpr std::array kNames{"running", "frozen", "unreachable", "died", "left"};
  return kNames.at(static_cast<std::size_t>(state));
}

Finding::Kind kindOf(RankState state) {
  using enum Finding::Kind;
  return std::array{kStuck, kFrozen, kUnreachable, kDied, kStuck}.at(
      static_cast<std::size_t>(state));
}

std::string describeState(const Ranks& ranks) {
  static constexpr std::array<std::array<const char*, 2>, 5> kStates{{
      {"is busy: it runs, but has not made the call",
       "are busy: they run, but have not made the call"},
      {"is frozen: its host answers, its process does not",
       "are frozen: their hosts answer, their processes do not"},
      {"is unreachable: not even its host answers", "are unreachable: not even their hosts answer"},
      {"has died", "have died"},
      {"has left the job", "have left the job"},
  }};
  const bool isOne = ranks.size() == 1;
  return fmt::format(
      "{} {}", isOne ? ranks.front()->identify() : describeRanks(numbersOf(ranks)),
      kStates.at(static_cast<std::size_t>(ranks.front()->numbers.state)).at(isOne ? 0 : 1));
}

std::vector<Finding> findAll(const JobReport& job) {
  std::vector<Finding> findings;
  if (job.groups.empty()) return findings;
  addFailures(job, findings);
  if (std::optional<Finding> stall = findStall(job, secondsOf(timing::kShortestStall)))
    findings.push_back(std::move(*stall));
  addSilentRanksAndLinks(job, findings);
  addSlowLinks(job, findings);
  addLateRanks(job, findings);
  if (findings.empty()) addSlowStage(job, findings);
  return findings;
}

}  // namespace wigwag::detail::status
