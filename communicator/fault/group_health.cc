#include "communicator/fault/group_health.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/lost_errors.h"
#include "core/names.h"

namespace wigwag::detail::fault {
namespace {

Clock::duration linkTimeoutOf(const Options& options) {
  return std::min(options.linkTimeout, timing::kForever);
}

}  // namespace

bool needsAllRanks(const call::Signature& call, int rank) {
  const CollectiveTraits traits = traitsOf(call.collective);
  return traits.input != BufferShape::kWholeAtRoot &&
         (traits.output != BufferShape::kWholeAtRoot || call.root == rank);
}

GroupHealth::GroupHealth(setup::Roster roster, const Options& options, std::function<void()> wake)
    : roster_(std::move(roster)),
      log_(options.log),
      stallWarning_(stallWarningOf(options)),
      wake_(std::move(wake)),
      timeoutNames_(options),
      timeout_(options.timeout),
      shrinkAgreement_(roster_, linkTimeoutOf(options)),
      messagesTo_(roster_.members.size()),
      probes_(history_, linkTimeoutOf(options)),
      diagnosis_(roster_.rank, roster_.size(), linkTimeoutOf(options), history_, probes_,
                 {[this](int other) {
                    return roster_.peer(other).liveness() != mesh::PeerLiveness::kFrozen;
                  },
                  std::bind_front(&BlockedCallers::longerThan, &blockedCallers_)}) {
  for (const int other : roster_.neighbours()) holds_[other] = roster_.peer(other).hold();
}

void GroupHealth::setTimeout(std::chrono::milliseconds timeout) {
  timeout_.store(timeout);
  wake_();
}

GroupHealth::CallStatus GroupHealth::statusOf(std::uint64_t sequence, bool hasBegun) {
  MutexLock lock(mutex_);
  if (failIfNeedsDead(sequence) || failIfNeedsDeparted(sequence)) {
    lock.unlock();
    notifyListeners();
    return CallStatus::kFail;
  }
  if (!failure_) return sequence >= disputedFrom_ ? CallStatus::kDoNotStart : CallStatus::kRun;
  const bool isTooLate = !hasBegun && failure_->firstFailedCall == kNever;
  return failsAllCalls_ || isTooLate || sequence >= failure_->firstFailedCall
             ? CallStatus::kFail
             : CallStatus::kTryToFinish;
}

std::exception_ptr GroupHealth::giveUp(std::uint64_t sequence) {
  fail({.firstFailedCall = sequence});
  if (history_.numberOf(sequence) == 0) return error("set-up");
  const call::Signature signature = history_.find(sequence).value_or(call::Signature{});
  const bool isOwnCall =
      signature.form == call::Form::kSplit || signature.form == call::Form::kGrow;
  const std::string name(isOwnCall ? signature.describe() : signature.name());
  return error(fmt::format("{} #{}", name, history_.numberOf(sequence)));
}

void GroupHealth::failOnCounts(std::uint64_t sequence, int other, std::size_t sent,
                               std::size_t expected) {
  fail({Failure::Kind::kMismatch,
        {std::min(other, roster_.rank), std::max(other, roster_.rank)},
        fmt::format("{} differs: {} sends {} elements to {}, which expects {}",
                    history_.nameOf(sequence), roster_.identify({other}), sent,
                    roster_.identify({roster_.rank}), expected),
        sequence});
}

void GroupHealth::fail(Failure failure) {
  {
    const MutexLock lock(mutex_);
    record(std::move(failure));
  }
  notifyListeners();
}

void GroupHealth::abort(std::string_view reason) noexcept {
  abortAs(Failure::Kind::kAbort, "aborted", reason, /*isReported=*/true);
}

void GroupHealth::abort(const std::exception_ptr& error) noexcept {
  Failure::Kind kind = Failure::Kind::kResource;
  try {
    std::rethrow_exception(error);
  } catch (const ResourceError&) {
  } catch (const std::bad_alloc&) {
  } catch (...) {
    kind = Failure::Kind::kAbort;
  }
  abortAs(kind, "could not go on", textOf(error), /*isReported=*/false);
}

void GroupHealth::abortAs(Failure::Kind kind, std::string_view what, std::string_view reason,
                          bool isReported) {
  constexpr std::size_t kLongestReason = 4096;
  {
    const MutexLock lock(mutex_);
    if (isReported && !failure_) *failureReported_ = true;
    failsAllCalls_ = true;
    record({kind,
            {roster_.rank},
            fmt::format("{} {}: {}", roster_.identify({roster_.rank}), what,
                        reason.substr(0, kLongestReason)),
            history_.finished() + 1});
  }
  wake_();
  notifyListeners();
}

std::optional<Failure> GroupHealth::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

std::exception_ptr GroupHealth::error(std::string_view what) {
  const MutexLock lock(mutex_);
  failAllCalls();
  return failure_.value_or(Failure{}).toError(
      fmt::format("{} on {}", what, roster_.describeSelf()));
}

void GroupHealth::check(std::string_view what) {
  if (!hasFailed()) return;
  *failureReported_ = true;
  std::rethrow_exception(error(what));
}

ReportedFlag GroupHealth::trackError(std::string text) {
  const MutexLock lock(mutex_);
  return callErrors_.try_emplace(std::move(text), std::make_shared<std::atomic<bool>>())
      .first->second;
}

void GroupHealth::printUnreportedErrors() noexcept try {
  if (areErrorsReported_.exchange(true)) return;
  const auto print = [this](std::string_view text, bool hasEndedCall) {
    if (hasEndedCall) ++lostCallErrors;
    writeLog(LogLevel::kWarn, fmt::format("a communicator ends on {} with an unreported error: {}",
                                          roster_.describeSelf(), text));
  };
  const MutexLock lock(mutex_);
  bool isFailureReported = *failureReported_;
  for (const auto& [text, isReported] : callErrors_) {
    if (!*isReported) print(text, true);
    // A receive from a dead rank may end before it fails the group.
    isFailureReported = isFailureReported || (failure_ && text.ends_with(failure_->cause));
  }
  if (failure_ && !isFailureReported) print(failure_->cause, hasFailedCall_);
} catch (const std::bad_alloc&) {
  writeLog(LogLevel::kWarn,
           "a communicator ends with an unreported error, and no memory to print it");
}

GroupHealth::Subscription GroupHealth::onFailure(std::function<void(const Failure&)> callback) {
  Subscription listener(new Listener{shared_from_this(), std::move(callback)});
  {
    const MutexLock lock(listenersMutex_);
    listeners_.push_back(listener.get());
  }
  notifyListeners();
  return listener;
}

GroupHealth::Listener::~Listener() {
  const MutexLock lock(health->listenersMutex_);
  std::erase(health->listeners_, this);
}

void GroupHealth::notifyListeners() {
  if (!hasFailed()) return;
  const Failure first = failure().value_or(Failure{});
  const MutexLock lock(listenersMutex_);
  for (Listener* listener : listeners_) {
    if (listener->callback) std::exchange(listener->callback, nullptr)(first);
  }
}

void GroupHealth::acknowledgeFailure() {
  const MutexLock lock(mutex_);
  acknowledgements_.acknowledge();
  if (!hasLeft_) advanceAcknowledgements(Clock::now());
}

// A rank that has left gets no ticks and no answers. It gives the others the time to answer.
bool GroupHealth::isFailureAcknowledged() {
  const MutexLock lock(mutex_);
  if (hasLeft_) acknowledgements_.tick(Clock::now());
  return acknowledgements_.isOver();
}

Deadline GroupHealth::advanceAcknowledgements(Clock::time_point now) {
  if (failure_) acknowledgements_.excuse(control::RankSet(failure_->silent));
  return sendOutput(roster_, ControlMessage::kAcknowledgements, acknowledgements_.tick(now));
}

void GroupHealth::watch(int other) {
  const MutexLock lock(mutex_);
  if (hasLeft_) return;
  holds_[other] = roster_.peer(other).hold();
  send(other, startControlMessage(roster_.id, ControlMessage::kHello));
}

void GroupHealth::countMessageTo(int other) noexcept {
  ++messagesTo_[static_cast<std::size_t>(other)];
}

std::optional<GroupHealth::Departure> GroupHealth::departureOf(int other) const {
  const MutexLock lock(mutex_);
  const auto found = departures_.find(other);
  return found == departures_.end() ? std::nullopt : std::optional(found->second);
}

bool GroupHealth::hasLeft() const {
  const MutexLock lock(mutex_);
  return hasLeft_;
}

void GroupHealth::leave(bool hasMovedOn) noexcept {
  const MutexLock lock(mutex_);
  if (hasLeft_) return;
  if (failure_) failAllCalls();
  hasLeft_ = true;
  holds_.clear();
  hasMovedOn = hasMovedOn || shrinkAgreement_.hasDecision();
  for (int other = 0; other < roster_.size(); ++other) {
    if (other == roster_.rank) continue;
    const std::uint64_t messages = messagesTo_[static_cast<std::size_t>(other)];
    if (messages == 0 && !roster_.peer(other).isControlConnected()) continue;
    send(other, Goodbye{history_.finished(), messages, hasMovedOn}.message(roster_.id));
    // A rank that missed it would fail the group, once it gave up dialling this one.
    if (!failure_) roster_.peer(other).deliverBeforeLeaving();
  }
}

void GroupHealth::setDeviceCheck(std::function<bool()> isBusy) {
  const MutexLock lock(mutex_);
  isDeviceBusy_ = std::move(isBusy);
}

void GroupHealth::onExit() {
  printUnreportedErrors();
  MutexLock lock(mutex_);
  if (isDeviceBusy_ && isDeviceBusy_()) {
    record({Failure::Kind::kLeft,
            {roster_.rank},
            roster_.identify({roster_.rank}) + " exited before its GPU had finished its calls"});
  }
  lock.unlock();
  leave();
  abort("the process is exiting");
}

void GroupHealth::onControlMessage(mesh::Peer& from, ControlMessage kind, WireReader& body) {
  {
    const MutexLock lock(mutex_);
    const int sender = roster_.rankOf(from);
    if (sender < 0 || hasLeft_) return;
    if (kind == ControlMessage::kFailure) {
      record(Failure::read(body));
    } else if (kind == ControlMessage::kHello) {
      shrinkAgreement_.noteEntered(sender);
      sendKnownFaults(sender);
    } else if (kind == ControlMessage::kDeath || kind == ControlMessage::kAskIfLeft ||
               kind == ControlMessage::kHasLeft) {
      onAbsenceMessage(sender, kind, body);
    } else if (kind == ControlMessage::kGoodbye) {
      const Goodbye goodbye = Goodbye::read(body);
      recordDeparture(sender, {goodbye.finished, goodbye.messages});
      exchange_.noteEnd(sender);
      shrinkAgreement_.noteGoodbye(sender, goodbye);
    } else if (kind == ControlMessage::kDiagnosis) {
      diagnosis_.receive(sender, control::Diagnosis::State::read(body, roster_.size()));
    } else if (kind == ControlMessage::kAgreement) {
      // The failure behind it normally comes first, but not over a connection that is new.
      if (!failure_) {
        record({Failure::Kind::kAbort,
                {sender},
                roster_.identify({sender}) + " is shrinking the group"});
      }
      shrinkAgreement_.onMessage(sender, body);
    } else if (kind == ControlMessage::kAcknowledgements) {
      acknowledgements_.receive(sender, control::RankSet::read(body, roster_.size()));
    } else if (kind == ControlMessage::kParts) {
      exchange_.onMessage(sender, body);
    } else if (kind == ControlMessage::kProbe) {
      probes_.receive(sender, body.get<control::Probe>(), Clock::now());
      compareProbes();
    } else if (kind == ControlMessage::kLongCalls) {
      if (const auto offset = from.clockOffset())
        activity_.compareWith(body.getList<status::Activity::LongCall>(), *offset);
    }
    settleAbsences();
  }
  notifyListeners();
}

void GroupHealth::onLoss(mesh::Peer& peer, const mesh::Loss& loss) {
  {
    const MutexLock lock(mutex_);
    const int other = roster_.rankOf(peer);
    if (other < 0 || hasLeft_) return;
    exchange_.noteEnd(other);
    shrinkAgreement_.noteLoss(other, loss);
    if (departures_.contains(other)) return;
    const std::string who = roster_.identify({other});
    // Calls that try to finish after an earlier failure must not wait for this rank.
    const std::uint64_t firstFailedCall = failure_ ? history_.finished() + 1 : kNever;
    if (loss.kind == mesh::Loss::Kind::kClosed) {
      recordDeparture(other, {});
    } else if (loss.kind == mesh::Loss::Kind::kDied) {
      recordDeath(other, kNever);
    } else if (loss.kind == mesh::Loss::Kind::kNoResources) {
      record({Failure::Kind::kResource,
              {roster_.rank},
              fmt::format("{} could not go on: {}", roster_.identify({roster_.rank}), loss.detail),
              firstFailedCall});
    } else if (loss.wasConnected) {
      record({Failure::Kind::kUnreachable,
              {other},
              fmt::format("{} is unreachable from rank {}: {}", who, roster_.globalRank(),
                          loss.detail),
              firstFailedCall});
    } else {
      Departure departure{.how = "has left or cannot be reached: " + loss.detail};
      loss.gone ? askNeighboursOf(other, std::move(departure))
                : recordDeparture(other, std::move(departure));
    }
    settleAbsences();
  }
  notifyListeners();
}

Deadline GroupHealth::onTick(Clock::time_point now) {
  Deadline next;
  {
    const MutexLock lock(mutex_);
    if (hasLeft_) return Deadline::max();
    probe(now);
    if (const auto longCalls = activity_.tick(now); !longCalls.empty() && !failure_)
      sendToNeighbours(
          startControlMessage(roster_.id, ControlMessage::kLongCalls).putList(longCalls));
    checkBrokenLinks(now);
    next = advanceDiagnosis(now);
    if (failure_)
      next = std::min({next, shrinkAgreement_.onTick(now), advanceAcknowledgements(now)});
    const bool isBusy = failure_ || diagnosis_.isActive() || !brokenLinks_.empty();
    idleAt_ = isBusy ? kNever : probes_.lastShownFinished();
  }
  notifyListeners();
  return next;
}

bool GroupHealth::isIdle() const noexcept {
  return idleAt_ == history_.entered() && !activity_.needsTick();
}

std::vector<std::string> GroupHealth::allgather(std::string part, std::string_view what,
                                                const std::function<void()>& whileWaiting) {
  return exchange_.run(std::move(part), [&](std::optional<int> ended) {
    if (ended && hasDied(*ended)) failOnDeath(*ended);
    if (ended) {
      fail({Failure::Kind::kLeft,
            {*ended},
            roster_.identify({*ended}) + " is gone, and the group was still being formed"});
    }
    check(what);
    if (whileWaiting) whileWaiting();
  });
}

void GroupHealth::record(Failure failure) {
  if (!failure_) {
    log(log_, LogLevel::kError, "{}: {}. The latest calls here:\n{}", roster_.describeSelf(),
        failure.cause, history_.describe());
    failure_ = std::move(failure);
    failed_.store(true, std::memory_order_release);
    hasFault_.store(true, std::memory_order_release);
  } else if (failure.firstFailedCall < failure_->firstFailedCall) {
    failure_->firstFailedCall = failure.firstFailedCall;
  } else {
    return;
  }
  idleAt_ = kNever;
  diagnosis_.stop();
  suspicion_.reset();
  // Before any caller can learn of it and leave, so the others get the cause and not the leaving.
  sendToAll(failureMessage());
  wake_();
}

// The other ranks are told, since their calls may be waiting for this rank's.
void GroupHealth::failAllCalls() {
  if (std::exchange(failsAllCalls_, true)) return;
  if (failure_) record({.firstFailedCall = history_.finished() + 1});
  wake_();
}

WireWriter GroupHealth::failureMessage() const {
  WireWriter message = startControlMessage(roster_.id, ControlMessage::kFailure);
  failure_->write(message);
  return message;
}

void GroupHealth::send(int other, const WireWriter& message) const {
  roster_.peer(other).sendControl(message.bytes());
}

void GroupHealth::sendToNeighbours(const WireWriter& message) {
  for (const int other : roster_.neighbours()) {
    if (!departures_.contains(other)) send(other, message);
  }
}

void GroupHealth::sendToAll(const WireWriter& message) {
  if (hasLeft_) return;
  for (mesh::Peer* peer : roster_.peers) {
    if (peer != nullptr && peer->isControlConnected()) peer->sendControl(message.bytes());
  }
}

}  // namespace wigwag::detail::fault
