// How GroupHealth gets from a suspicion to a failure: it opens or joins a diagnosis, sends its
// status, and records the result.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "communicator/fault/group_health.h"

namespace wigwag::detail::fault {
namespace {

WireWriter statusMessage(std::uint64_t groupId, const RankStatus& status) {
  WireWriter message = startControlMessage(groupId, ControlMessage::kRankStatus);
  status.write(message);
  return message;
}

}  // namespace

void GroupHealth::suspectMismatch(std::uint64_t sequence, int other) {
  Failure fallback{Failure::Kind::kMismatch, {}, {}, sequence};
  if (other >= 0) fallback.ranks = {other};
  fallback.cause =
      fmt::format("call #{} differs between {} and rank {}", sequence,
                  other >= 0 ? roster_.identify({other}) : "another rank", roster_.rank);
  suspect(sequence, {std::move(fallback), {}});
}

void GroupHealth::suspectTimeout(std::uint64_t sequence, std::vector<int> awaited,
                                 std::string_view waitedFor,
                                 std::optional<std::chrono::milliseconds> waited) {
  const std::chrono::milliseconds limit = waited.value_or(timeout());
  std::string preamble =
      fmt::format("nothing moved for {:g} s ({}): ", std::chrono::duration<double>(limit).count(),
                  limit == timeout() ? "WIGWAG_TIMEOUT" : "a call's own timeout");
  std::string cause = preamble;
  if (!waitedFor.empty()) {
    cause +=
        fmt::format("{} {} not {}", roster_.identify(awaited),
                    awaited.size() == 1 ? "is alive but has" : "are alive but have", waitedFor);
  } else {
    cause += fmt::format("every rank is alive and has made call #{}", sequence);
    if (const std::optional<std::string> outage = describeLinkOutage()) {
      cause += ", but " + *outage;
    } else if (!awaited.empty()) {
      cause += fmt::format(", but no data passes to or from {}", roster_.identify(awaited));
    }
  }
  suspect(sequence, {{Failure::Kind::kTimeout, std::move(awaited), std::move(cause), sequence},
                     std::move(preamble)});
}

std::optional<std::string> GroupHealth::describeLinkOutage() const {
  for (int other = 0; other < roster_.size(); ++other) {
    if (other == roster_.rank) continue;
    if (const std::optional<std::string> why = roster_.peer(other).whyLinkIsDown()) {
      return fmt::format("the link between {} and {} is down: {}", roster_.identify({roster_.rank}),
                         roster_.identify({other}), *why);
    }
  }
  return std::nullopt;
}

void GroupHealth::suspectBrokenLink(std::uint64_t sequence, int other, std::string_view why) {
  const std::optional<mesh::Loss> loss = roster_.peer(other).loss();
  const std::string cause =
      loss && loss->kind == mesh::Loss::Kind::kUnreachable
          ? fmt::format("rank {} cannot reach {}: {}", roster_.rank, roster_.identify({other}),
                        loss->detail)
          : fmt::format("the connection from rank {} to {} broke{}{}", roster_.rank,
                        roster_.identify({other}), why.empty() ? "" : ": ", why);
  suspect(sequence, {{Failure::Kind::kPeer, {other}, cause, sequence}, {}});
}

void GroupHealth::suspect(std::uint64_t sequence, FaultDiagnosis::Suspicion suspicion) {
  {
    const MutexLock lock(mutex_);
    if (hasLeft_) return;
    if (failure_) return record(std::move(suspicion.fallback));
    if (suspicion.fallback.kind == Failure::Kind::kMismatch) dispute(sequence);
    diagnose(sequence, std::move(suspicion));
  }
  notifyListeners();
}

// The fallback names no call, so it changes nothing: if all ranks have made the call, it goes on.
void GroupHealth::askIfCallCanFinish(std::uint64_t sequence) {
  using enum Failure::Kind;
  const MutexLock lock(mutex_);
  if (hasLeft_ || !failure_) return;
  const bool areOthersHealthy = failure_->kind == kDeath || failure_->kind == kLeft;
  if (!areOthersHealthy || failure_->firstFailedCall == kNever)
    diagnose(sequence, {{kTimeout}, {}});
}

void GroupHealth::diagnose(std::uint64_t sequence, FaultDiagnosis::Suspicion suspicion) {
  joinDiagnosis(sequence);
  if (!diagnosis_) return;
  diagnosis_->suspect(std::move(suspicion));
  for (const auto& [other, departure] : departures_) diagnosis_->markAbsent(other);
  for (const auto& [other, departure] : unexplained_) diagnosis_->markAbsent(other);
  advanceDiagnosis(Clock::now());
}

void GroupHealth::dispute(std::uint64_t sequence) {
  disputedFrom_ = std::min(disputedFrom_, sequence);
  hasFault_.store(true, std::memory_order_release);
}

// Of two diagnoses, the one of the earlier call goes on: the later fault follows from it.
// Returns whether the one of `sequence` is the one that is open.
bool GroupHealth::joinDiagnosis(std::uint64_t sequence) {
  if ((failure_ && sequence >= failure_->firstFailedCall) || failIfNeedsDeparted(sequence))
    return false;
  if (!diagnosis_) {
    diagnosis_.emplace(roster_, history_, sequence);
  } else if (sequence < diagnosis_->sequence()) {
    diagnosis_->restartWith(sequence);
  }
  addStatus(ownStatus());
  return diagnosis_->sequence() == sequence;
}

RankStatus GroupHealth::ownStatus() const {
  RankStatus status;
  status.rank = roster_.rank;
  status.sequence = diagnosis_->sequence();
  status.finished = history_.finished();
  status.entered = history_.entered();
  status.signature = history_.find(status.sequence);
  status.latest = history_.find(status.entered).value_or(call::Signature{});
  for (const auto& [other, departure] : departures_) status.absent.push_back(other);
  return status;
}

void GroupHealth::addStatus(const RankStatus& status) {
  if (status.rank < 0 || status.rank >= roster_.size() || !diagnosis_->add(status)) return;
  sendToAll(statusMessage(roster_.id, status));
}

void GroupHealth::advanceDiagnosis(Clock::time_point now) {
  if (!diagnosis_) return;
  if (diagnosis_->showsMismatch()) dispute(diagnosis_->sequence());
  for (const int other : diagnosis_->ranksToQuery(now)) {
    send(other, startControlMessage(roster_.id, ControlMessage::kHello));
    send(other, statusMessage(roster_.id, ownStatus()));
  }
  if (std::optional<Failure> result = diagnosis_->conclude(now, probedCalls_))
    record(std::move(*result));
  if (diagnosis_ && diagnosis_->hasExpired(now)) diagnosis_.reset();
}

// Two ranks that disagree may both wait, or both only send, and never see each other's data. So
// each shows its latest call to its neighbours: if any two ranks differ, then two neighbours do.
void GroupHealth::probe(Clock::time_point now) {
  if (now < nextProbe_ || history_.entered() == probed_) return;
  nextProbe_ = now + timing::kCallProbeInterval;
  probed_ = history_.finished();
  const std::uint64_t latest = history_.entered();
  const std::optional<call::Signature> signature = history_.find(latest);
  if (!signature) return;
  const WireWriter message =
      startControlMessage(roster_.id, ControlMessage::kProbe).put(latest).put(*signature);
  for (const int other : roster_.neighbours()) {
    if (!departures_.contains(other)) send(other, message);
  }
}

}  // namespace wigwag::detail::fault
