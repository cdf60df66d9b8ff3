#include "communicator/progress/call_queue.h"

#include <utility>

#include "communicator/progress/progress_engine.h"
#include "core/wait.h"

namespace wigwag::detail::progress {

CallQueue::Entry::Entry(const call::Call& borrowed, std::weak_ptr<Pollable> queue)
    : Completion(std::move(queue)),
      call(borrowed),
      counts(borrowed.counts.begin(), borrowed.counts.end()),
      outputCounts(borrowed.outputCounts.begin(), borrowed.outputCounts.end()),
      buffers(borrowed.buffers.begin(), borrowed.buffers.end()),
      array(borrowed.array != nullptr ? std::make_unique<StridedArray>(*borrowed.array) : nullptr),
      reduction(borrowed.reduction != nullptr ? *borrowed.reduction : Reduction()),
      signature(borrowed.shownSignature()) {
  call.counts = counts;
  call.outputCounts = outputCounts;
  call.buffers = buffers;
  call.array = array.get();
  call.reduction = &reduction;
  call.presented = &signature;
}

CallQueue::CallQueue(std::shared_ptr<ProgressEngine> engine,
                     std::shared_ptr<fault::GroupHealth> health,
                     std::function<void()> interruptCheck, std::unique_ptr<CallRunner> runner)
    : Pollable(std::move(engine), std::move(health), std::move(interruptCheck),
               CallbackOrder::kStrict),
      runner_(std::move(runner)) {
  runner_->setStallLimit([this](Clock::time_point since) { return stallLimit(since); });
}

void CallQueue::run(const call::Call& call) {
  if (!claimRunner()) return void(enqueue(call)->wait());
  runner_->begin(call);
  Backoff backoff(engine().oversubscription());
  for (Progress progress = runner_->step(); progress != Progress::kDone;
       progress = runner_->step()) {
    if (progress == Progress::kMoved) {
      backoff.reset();
    } else if (!backoff.pause()) {
      return finishAsleep(call);
    }
  }
  endInlineCall();
}

inline bool CallQueue::claimRunner() {
  // Acquire: pairs with the decrement of whoever used the runner last.
  std::uint64_t idle = 0;
  if (!load_.compare_exchange_strong(idle, kInline, std::memory_order_acquire)) return false;
  if (!hasEndedCalls()) return true;
  releaseRunner();  // the call must not return before those are done
  return false;
}

void CallQueue::releaseRunner() {
  if (load_.fetch_sub(kInline) != kInline) handOver();
}

inline void CallQueue::endInlineCall() {
  const std::exception_ptr error = runner_->takeError();
  releaseRunner();
  if (!error) return;
  *health().failureReported() = true;
  std::rethrow_exception(error);
}

// Puts the call, which has begun, at the front of the queue, for the progress thread to go on with.
void CallQueue::finishAsleep(const call::Call& call) {
  std::shared_ptr<Completion> completion;
  try {
    completion = enqueue(call, /*atFront=*/true);
  } catch (...) {
    health().abort(std::current_exception());
    runner_->step();  // gives the call up
    return endInlineCall();
  }
  frontHasBegun_ = true;
  releaseRunner();
  await(*completion, Deadline::max(), /*drivesFirst=*/false);
  completion->wait();
}

std::shared_ptr<Completion> CallQueue::submit(const call::Call& call) {
  std::shared_ptr<Completion> completion = enqueue(call);
  handOver();
  return completion;
}

std::shared_ptr<Completion> CallQueue::enqueue(const call::Call& call, bool atFront) {
  auto entry = std::make_shared<Entry>(call, weak_from_this());
  const MutexLock lock(mutex_);
  atFront ? queue_.push_front(entry) : queue_.push_back(entry);
  ++load_;
  return entry;
}

// A call's own timeout also runs while the call is held up behind another.
StallLimit CallQueue::stallLimit(Clock::time_point stalledSince) {
  StallLimit least{health().timeout(), stalledSince};
  if (!hasWork()) return least;
  const MutexLock lock(mutex_);
  if ((load_ & kInline) == 0) least = queue_.front()->ownLimit(stalledSince).value_or(least);
  if (!timeouts().beginCheck(Clock::now())) return least;
  countVisits(queue_.size());
  for (const std::shared_ptr<Entry>& entry : queue_) {
    const std::optional<StallLimit> own = entry->ownLimit(stalledSince);
    if (!own) continue;
    timeouts().checkBy(own->deadline());
    if (own->deadline() < least.deadline()) least = *own;
  }
  return least;
}

Progress CallQueue::advance() {
  // With a call in the queue no caller can claim the runner, so this answer stays true.
  const std::uint64_t load = load_;
  if (load == 0 || (load & kInline) != 0)
    return load > kInline ? Progress::kStalled : Progress::kDone;

  if (!std::exchange(frontHasBegun_, true)) {
    const MutexLock lock(mutex_);
    runner_->begin(queue_.front()->call);
  }
  if (const Progress progress = runner_->step(); progress != Progress::kDone) return progress;

  const std::exception_ptr error = runner_->takeError();
  frontHasBegun_ = false;
  const MutexLock lock(mutex_);
  endCall(std::move(queue_.front()), {error, error ? health().trackFailure() : nullptr});
  queue_.pop_front();
  --load_;
  return Progress::kMoved;
}

void CallQueue::arm(SleepPlan& plan) {
  const std::uint64_t load = load_;
  if (load == 0 || (load & kInline) != 0) return;
  if (!frontHasBegun_) return plan.stayAwake();
  isArmed_ = true;
  runner_->arm(plan);
  plan.wakeBy(timeouts().nextCheck());
}

void CallQueue::disarm() {
  if (std::exchange(isArmed_, false)) runner_->disarm();
}

std::shared_ptr<Completion> CallQueue::nextToDrain() {
  const MutexLock lock(mutex_);
  return queue_.empty() ? nullptr : queue_.back();
}

void CallQueue::close() noexcept {
  const MutexLock lock(driver_);
  disarm();
  runner_.reset();
}

}  // namespace wigwag::detail::progress
