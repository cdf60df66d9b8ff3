// How GroupHealth learns that ranks have left or died, and when that fails the group.
//
// A death is a departure with no goodbye. All that the rank had completed has left its process, so
// a call needs it only if the call still lacks something once that has been taken in.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "communicator/fault/group_health.h"

namespace wigwag::detail::fault {
namespace {

WireWriter deathMessage(std::uint64_t groupId, int dead, std::uint64_t entered) {
  return startControlMessage(groupId, ControlMessage::kDeath).put(dead).put(entered);
}

}  // namespace

bool GroupHealth::hasDied(int other) const {
  if (!hasFault()) return false;
  const MutexLock lock(mutex_);
  return deaths_.contains(other);
}

std::vector<int> GroupHealth::deadRanks() const {
  std::vector<int> ranks;
  if (!hasFault()) return ranks;
  const MutexLock lock(mutex_);
  for (const auto& [dead, entered] : deaths_) ranks.push_back(dead);
  return ranks;
}

void GroupHealth::failOnDeath(int dead, std::uint64_t sequence) { fail(deathOf(dead, sequence)); }

bool GroupHealth::failIfAnyDied() {
  const std::vector<int> dead = deadRanks();
  if (!dead.empty()) failOnDeath(dead.front());
  return !dead.empty();
}

Failure GroupHealth::deathOf(int dead, std::uint64_t firstFailedCall) const {
  return {Failure::Kind::kDeath, {dead}, roster_.identify({dead}) + " died", firstFailedCall};
}

bool GroupHealth::failIfNeedsDeparted(std::uint64_t sequence) {
  if (sequence == kNever) return false;
  for (const auto& [other, departure] : departures_) {
    if (departure.finished >= sequence) continue;
    record({Failure::Kind::kLeft,
            {other},
            fmt::format("{} left the group, or exited, without making {}",
                        roster_.identify({other}), history_.nameOf(departure.finished + 1)),
            departure.finished + 1});
    return true;
  }
  return false;
}

// A call that exchanges no data with the dead rank may be waiting for a rank that does, and that is
// busy elsewhere. But a call that some rank entered only after the death, or not at all, is one
// that the dead rank cannot have finished if that takes every rank.
bool GroupHealth::failIfNeedsDead(std::uint64_t sequence) {
  for (const auto& [dead, entered] : deaths_) {
    const std::optional<call::Signature> call =
        sequence > entered ? history_.find(sequence) : std::nullopt;
    if (!call || !needsAllRanks(*call, dead)) continue;
    record(deathOf(dead, sequence));
    return true;
  }
  return false;
}

void GroupHealth::recordDeparture(int other, Departure departure) {
  const bool hasDied = departures_.try_emplace(other, std::move(departure)).first->second.hasDied;
  unexplained_.erase(other);
  for (auto [asker, end] = askers_.equal_range(other); asker != end && !hasDied; ++asker)
    send(asker->second, startControlMessage(roster_.id, ControlMessage::kHasLeft).put(other));
  askers_.erase(other);
  diagnosis_.noteAbsent(other);
  acknowledgements_.excuse({other});
  hasFault_.store(true, std::memory_order_release);
  wake_();
}

void GroupHealth::recordDeath(int other, std::uint64_t entered) {
  if (departures_.contains(other) && !deaths_.contains(other)) return;  // it left first
  entered = std::min(entered, history_.entered());
  const auto [known, isNew] = deaths_.try_emplace(other, entered);
  if (!isNew && known->second <= entered) return;
  known->second = entered;
  sendToAll(deathMessage(roster_.id, other, entered));
  roster_.peer(other).noteDeath();
  recordDeparture(other, {.messages = kNever, .how = "died", .hasDied = true});
}

// What was passed on before `other` was connected has not reached it this way.
void GroupHealth::sendKnownFaults(int other) {
  for (const auto& [dead, entered] : deaths_) send(other, deathMessage(roster_.id, dead, entered));
  if (failure_) send(other, failureMessage());
}

// A refused dial shows that `other` is gone, but not whether it left or died. Its neighbours know.
void GroupHealth::askNeighboursOf(int other, Departure departure) {
  const std::vector<int> neighbours = control::neighboursOf(other, roster_.size());
  if (control::areNeighbours(other, roster_.rank, roster_.size()))
    return recordDeparture(other, std::move(departure));
  unexplained_.try_emplace(other, std::move(departure));
  diagnosis_.noteAbsent(other);
  for (const int neighbour : neighbours) {
    if (departures_.contains(neighbour)) continue;
    send(neighbour, startControlMessage(roster_.id, ControlMessage::kHello));
    send(neighbour, startControlMessage(roster_.id, ControlMessage::kAskIfLeft).put(other));
  }
}

// Gives up asking about the ranks whose neighbours are all gone too.
void GroupHealth::settleAbsences() {
  const auto isGone = [this](int rank) {
    mutex_.assertHeld();
    return departures_.contains(rank) || unexplained_.contains(rank);
  };
  for (auto next = unexplained_.begin(); next != unexplained_.end();) {
    const auto& [other, departure] = *next++;
    if (std::ranges::all_of(control::neighboursOf(other, roster_.size()), isGone))
      recordDeparture(other, departure);
  }
}

void GroupHealth::onAbsenceMessage(int sender, ControlMessage kind, WireReader& body) {
  const int other = body.get<int>();
  if (other < 0 || other >= roster_.size()) return;
  if (kind == ControlMessage::kHasLeft) {
    if (const auto found = unexplained_.find(other); found != unexplained_.end())
      recordDeparture(other, found->second);
  } else if (kind == ControlMessage::kAskIfLeft) {
    askers_.emplace(other, sender);
    if (departures_.contains(other)) recordDeparture(other, {});  // answers, and changes nothing
  } else if (other != roster_.rank) {
    recordDeath(other, body.get<std::uint64_t>());
  } else {
    record(
        {Failure::Kind::kUnreachable,
         {other},
         roster_.identify({other}) + " is alive, but a connection to it ended as if it had died"});
  }
}

}  // namespace wigwag::detail::fault
