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

Clock::time_point latestBeginIn(const std::vector<std::shared_ptr<fault::GroupHealth>>& groups) {
  Clock::time_point latest;
  for (const auto& group : groups) latest = std::max(latest, group->activity().latestBegin());
  return latest;
}

// If the rank has begun other calls long since, the thread that waits is only a listener.
std::vector<fault::BlockedCallers::Wait> messageWaitsIn(fault::GroupHealth& group,
                                                        Clock::time_point latestBegin) {
  std::vector<fault::BlockedCallers::Wait> waits = group.blockedCallers().all();
  std::erase_if(waits, [&](const fault::BlockedCallers::Wait& wait) {
    return !wait.message ||
           (!group.roster().label.isForGpu() && latestBegin - wait.begin > timing::kShortestStall);
  });
  // One stands for all that are alike: the oldest of those that block a thread, if any does.
  const auto kindOf = [](const auto& wait) { return std::pair(wait.message, wait.peer); };
  std::ranges::sort(waits, {}, [&](const auto& wait) {
    return std::tuple(kindOf(wait), !wait.isBlocked, wait.begin);
  });
  waits.erase(std::ranges::unique(waits, {}, kindOf).begin(), waits.end());
  return waits;
}

// Those that depend on particular ranks.
std::vector<Activity::Running> waitsIn(fault::GroupHealth& group, Clock::time_point latestBegin) {
  std::vector<Activity::Running> waits;
  if (group.hasFailed()) return waits;
  if (const auto running = group.activity().running()) waits.push_back(*running);
  for (const fault::BlockedCallers::Wait& wait : messageWaitsIn(group, latestBegin)) {
    if (wait.peer) waits.push_back({wait.begin, wait.movedAt});
  }
  return waits;
}

void addGroup(RankReport& rank, fault::GroupHealth& group, Clock::time_point latestBegin,
              std::size_t mostCalls) {
  constexpr std::size_t kMostWaits = 16;
  const Clock::time_point now = rank.numbers.madeAt;
  GroupReport& report = rank.groups.emplace_back(placeIn(group.roster(), group.roster().rank));
  group.activity().report(report, now, mostCalls);
  rank.numbers.inCalls += group.activity().timeInCallsLately(now);
  if (const std::optional<fault::Failure> failure = group.failure()) {
    report.failure = failure->cause.substr(0, kMostTextBytes);
    report.numbers.stalledFor = 0;
    return;
  }
  report.numbers.isBlocked =
      report.numbers.isForGpu || group.blockedCallers().longerThan({}).isInCollective;
  Clock::time_point oldest = now;
  for (const fault::BlockedCallers::Wait& wait : messageWaitsIn(group, latestBegin)) {
    if (wait.isBlocked) oldest = std::min(oldest, wait.begin);
    if (report.messageWaits.size() < kMostWaits)
      report.messageWaits.push_back(
          {*wait.message, wait.peer.value_or(-1), secondsOf(now - wait.movedAt), wait.isBlocked});
  }
  rank.numbers.inCalls += secondsOf(now - std::max(oldest, RecentSum::windowStart(now)));
}

