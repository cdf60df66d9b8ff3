#include "communicator/progress/pollable.h"

#include <algorithm>
#include <utility>

#include "communicator/progress/progress_engine.h"
#include "core/wait.h"

namespace wigwag::detail::progress {
namespace {

// The Pollable whose callback this thread is running, unless that is paused.
thread_local Pollable* callbackOwner = nullptr;

}  // namespace

// If this thread is in a callback, lets the calls behind that one move and finish, for a scope.
class Pollable::CallbackPause {
 public:
  CallbackPause() : owner_(std::exchange(callbackOwner, nullptr)) {
    if (owner_ == nullptr) return;
    {
      const MutexLock lock(owner_->endedMutex_);
      owner_->isCallbackRunning_ = false;
      ++owner_->pausedCallbacks_;
    }
    owner_->callbackStopped_.notifyAll();
    owner_->handOver();
    owner_->finishEndedCalls();
  }
  CallbackPause(const CallbackPause&) = delete;

  ~CallbackPause() {
    if (owner_ == nullptr) return;
    MutexLock lock(owner_->endedMutex_);
    while (owner_->isCallbackRunning_) owner_->callbackStopped_.wait(lock);
    owner_->isCallbackRunning_ = true;
    --owner_->pausedCallbacks_;
    callbackOwner = owner_;
  }

