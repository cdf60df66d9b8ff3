#include "communicator/fault/shrink_agreement.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>

#include "communicator/fault/failure.h"

namespace wigwag::detail::fault {

using Outcome = control::Agreement::Outcome;

namespace {

// Rule 4 of the Agreement needs a witness of this rank's death to have had every such state.
bool excludesLiveRank(const control::Agreement::State& state) {
  return !state.ended.includes(state.excluded);
}

}  // namespace

void ShrinkAgreement::onMessage(int sender, WireReader& body) {
  const auto state = control::Agreement::State::read(body, roster_.size());
  const MutexLock lock(mutex_);
  agreement_.receive(sender, state);
  // The caller may see an outcome as soon as the lock is free, so the others are told first.
  if (agreement_.outcome() != Outcome::kOpen) advance(Clock::now());
}

void ShrinkAgreement::noteEntered(int other) {
  const MutexLock lock(mutex_);
  agreement_.noteEntered(other);
}

void ShrinkAgreement::noteFormed() {
  const MutexLock lock(mutex_);
  agreement_.noteFormed();
}

// A goodbye that names no call is the answer of a mesh that no longer knows the group.
void ShrinkAgreement::noteGoodbye(int other, const Goodbye& goodbye) {
  const MutexLock lock(mutex_);
  if (goodbye.mayHaveMovedOn) return agreement_.noteMovedOn(other);
  agreement_.noteEnded(other, /*isWitnessed=*/goodbye.finished != kNever);
}

void ShrinkAgreement::noteLoss(int other, const mesh::Loss& loss) {
  const MutexLock lock(mutex_);
  if (provesGone(loss)) return agreement_.noteEnded(other, loss.isWitnessed);
  if (loss.kind != mesh::Loss::Kind::kNoResources) return agreement_.noteUnreachable(other);
  // The fault is this rank's, so it must not get the other left out.
  shortage_ = loss.detail;
  agreement_.withdraw();
}

Deadline ShrinkAgreement::onTick(Clock::time_point now) {
  const MutexLock lock(mutex_);
  return advance(now);
}

Deadline ShrinkAgreement::advance(Clock::time_point now) {
  const Deadline next =
      sendOutput(roster_, ControlMessage::kAgreement, agreement_.tick(now), excludesLiveRank);
  if (agreement_.outcome() != Outcome::kOpen) ended_.notifyAll();
  return next;
}

ShrinkAgreement::Decision ShrinkAgreement::agree(std::uint64_t finished,
                                                 const std::vector<int>& overdue,
                                                 std::chrono::milliseconds timeout,
                                                 const std::function<void()>& whileWaiting) {
  MutexLock lock(mutex_);
  if (agreement_.hasJoined()) {
    throw ArgumentError(fmt::format("shrink on {}: it was already called on this communicator",
                                    roster_.describeSelf()));
  }
  agreement_.join(finished, control::RankSet(overdue), std::min(timeout, timing::kForever));
  advance(Clock::now());
  while (agreement_.outcome() == Outcome::kOpen) {
    lock.unlock();
    std::exception_ptr error;
    try {
      whileWaiting();
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) {
      agreement_.withdraw();
      advance(Clock::now());
      std::rethrow_exception(error);
    }
    if (agreement_.outcome() == Outcome::kOpen)
      ended_.waitUntil(lock, Clock::now() + timing::kInterruptInterval);
  }
  throwIfFenced();
  if (agreement_.outcome() == Outcome::kWithdrawn) {
    throw ResourceError(fmt::format("shrink on {}: the others go on without it, since {}",
                                    roster_.describeSelf(), shortage_),
                        {roster_.rank});
  }
  const std::vector<int> survivors = agreement_.survivors().ranks();
  if (agreement_.outcome() == Outcome::kDecided) return {survivors, agreement_.state().finished};
  const std::vector<int> rivals = agreement_.rivals().ranks();
  throw PeerError(
      fmt::format("shrink on {}: it is in a minority. It reaches {} of the {} ranks that are "
                  "not proved dead; {} may go on as a job of their own.",
                  roster_.describeSelf(), survivors.size(), survivors.size() + rivals.size(),
                  roster_.describe(rivals)),
      rivals);
}

bool ShrinkAgreement::hasDecision() const {
  const MutexLock lock(mutex_);
  return agreement_.outcome() == Outcome::kDecided;
}

bool ShrinkAgreement::hasExcluded(int other) const {
  const MutexLock lock(mutex_);
  return agreement_.state().excluded.contains(other);
}

void ShrinkAgreement::checkNotFenced() const {
  const MutexLock lock(mutex_);
  throwIfFenced();
}

void ShrinkAgreement::throwIfFenced() const {
  if (agreement_.outcome() != Outcome::kFenced) return;
  throw PeerError(
      fmt::format("shrink on {}: rank {} is fenced out. It was frozen, cut off or late, and the "
                  "others go on without it.",
                  roster_.describeSelf(), roster_.globalRank()),
      {roster_.rank});
}

}  // namespace wigwag::detail::fault
