#include "communicator/progress/call_runner.h"

#include <algorithm>
#include <utility>

namespace wigwag::detail::progress {

CallRunner::CallRunner(fault::GroupHealth& health, std::unique_ptr<engines::Operation> operation,
                       std::size_t fusionBytes)
    : health_(health),
      plain_(std::move(operation)),
      multiBuffer_(*plain_, health.roster().size(), fusionBytes) {}

void CallRunner::begin(const call::Call& call) noexcept {
  call_ = &call;
  operation_ = nullptr;
  sequence_ = call.enteredAs != 0 ? call.enteredAs : health_.enter(call.shownSignature());
  stalls_ = 0;
  if (health_.activity().isToBeTimed(sequence_)) [[unlikely]]
    startTiming(Clock::now());
}

[[gnu::noinline]] void CallRunner::startTiming(Clock::time_point now) noexcept {
  if (call_->enteredAs != 0) return;
  isTimed_ = true;
  health_.activity().begin(sequence_, call_->shownSignature(), now);
}

[[gnu::noinline]] void CallRunner::stopTiming() noexcept {
  isTimed_ = false;
  health_.activity().end(Clock::now());
}

Progress CallRunner::step() noexcept try {
  constexpr unsigned kStallsPerClockRead = 256;
  using enum fault::GroupHealth::CallStatus;
  const auto status =
      health_.hasFault() ? health_.statusOf(sequence_, operation_ != nullptr) : kRun;
  if (status == kFail) return giveUp();

  if (operation_ == nullptr && status != kDoNotStart) {
    operation_ = call_->buffers.empty() ? plain_.get() : &multiBuffer_;
    operation_->start(*call_, sequence_);
  }
  const Progress progress = operation_ != nullptr ? operation_->advance() : Progress::kStalled;
  if (progress == Progress::kDone) {
    if (call_->enteredAs == 0) health_.finish(sequence_);
    if (isTimed_) [[unlikely]]
      stopTiming();
  }
  if (progress != Progress::kStalled) {
    stalls_ = 0;
    return progress;
  }

  if (status == kTryToFinish && !operation_->mayStillFinish()) return giveUp();
  if (stalls_++ == 0) stalledSince_ = {};
  if (stalls_ % kStallsPerClockRead == 0) checkStall();
  return Progress::kStalled;
} catch (...) {
  health_.abort(std::current_exception());
  return giveUp();
}

Progress CallRunner::giveUp() noexcept {
  plain_->cancel();
  operation_ = nullptr;
  if (isTimed_) stopTiming();
  error_ = health_.giveUp(sequence_);
  return Progress::kDone;
}

// Returns when to check again.
Deadline CallRunner::checkStall() {
  const Clock::time_point now = Clock::now();
  if (stalledSince_ == Clock::time_point{}) {
    stalledSince_ = now;
    isTimed_ ? health_.activity().noteStall(now) : startTiming(now);
  }
  const StallLimit limit = limitOf_(stalledSince_);
  const Deadline next = limit.check(now, [&] {
    health_.suspectTimeout(sequence_,
                           operation_ != nullptr ? operation_->awaited() : std::vector<int>(), {},
                           limit.timeout);
  });
  if (!health_.hasFailed()) return next;
  health_.askIfCallCanFinish(sequence_);
  return std::min(next, now + timing::kStallCheckInterval);
}

void CallRunner::arm(SleepPlan& plan) noexcept try {
  if (stalls_ == 0) return plan.stayAwake();
  plan.wakeBy(checkStall());
  if (operation_ != nullptr) operation_->arm(plan);
} catch (...) {
  health_.abort(std::current_exception());
}

void CallRunner::disarm() noexcept {
  if (operation_ != nullptr) operation_->disarm();
}

}  // namespace wigwag::detail::progress
