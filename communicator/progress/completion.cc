#include "communicator/progress/completion.h"

#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "communicator/progress/pollable.h"
#include "communicator/progress/progress_engine.h"

namespace wigwag::detail::progress {

Completion::Wait::Wait(Completion& awaited, bool isInCallback)
    : call(awaited), engine(ProgressEngine::ofThisThread()), isInCallback(isInCallback) {
  const MutexLock lock(call.mutex_);
  call.linkTo(nullptr) = this;
}

Completion::Wait::~Wait() {
  const MutexLock lock(call.mutex_);
  call.linkTo(this) = next;
}

Completion::Wait*& Completion::linkTo(const Wait* wait) {
  Wait** link = &waits_;
  while (*link != wait) link = &(*link)->next;
  return *link;
}

bool Completion::mayOvertakeCallback() {
  const MutexLock lock(mutex_);
  const Wait* wait = waits_;
  while (wait != nullptr && !wait->isInCallback) wait = wait->next;
  return callbacks_.empty() || wait != nullptr;
}

void Completion::finish() noexcept {
  finisher_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  MutexLock lock(mutex_);
  while (!callbacks_.empty()) {  // another thread may add one while these run
    std::vector<Callback> callbacks = std::exchange(callbacks_, {});
    lock.unlock();
    for (const Callback& callback : callbacks) run(callback);
    callbacks.clear();
    lock.lock();
  }
  asAwaited_.reset();
  // Release: pairs with the acquire in isDone, after which the caller reads its buffers.
  isDone_.store(true, std::memory_order_release);
  for (const Wait* wait = waits_; wait != nullptr; wait = wait->next) {
    if (wait->engine != nullptr) wait->engine->wake();
  }
  lock.unlock();
  done_.notifyAll();
}

void Completion::run(const Callback& callback) const noexcept {
  if (outcome_.reported) *outcome_.reported = true;
  try {
    callback(outcome_.error);
  } catch (...) {  // there is no caller to give it to
  }
}

bool Completion::isDone() const noexcept {
  return isDone_.load(std::memory_order_acquire) ||
         finisher_.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

bool Completion::poll() const noexcept {
  if (isDone()) return true;
  requirePromptProgress();
  return false;
}

void Completion::requirePromptProgress() const noexcept {
  if (generation_ != os::forkGeneration()) return;
  if (const std::shared_ptr<Pollable> owner = owner_.lock()) owner->requirePromptProgress();
}

std::shared_ptr<Pollable> Completion::ownerUnlessDone() const {
  if (isDone()) return nullptr;
  if (generation_ != os::forkGeneration())
    throw Error("a forked child cannot wait for its parent's call");
  return owner_.lock();
}

bool Completion::wait(Deadline deadline) {
  if (const std::shared_ptr<Pollable> owner = ownerUnlessDone()) owner->await(*this, deadline);
  if (!isDone()) return false;
  if (!outcome_.error) return true;
  markNeeded();
  if (outcome_.reported) *outcome_.reported = true;
  std::rethrow_exception(outcome_.error);
}

bool Completion::sleepUntil(Deadline deadline) {
  MutexLock lock(mutex_);
  while (!isDone() && done_.waitUntil(lock, deadline)) continue;
  return isDone();
}

void Completion::abandon() noexcept {
  if (generation_ != os::forkGeneration()) return;
  const std::shared_ptr<Pollable> owner = ownerUnlessDone();
  if (!owner) return;
  try {
    owner->withdraw(*this);
    owner->await(*this, Deadline::max());
  } catch (...) {  // an interrupt, which has aborted the group
  }
}

void Completion::onDone(Callback callback) {
  if (!isDone()) requirePromptProgress();
  {
    const MutexLock lock(mutex_);
    if (!isDone()) return callbacks_.push_back(std::move(callback));
  }
  run(callback);
}

void Completion::setTimeout(std::chrono::milliseconds timeout) {
  const std::shared_ptr<Pollable> owner = ownerUnlessDone();
  const StallLimit limit{timeout, Clock::now()};
  {
    const MutexLock lock(mutex_);
    ownLimit_ = limit;
    if (owner && !isDone() && !asAwaited_) asAwaited_ = owner->listIfReceive(*this);
  }
  markNeeded();
  if (!owner) return;
  owner->timeouts().checkBy(limit.deadline());
  owner->handOver();  // the progress thread has planned its sleep with the old timeout
}

std::optional<StallLimit> Completion::ownLimit(Clock::time_point stalledSince) {
  const MutexLock lock(mutex_);
  if (!ownLimit_) return std::nullopt;
  return StallLimit{ownLimit_->timeout, std::max(ownLimit_->since, stalledSince)};
}

std::optional<Clock::time_point> Completion::awaitedSince() {
  const MutexLock lock(mutex_);
  return waits_ != nullptr ? std::optional(waits_->since) : std::nullopt;
}

void Completion::whenNeeded(std::function<void()> action) {
  MutexLock lock(mutex_);
  whenNeeded_ = std::move(action);
  if (waits_ == nullptr && !ownLimit_) return;
  lock.unlock();
  markNeeded();
}

void Completion::markNeeded() {
  if (generation_ != os::forkGeneration()) return;
  MutexLock lock(mutex_);
  const std::function<void()> action = whenNeeded_;
  lock.unlock();
  if (action) action();
}

}  // namespace wigwag::detail::progress
