#include "communicator/status/collector.h"

#include <algorithm>
#include <utility>

#include "core/os/system.h"

namespace wigwag::detail::status {
namespace {

constexpr std::size_t kQueriesRemembered = 1024;
// Ends the travels of a report for a query so old that some ranks have forgotten it.
constexpr std::uint8_t kMostHops = 255;

}  // namespace

void Collector::start(Query query, OnDone onDone) {
  query.id = os::randomId();
  query.origin = mesh_.self().id;
  if (winsElection(query)) join(query, 0, std::move(onDone));
}

// A rank passes a query on before it sends any report. So a loser hears of the winner before its
// own query can be complete.
bool Collector::winsElection(const Query& query) {
  if (query.isForWarning == 0) return true;
  const Clock::time_point now = Clock::now();
  if (now < electionEnd_ && lowestOrigin_ < query.origin) return false;
  lowestOrigin_ = query.origin;
  electionEnd_ = now + timing::kStallWarningElection;
  std::erase_if(rounds_, [&](const auto& entry) {
    const Query& other = entry.second.query;
    return other.isForWarning != 0 && other.origin != query.origin;
  });
  return true;
}

void Collector::join(const Query& query, std::uint64_t parent, OnDone onDone) {
  if (seen_.size() == kQueriesRemembered) seen_.pop_front();
  seen_.push_back(query.id);
  Round& round = rounds_[query.id];
  round.query = query;
  round.parent = parent;
  round.onDone = std::move(onDone);

  RankReport own = reporter_.reportSelf(query);
  std::vector<RankReport> lost;
  for (mesh::Peer* contact : reporter_.contacts()) {
    if (contact->loss()) {
      lost.push_back(reporter_.reportSilent(*contact));
    } else if (contact->isControlConnected()) {
      tell(round, *contact);
      round.unanswered.insert(contact->endpoint().id);
    } else {
      continue;  // their group is still being formed
    }
    own.contacts.push_back(contact->endpoint().id);
  }
  passOn(round, std::move(own), kMostHops);
  for (RankReport& report : lost) passOn(round, std::move(report), kMostHops);
}

void Collector::tell(Round& round, mesh::Peer& peer) {
  if (round.told.insert(peer.endpoint().id).second)
    peer.sendControl(
        WireWriter().put(kStatusChannel).put(Message::kQuery).put(round.query).bytes());
}

// A rank answers a query by passing it back.
void Collector::onQuery(mesh::Peer& from, const Query& query) {
  if (std::ranges::find(seen_, query.id) == seen_.end() && winsElection(query)) {
    if (query.isForWarning != 0) reporter_.onWarningQuery();
    join(query, from.endpoint().id, {});
  }
  const auto round = rounds_.find(query.id);
  if (round == rounds_.end()) return;
  round->second.unanswered.erase(from.endpoint().id);
  tell(round->second, from);
}

void Collector::passOn(Round& round, RankReport report, std::uint8_t hopsLeft) {
  if (round.parent != 0) {
    WireWriter message;
    message.put(kStatusChannel)
        .put(Message::kReport)
        .put(round.query.id)
        .put(hopsLeft)
        .put(Clock::now());
    report.write(message);
    if (mesh::Peer* parent = mesh_.findPeer(round.parent)) parent->sendControl(message.bytes());
    return;
  }
  const std::uint64_t id = report.numbers.id;
  const bool isRunning = report.numbers.state == RankState::kRunning;
  if (isRunning) round.running.insert(id);
  // A rank's own report comes before those that it makes of its contacts.
  if (isRunning || --round.missing[id] <= 0) round.missing.erase(id);
  for (const std::uint64_t contact : report.contacts) {
    if (!round.running.contains(contact)) ++round.missing[contact];
  }
  // Only a running rank has contacts whose time to answer is still to pass.
  const auto quiet =
      timing::kStatusQuiet - (isRunning ? Clock::duration() : timing::kStatusAnswerTimeout);
  round.giveUpAt = std::max(round.giveUpAt, Clock::now() + quiet);
  round.reports.push_back(std::move(report));
}

void Collector::onMessage(mesh::Peer& from, WireReader& body) {
  if (body.get<Message>() == Message::kQuery) return onQuery(from, body.get<Query>());
  const auto round = rounds_.find(body.get<std::uint64_t>());
  const auto hopsLeft = body.get<std::uint8_t>();
  if (round == rounds_.end() || hopsLeft == 0) return;
  const Clock::duration seemsAhead = body.get<Clock::time_point>() - Clock::now();
  RankReport report = RankReport::read(body);
  report.shiftClock(-from.clockOffset().value_or(seemsAhead));
  passOn(round->second, std::move(report), hopsLeft - 1);
}

Deadline Collector::onTick(Clock::time_point now) {
  Deadline next = Deadline::max();
  for (auto entry = rounds_.begin(); entry != rounds_.end();) {
    Round& round = entry->second;
    if (now >= round.since + timing::kStatusAnswerTimeout) {
      for (const std::uint64_t id : std::exchange(round.unanswered, {})) {
        if (const mesh::Peer* peer = mesh_.findPeer(id))
          passOn(round, reporter_.reportSilent(*peer), kMostHops);
      }
    }
    if (!round.unanswered.empty())
      next = std::min(next, round.since + timing::kStatusAnswerTimeout);
    const Deadline end = !round.onDone           ? round.since + timing::kStatusQueryLifetime
                         : round.missing.empty() ? now
                                                 : round.giveUpAt;
    if (now < end) {
      next = std::min(next, end);
      ++entry;
      continue;
    }
    const OnDone onDone = std::move(round.onDone);
    std::vector<RankReport> reports = std::move(round.reports);
    entry = rounds_.erase(entry);
    if (onDone) onDone(std::move(reports));
  }
  return next;
}

}  // namespace wigwag::detail::status
