// How GroupHealth gets from a suspicion to a failure: it runs the diagnosis, and records what that
// has found.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "communicator/fault/blame.h"
#include "communicator/fault/group_health.h"

namespace wigwag::detail::fault {

GroupHealth::Suspicion GroupHealth::describeMismatch(std::uint64_t sequence, int other) const {
  Failure fallback{Failure::Kind::kMismatch, {}, {}, sequence};
  if (other >= 0) fallback.ranks = {other};
  fallback.cause =
      fmt::format("{} differs between {} and rank {}", history_.nameOf(sequence),
                  other >= 0 ? roster_.identify({other}) : "another rank", roster_.globalRank());
  return {std::move(fallback), {}};
}

GroupHealth::Suspicion GroupHealth::describeTimeout(std::uint64_t sequence,
                                                    std::vector<int> awaited,
                                                    std::string_view waitedFor,
                                                    std::chrono::milliseconds waited) const {
  const std::string setting =
      waited == exitTimeout_.load()
          ? fmt::format("the limit at the end of rank {}'s program", roster_.globalRank())
      : waited == timeout() ? timeoutName()
                            : "a call's own timeout";
  std::string preamble = fmt::format(
      "nothing moved for {:g} s ({}): ", std::chrono::duration<double>(waited).count(), setting);
  std::string cause = preamble;
  if (!waitedFor.empty()) {
    cause +=
        fmt::format("{} {} not {}", roster_.identify(awaited),
                    awaited.size() == 1 ? "is alive but has" : "are alive but have", waitedFor);
  } else {
    cause += fmt::format("every rank is alive and has made {}", history_.nameOf(sequence));
    if (const std::optional<std::string> outage = describeLinkOutage()) {
      cause += ", but " + *outage;
    } else if (!awaited.empty()) {
      cause += fmt::format(", but no data passes to or from {}", roster_.identify(awaited));
    }
  }
  return {{Failure::Kind::kTimeout, std::move(awaited), std::move(cause), sequence},
          std::move(preamble),
          std::min(waited, timing::kForever)};
}

void GroupHealth::noteDevicePosition(std::uint64_t sequence, const call::Signature& signature,
                                     bool hasEnded) {
  using enum control::Diagnosis::Position::Stage;
  const MutexLock lock(mutex_);
  diagnosis_.noteDevicePosition(
      {hasEnded ? kBetweenCalls : kInEarlierCall, sequence, signature.words()});
}

void GroupHealth::suspectMismatch(std::uint64_t sequence, int other) {
  suspect(SuspicionKind::kMismatch, describeMismatch(sequence, other));
}

void GroupHealth::suspectTimeout(std::uint64_t sequence, std::vector<int> awaited,
                                 std::string_view waitedFor,
                                 std::optional<std::chrono::milliseconds> waited) {
  suspect(SuspicionKind::kCallTimeout,
          describeTimeout(sequence, std::move(awaited), waitedFor, waited.value_or(timeout())));
}

void GroupHealth::suspectMessageTimeout(std::vector<int> awaited, std::string_view waitedFor,
                                        std::chrono::milliseconds waited) {
  suspect(SuspicionKind::kMessageTimeout,
          describeTimeout(kNever, std::move(awaited), waitedFor, waited));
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

void GroupHealth::suspectEndedLink(std::uint64_t sequence, int other, std::string_view why) {
  const std::optional<mesh::Loss> loss = roster_.peer(other).loss();
  const std::string cause =
      loss && loss->kind == mesh::Loss::Kind::kUnreachable
          ? fmt::format("rank {} cannot reach {}: {}", roster_.globalRank(),
                        roster_.identify({other}), loss->detail)
          : fmt::format("the connection from rank {} to {} broke{}{}", roster_.globalRank(),
                        roster_.identify({other}), why.empty() ? "" : ": ", why);
  Failure failure{Failure::Kind::kUnreachable, {other}, cause, sequence};
  const auto isTheSame = [&](const BrokenLink& link) {
    return link.failure.ranks == failure.ranks && link.failure.firstFailedCall == sequence;
  };
  {
    const MutexLock lock(mutex_);
    if (hasLeft_ || std::ranges::any_of(brokenLinks_, isTheSame)) return;
    if (failure_) return record(std::move(failure));
    idleAt_ = kNever;
    if (!failIfNeedsDeparted(sequence))
      brokenLinks_.push_back({std::move(failure), Clock::now() + timing::kAnswerTime});
  }
  notifyListeners();
}

// The end of the link for messages is no fault if its rank has left.
void GroupHealth::checkBrokenLinks(Clock::time_point now) {
  std::erase_if(brokenLinks_, [&](const BrokenLink& link) {
    mutex_.assertHeld();
    const int other = link.failure.ranks.front();
    const bool isGone = departures_.contains(other) || unexplained_.contains(other);
    if (isGone && link.failure.firstFailedCall == kNever) return true;
    if (now >= link.deadline) record(link.failure);
    return now >= link.deadline;
  });
}

void GroupHealth::suspect(SuspicionKind kind, Suspicion suspicion) {
  {
    const MutexLock lock(mutex_);
    if (hasLeft_) return;
    if (failure_) return record(std::move(suspicion.fallback));
    const std::uint64_t sequence = suspicion.fallback.firstFailedCall;
    diagnose(kind, sequence, std::move(suspicion));
  }
  notifyListeners();
}

// The fallback names no call, so it changes nothing: if all ranks have made the call, it goes on.
void GroupHealth::askIfCallCanFinish(std::uint64_t sequence) {
  using enum Failure::Kind;
  const MutexLock lock(mutex_);
  if (hasLeft_ || !failure_ || sequence >= failure_->firstFailedCall) return;
  const bool areOthersHealthy = failure_->kind == kDeath || failure_->kind == kLeft;
  if (!areOthersHealthy || failure_->firstFailedCall == kNever)
    diagnose(SuspicionKind::kCallTimeout, sequence, {{kTimeout}, {}});
}

void GroupHealth::diagnose(SuspicionKind kind, std::uint64_t sequence, Suspicion suspicion) {
  if (kind == SuspicionKind::kMismatch) dispute(sequence);
  if (suspicion_ && suspicion_->fallback.firstFailedCall <= suspicion.fallback.firstFailedCall)
    return;
  if (failIfNeedsDeparted(sequence)) return;
  diagnosis_.suspect(
      {kind, sequence, control::RankSet(suspicion.fallback.ranks), suspicion.waited});
  suspicion_ = std::move(suspicion);
  idleAt_ = kNever;
  advanceDiagnosis(Clock::now());
}

void GroupHealth::dispute(std::uint64_t sequence) {
  disputedFrom_ = std::min(disputedFrom_, sequence);
  hasFault_.store(true, std::memory_order_release);
}

Deadline GroupHealth::advanceDiagnosis(Clock::time_point now) {
  if (diagnosis_.isActive()) {
    const std::uint64_t sequence = diagnosis_.sequence();
    // A call that is known to fail needs no diagnosis.
    if (failure_ ? sequence >= failure_->firstFailedCall : failIfNeedsDeparted(sequence)) {
      diagnosis_.stop();
      suspicion_.reset();
    }
    if (diagnosis_.showsMismatch()) dispute(sequence);
  }
  const Deadline next = sendOutput(roster_, ControlMessage::kDiagnosis, diagnosis_.tick(now));
  if (const auto finding = diagnosis_.takeFinding()) {
    Suspicion suspicion = std::exchange(suspicion_, std::nullopt).value_or(Suspicion{});
    std::optional<Failure> failure = blame(*finding, roster_, history_, probes_);
    if (failure && failure->kind == Failure::Kind::kTimeout)
      failure->cause.insert(0, suspicion.preamble);
    suspicion.fallback.overdue = finding->overdue.ranks();
    record(failure.value_or(suspicion.fallback));
  }
  return next;
}

void GroupHealth::probe(Clock::time_point now) {
  const std::optional<control::Probe> probe = failure_ ? std::nullopt : probes_.takeDue(now);
  if (!probe) return;
  sendToNeighbours(startControlMessage(roster_.id, ControlMessage::kProbe).put(*probe));
  compareProbes();
}

void GroupHealth::compareProbes() {
  const auto mismatch = failure_ ? std::nullopt : probes_.findMismatch();
  if (!mismatch) return;
  const auto [sequence, other] = *mismatch;
  diagnose(SuspicionKind::kMismatch, sequence, describeMismatch(sequence, other));
}

}  // namespace wigwag::detail::fault
