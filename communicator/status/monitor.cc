#include "communicator/status/monitor.h"

#include <sys/resource.h>
#include <wigwag/version.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "communicator/fault/group_health.h"
#include "communicator/status/findings.h"
#include "core/escape.h"
#include "core/log.h"
#include "core/os/system.h"

namespace wigwag::detail::status {
namespace {

// These keep a report within one control message.
constexpr std::size_t kMostGroups = 512;
constexpr std::size_t kMostTextBytes = 400;
constexpr std::size_t kMostCalls = 8192;
constexpr std::size_t kMostLinks = 512;
// And these all the reports of a job within a few tens of megabytes.
constexpr std::size_t kCallsOfJob = 512 * 1024;
constexpr std::size_t kLinksOfJob = 64 * 1024;

RankReport identify(const connect::Endpoint& endpoint) {
  RankReport report;
  report.numbers.id = endpoint.id;
  report.numbers.hostKey = endpoint.hostKey;
  report.numbers.pid = endpoint.pid;
  report.numbers.madeAt = Clock::now();
  report.hostName = endpoint.hostName;
  return report;
}

GroupReport placeIn(const setup::Roster& roster, int rank) {
  GroupReport report;
  report.numbers.id = roster.id;
  report.numbers.size = roster.size();
  report.numbers.rank = rank;
  report.numbers.globalRank = roster.label.globalRank(rank);
  report.numbers.isForGpu = roster.label.isForGpu();
  report.label = roster.label.describe();
  return report;
}

// The start of the longest wait that depends on particular ranks.
std::optional<Clock::time_point> waitingSince(fault::GroupHealth& group) {
  if (group.hasFailed()) return std::nullopt;
  std::optional<Clock::time_point> since = group.activity().stalledSince();
  for (const fault::BlockedCallers::Wait& wait : group.blockedCallers().all()) {
    if (wait.peer) since = std::min(since.value_or(wait.since), wait.since);
  }
  return since;
}

GroupReport reportGroup(fault::GroupHealth& group, Clock::time_point now, std::size_t mostCalls) {
  constexpr std::size_t kMostWaits = 16;
  GroupReport report = placeIn(group.roster(), group.roster().rank);
  group.activity().report(report, now, mostCalls);
  if (const std::optional<fault::Failure> failure = group.failure()) {
    report.failure = failure->cause.substr(0, kMostTextBytes);
    report.numbers.stalledFor = 0;
    return report;
  }
  report.numbers.isBlocked = report.numbers.isForGpu;
  for (const fault::BlockedCallers::Wait& wait : group.blockedCallers().all()) {
    if (!wait.message) {
      report.numbers.isBlocked = true;
    } else if (report.messageWaits.size() < kMostWaits) {
      report.messageWaits.push_back(
          {*wait.message, wait.peer.value_or(-1), secondsOf(now - wait.since)});
    }
  }
  return report;
}

// Keeps the latest calls of all groups together.
void limitCalls(std::vector<GroupReport>& groups, std::size_t most) {
  std::vector<Clock::time_point> begins;
  for (const GroupReport& group : groups) {
    for (const CallRecord& call : group.calls) begins.push_back(call.begin);
  }
  if (begins.size() <= most) return;
  std::ranges::sort(begins, std::greater());
  for (GroupReport& group : groups)
    std::erase_if(group.calls, [&](const CallRecord& call) { return call.begin <= begins[most]; });
}

}  // namespace

// The ranks check at different moments, so that few start a query at once.
Monitor::Monitor(mesh::Mesh& mesh, const fault::ControlRouter& router, const MemoryBudget& budget,
                 Multiplexers multiplexers)
    : mesh_(mesh),
      router_(router),
      budget_(budget),
      multiplexers_(std::move(multiplexers)),
      nextCheck_(Clock::now() +
                 Clock::duration(os::randomId() % timing::kStallWarningTick.count())) {}

Monitor::Groups Monitor::groups() const {
  Groups groups;
  for (const auto& handler : router_.handlers()) {
    auto group = std::dynamic_pointer_cast<fault::GroupHealth>(handler);
    if (group && !group->hasLeft()) groups.push_back(std::move(group));
  }
  return groups;
}

std::vector<mesh::Peer*> Monitor::contacts() const {
  std::set<mesh::Peer*> contacts;
  for (const auto& group : groups()) {
    for (const int other : group->roster().neighbours())
      contacts.insert(&group->roster().peer(other));
  }
  return {contacts.begin(), contacts.end()};
}

RankReport Monitor::reportSelf(const Collector::Query& query) const {
  const Clock::time_point now = Clock::now();
  RankReport report = identify(mesh_.self());
  RankReport::Numbers& numbers = report.numbers;
  numbers.memoryHeld = budget_.granted();
  numbers.memoryLimit = budget_.limit();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  numbers.peakResident = static_cast<std::uint64_t>(usage.ru_maxrss) << 10;

  Clock::time_point start = now - timing::kLongCall;
  for (const auto& group : groups()) {
    start = std::min(start, group->activity().start());
    numbers.inCalls += group->activity().timeInCallsLately(now);
    report.groups.push_back(reportGroup(*group, now, query.mostCalls));
  }
  numbers.window = secondsOf(now - std::max(start, RecentSum::windowStart(now)));
  // A rank that others wait for may have made no call in their group. So all ranks keep the same
  // ones, after those in which they wait themselves.
  std::ranges::sort(report.groups, std::greater(), [](const GroupReport& group) {
    const bool waits = group.numbers.stalledFor > 0 || !group.messageWaits.empty();
    return std::tuple(waits, group.numbers.entered > 0, group.numbers.size, group.numbers.id);
  });
  report.groups.resize(std::min(report.groups.size(), kMostGroups));
  limitCalls(report.groups, std::min<std::size_t>(query.mostCalls, kMostCalls));
  report.links = reportLinks(std::min<std::size_t>(query.mostLinks, kMostLinks));
  return report;
}

std::vector<LinkReport> Monitor::reportLinks(std::size_t most) const {
  std::vector<LinkReport> links;
  for (const auto& multiplexer : multiplexers_()) {
    const mesh::Peer& peer = multiplexer->peer();
    links.push_back({{peer.endpoint().id, multiplexer->bytesSent(), multiplexer->bytesReceived(),
                      peer.faultCounts(), peer.receiveRate()},
                     std::string(peer.transportName()),
                     peer.whyLinkIsDown().value_or("").substr(0, kMostTextBytes)});
  }
  std::ranges::sort(links, std::greater(), [](const LinkReport& link) {
    const LinkReport::Numbers& numbers = link.numbers;
    return std::tuple(!link.whyDown.empty(), numbers.faults.linkBreaks, numbers.rate.secondsWaited,
                      numbers.bytesReceived);
  });
  links.resize(std::min(links.size(), most));
  return links;
}

RankReport Monitor::reportSilent(const mesh::Peer& contact) const {
  using enum mesh::Loss::Kind;
  RankReport report = identify(contact.endpoint());
  const std::optional<mesh::Loss> loss = contact.loss();
  report.numbers.state = loss && loss->kind == kDied     ? RankState::kDied
                         : loss && loss->kind == kClosed ? RankState::kLeft
                         : !loss && contact.liveness() == mesh::PeerLiveness::kFrozen
                             ? RankState::kFrozen
                             : RankState::kUnreachable;
  Groups shared = groups();
  std::erase_if(shared, [&](const auto& group) { return group->roster().rankOf(contact) < 0; });
  std::ranges::stable_partition(shared,
                                [](const auto& group) { return waitingSince(*group).has_value(); });
  shared.resize(std::min(shared.size(), kMostGroups));
  for (const auto& group : shared)
    report.groups.push_back(placeIn(group->roster(), group->roster().rankOf(contact)));
  return report;
}

// The answer begins with the version, since only a program of the same one can read the rest.
void Monitor::onRequest(std::uint64_t client, std::string_view request) {
  std::size_t size = 1;
  for (const auto& group : groups()) size = std::max(size, group->roster().members.size());
  const auto shareOf = [&](std::size_t all) {
    return static_cast<std::uint32_t>(std::max<std::size_t>(all / size, 16));
  };
  const bool wantsCalls = WireReader(request).get<std::uint8_t>() != 0;
  collector_.start(
      {.mostCalls = wantsCalls ? shareOf(kCallsOfJob) : 0, .mostLinks = shareOf(kLinksOfJob)},
      [this, client](const std::vector<RankReport>& reports) {
        WireWriter answer;
        answer.putString(WIGWAG_VERSION);
        for (const RankReport& report : reports) report.write(answer);
        mesh_.answerStatusRequest(client, answer.bytes());
      });
}

Deadline Monitor::onTick(Clock::time_point now) {
  if (warned_) {
    const auto group = warned_->group.lock();
    if (!group || waitingSince(*group) != warned_->since) endWarning();
  }
  if (now >= nextCheck_) {
    nextCheck_ = now + timing::kStallWarningTick;
    checkStalls(now);
  }
  return std::min(nextCheck_, collector_.onTick(now));
}

std::optional<Monitor::Stall> Monitor::overdueStall(Clock::time_point now) const {
  std::optional<Stall> oldest;
  for (const auto& group : groups()) {
    const Clock::duration limit = group->stallWarning();
    const auto since = limit > Clock::duration() ? waitingSince(*group) : std::nullopt;
    if (since && now - *since >= limit && (!oldest || *since < oldest->since))
      oldest = {group, *since, limit};
  }
  return oldest;
}

void Monitor::checkStalls(Clock::time_point now) {
  const std::optional<Stall> stall = warned_ ? warned_ : overdueStall(now);
  if (!stall) return;
  const Clock::duration pause = std::max(stall->limit, 2 * timing::kStallWarningElection);
  if (lastWarningQuery_ && now - *lastWarningQuery_ < (warned_ ? pause / 2 : pause)) return;
  lastWarningQuery_ = now;
  collector_.start(
      {.mostLinks = 1, .isForWarning = 1},
      [this, stall](std::vector<RankReport> reports) { warn(*stall, std::move(reports)); });
}

// A stall gets another line only if its cause has changed.
void Monitor::warn(const Stall& stall, std::vector<RankReport> reports) {
  const auto group = stall.group.lock();
  if (!group || waitingSince(*group) != stall.since) return;
  const std::optional<Finding> finding = findStall(Job(std::move(reports)), secondsOf(stall.limit));
  if (!finding || (warned_ && finding->cause == warnedOf_)) return;
  writeLog(LogLevel::kWarn, escapeForTerminal(finding->text));
  warned_ = stall;
  warnedOf_ = finding->cause;
}

void Monitor::endWarning() noexcept try {
  const std::optional<Stall> stall = std::exchange(warned_, std::nullopt);
  if (!stall) return;
  const auto group = stall->group.lock();
  if (group && waitingSince(*group) == stall->since) return;  // the process ends in it
  writeLog(LogLevel::kWarn,
           fmt::format("the stall has ended{} after {}",
                       group && group->hasFailed() && !group->hasLeft() ? " in an error" : "",
                       describeTime(secondsOf(Clock::now() - stall->since))));
} catch (const std::bad_alloc&) {
  return;
}

}  // namespace wigwag::detail::status