// It counts as stalled in a call of its set-up.
GroupReport reportPending(const PendingGroups::Entry& group, Clock::time_point now) {
  constexpr std::size_t kMostListed = 1024;
  GroupReport report;
  GroupReport::Numbers& numbers = report.numbers;
  numbers.id = mix(0, static_cast<std::uint64_t>(group.size));
  for (int rank = 0; rank < group.size; ++rank) {
    numbers.id = mix(numbers.id, static_cast<std::uint64_t>(group.label.globalRank(rank)));
    if (!group.label.isWorld() && report.expected.size() < kMostListed)
      report.expected.push_back(group.label.globalRank(rank));
  }
  numbers.size = group.size;
  numbers.rank = group.rank;
  numbers.isPending = numbers.isBlocked = true;
  numbers.entered = numbers.setUpCalls = 1;
  numbers.stalledFor = secondsOf(now - group.since);
  report.label = group.label.describe();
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
Monitor::Monitor(mesh::Mesh& mesh, const fault::ControlRouter& router, const PendingGroups& pending,
                 const MemoryBudget& budget, Multiplexers multiplexers)
    : mesh_(mesh),
      router_(router),
      pending_(pending),
      budget_(budget),
      multiplexers_(std::move(multiplexers)),
      nextCheck_(Clock::now() +
                 Clock::duration(os::randomId() % timing::kStallWarningTick.count())) {}

Monitor::Groups Monitor::groups(const std::function<bool(fault::GroupHealth&)>& isWanted) const {
  Groups groups;
  for (const auto& handler : router_.handlers()) {
    auto group = std::dynamic_pointer_cast<fault::GroupHealth>(handler);
    if (!group || (isWanted && !isWanted(*group))) continue;
    if (!group->hasLeft() && !group->shrinkAgreement().hasDecision())
      groups.push_back(std::move(group));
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
  RankReport report = identify(mesh_.self());
  const Clock::time_point now = report.numbers.madeAt;
  RankReport::Numbers& numbers = report.numbers;
  numbers.memoryHeld = budget_.granted();
  numbers.memoryLimit = budget_.limit();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  numbers.peakResident = static_cast<std::uint64_t>(usage.ru_maxrss) << 10;

  Clock::time_point start = now - timing::kLongCall;
  const Groups all = groups();
  const Clock::time_point latestBegin = latestBeginIn(all);
  for (const auto& group : all) {
    start = std::min(start, group->activity().start());
    addGroup(report, *group, latestBegin, query.mostCalls);
  }
  for (const PendingGroups::Entry& group : pending_.all()) {
    if (!all.empty()) report.groups.push_back(reportPending(group, now));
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
                                [](const auto& group) { return !waitsIn(*group, {}).empty(); });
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
  if (warned_) endWarning();
  if (now >= nextCheck_) {
    nextCheck_ = now + timing::kStallWarningTick;
    checkStalls(now);
  }
  return collector_.onTick(now);
}

bool Monitor::isGoingOn(const Stall& stall) const {
  if (!stall.group)
    return std::ranges::count(pending_.all(), stall.begin, &PendingGroups::Entry::since) > 0;
  const auto group = stall.group->lock();
  return group &&
         std::ranges::count(waitsIn(*group, {}), stall.begin, &Activity::Running::begin) > 0;
}

std::optional<Monitor::Stall> Monitor::overdueStall(Clock::time_point now) const {
  std::optional<Stall> oldest;
  const auto consider = [&](const Stall& stall) {
    const bool isOverdue = stall.limit > Clock::duration() && now - stall.movedAt >= stall.limit;
    if (isOverdue && (!oldest || stall.movedAt < oldest->movedAt)) oldest = stall;
  };
  const Groups stalled = groups([&](fault::GroupHealth& group) {
    return std::ranges::any_of(waitsIn(group, {}), [&](const Activity::Running& wait) {
      return now - wait.movedAt >= group.stallWarning();
    });
  });
  const Clock::time_point latestBegin = latestBeginIn(stalled.empty() ? Groups() : groups());
  for (const auto& group : stalled) {
    for (const auto [begin, movedAt] : waitsIn(*group, latestBegin))
      consider({group, begin, movedAt, group->stallWarning()});
  }
  for (const PendingGroups::Entry& group : pending_.all())
    consider({std::nullopt, group.since, group.since, group.stallWarning});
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

// A stall gets another line only if its cause has changed, and for longer than it takes to end.
void Monitor::warn(const Stall& stall, std::vector<RankReport> reports) {
  if (!isGoingOn(stall)) return;
  const std::optional<Finding> finding =
      findStall(JobReport(std::move(reports)), secondsOf(stall.limit));
  const std::string earlier = std::exchange(latestCause_, finding ? finding->cause : "");
  if (!finding || (warned_ && (finding->cause == warnedOf_ || finding->cause != earlier))) return;
  writeLog(LogLevel::kWarn, escapeForTerminal(finding->text));
  warned_ = stall;
  warnedOf_ = finding->cause;
}

void Monitor::endWarning() noexcept try {
  if (!warned_ || isGoingOn(*warned_)) return;
  const std::optional<Stall> stall = std::exchange(warned_, std::nullopt);
  const auto group = stall->group ? stall->group->lock() : nullptr;
  lastWarningQuery_.reset();
  writeLog(LogLevel::kWarn,
           fmt::format("the stall has ended{} after {}",
                       group && group->hasFailed() && !group->hasLeft() ? " in an error" : "",
                       describeTime(secondsOf(Clock::now() - stall->movedAt))));
} catch (const std::bad_alloc&) {
  return;
}

}  // namespace wigwag::detail::status