 private:
  Pollable* const owner_;
};

Pollable::Pollable(std::shared_ptr<ProgressEngine> engine,
                   std::shared_ptr<fault::GroupHealth> health, std::function<void()> interruptCheck,
                   CallbackOrder callbackOrder)
    : engine_(std::move(engine)),
      health_(std::move(health)),
      interruptCheck_(std::move(interruptCheck)),
      callbackOrder_(callbackOrder) {}

void Pollable::await(Completion& call, Deadline deadline, bool drivesFirst) {
  if (call.isDone()) return;
  const Completion::Wait wait(call, /*isInCallback=*/callbackOwner != nullptr);
  if (wait.isInCallback) stopHoldingBack(call);
  const CallbackPause pause;
  if (drivesFirst) driveUntil(call, deadline);
  if (call.isDone()) return;
  // In a callback on a progress thread. No other thread would do that one's work.
  if (wait.engine != nullptr) return wait.engine->runUntil([&] { return call.isDone(); }, deadline);

  const fault::BlockedCallers::Wait described = describeWait(call);
  const fault::BlockedCallers::Entry blocked(health_->blockedCallers(), described);
  Waiter waiter(deadline, interruptCheck_ ? std::function<void()>(std::cref(interruptCheck_))
                                          : std::function<void()>());
  try {
    while (!call.sleepUntil(waiter.nextWake()) && !waiter.expired()) waiter.checkInterrupt();
  } catch (...) {
    health_->abort("it was interrupted");
    driveUntil(call, Deadline::max());
    call.sleepUntil(Deadline::max());
    throw;
  }
  if (described.message)
    health_->activity().addMessageWait(described.peer, Clock::now() - wait.since);
}

std::unique_ptr<fault::BlockedCallers::Entry> Pollable::listIfReceive(
    const Completion& call) const {
  fault::BlockedCallers::Wait wait = describeWait(call);
  if (wait.message != status::MessageWait::Kind::kReceive) return nullptr;
  wait.isBlocked = false;
  return std::make_unique<fault::BlockedCallers::Entry>(health_->blockedCallers(), wait);
}

void Pollable::driveUntil(const Completion& call, Deadline deadline) {
  ++drivingCallers_;
  Backoff backoff(engine_->oversubscription());
  while (!call.isDone()) {
    if (drive() == Progress::kMoved) {
      backoff.reset();
    } else if (!backoff.pause()) {
      break;
    }
    if (deadline != Deadline::max() && Clock::now() >= deadline) break;
  }
  --drivingCallers_;
  call.isDone() ? handOverLazily() : handOver();
}

// One call of `advance`, unless another thread is driving.
Progress Pollable::drive() {
  Progress progress = Progress::kStalled;
  if (driver_.tryLock()) {
    const MutexLock lock(driver_, std::adopt_lock);
    disarm();
    progress = advance();
  }
  return finishEndedCalls() ? Progress::kMoved : progress;
}

void Pollable::endCall(std::shared_ptr<Completion> call, Completion::Outcome outcome) {
  call->outcome_ = std::move(outcome);
  const MutexLock lock(endedMutex_);
  call->endOrder_ = ++endedCount_;
  ended_.emplace_hint(ended_.end(), endedCount_, std::move(call));
  hasEndedCalls_.store(true, std::memory_order_relaxed);
}

bool Pollable::finishEndedCalls() {
  if (!hasEndedCalls()) return false;
  const CallbackPause pause;
  bool hasFinishedAny = false;
  while (const std::shared_ptr<Completion> call = takeEndedCall()) {
    callbackOwner = this;
    call->finish();
    callbackOwner = nullptr;
    hasFinishedAny = true;
    const MutexLock lock(endedMutex_);
    std::erase(finishing_, call);
    isCallbackRunning_ = false;
    if (pausedCallbacks_ > 0) callbackStopped_.notifyAll();
    if (!hasEndedCalls()) break;
  }
  return hasFinishedAny;
}

void Pollable::stopHoldingBack(const Completion& call) {
  const MutexLock lock(endedMutex_);
  ended_.insert(heldBack_.extract(call.endOrder_));
}

std::shared_ptr<Completion> Pollable::takeEndedCall() {
  const MutexLock lock(endedMutex_);
  if (isCallbackRunning_) return nullptr;
  const bool overtakes = callbackOrder_ == CallbackOrder::kStrict && !finishing_.empty();
  while (overtakes && !ended_.empty() && !ended_.begin()->second->mayOvertakeCallback()) {
    heldBack_.insert(ended_.extract(ended_.begin()));
    countVisits(1);
  }
  if (!overtakes && !heldBack_.empty()) ended_.insert(heldBack_.extract(heldBack_.begin()));
  if (ended_.empty()) return nullptr;
  finishing_.push_back(std::move(ended_.begin()->second));
  ended_.erase(ended_.begin());
  hasEndedCalls_.store(!ended_.empty() || !heldBack_.empty(), std::memory_order_relaxed);
  isCallbackRunning_ = true;
  return finishing_.back();
}

// Callbacks come first: one may still add calls, or be waiting for a receive.
void Pollable::drain() noexcept {
  for (;;) {
    MutexLock lock(driver_);
    std::shared_ptr<Completion> call = findCallToFinish();
    if (!call) call = nextToDrain();
    if (!call) call = findCallToFinish();  // one that has just been withdrawn
    lock.unlock();
    handOver();
    if (!call) return;
    call->abandon();
  }
}

// An ended call that is not done. Those whose callbacks this thread is inside of count as done.
std::shared_ptr<Completion> Pollable::findCallToFinish() {
  const MutexLock lock(endedMutex_);
  if (!heldBack_.empty()) return heldBack_.begin()->second;
  if (!ended_.empty()) return ended_.begin()->second;
  const auto call = std::ranges::find_if_not(finishing_, &Completion::isDone);
  return call != finishing_.end() ? *call : nullptr;
}

void Pollable::handOver() {
  isLazy_ = false;
  handOverLazily();
}

void Pollable::handOverLazily() {
  if (!hasWork() && !hasEndedCalls()) return;
  isLazy_ ? engine_->addLazily(shared_from_this()) : engine_->add(shared_from_this());
}

// The engine lists this already, or the caller that is driving will add it.
void Pollable::requirePromptProgress() noexcept {
  if (isLazy_ && isLazy_.exchange(false)) engine_->wake();
}

bool Pollable::tryToFinish(Completion& call) {
  if (!isLazy_ || !driver_.tryLock()) return false;
  {
    const MutexLock driving(driver_, std::adopt_lock);
    disarm();
    advance();
    const MutexLock lock(endedMutex_);
    if (ended_.erase(call.endOrder_) == 0) return false;
    hasEndedCalls_.store(!ended_.empty() || !heldBack_.empty(), std::memory_order_relaxed);
  }
  call.finish();
  return true;
}

Progress Pollable::serve() { return isCallerDriving() ? Progress::kDone : drive(); }

void Pollable::prepareSleep(SleepPlan& plan) {
  if (isCallerDriving() || !driver_.tryLock()) return;  // the driver's handOver ends the sleep
  const MutexLock lock(driver_, std::adopt_lock);
  disarm();
  arm(plan);
}

}  // namespace wigwag::detail::progress
