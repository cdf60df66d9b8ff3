#include "gloo_cuda/nccl/call_verifier.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "communicator/group.h"
#include "core/os/system.h"
#include "core/wait.h"
#include "gloo_cuda/group/device_error.h"

namespace wigwag::detail::gpu::nccl {
namespace {

// Beyond every call. A stream compares by the sign of a difference, so it is not the largest word.
constexpr Word kAllCalls = Word{1} << 62;

std::string describe(const CallVerifier::Run& run, const call::CallHistory& history) {
  const PostedCall& call = *run.call;
  if (call.collectives.empty()) return std::string(call.name);
  return fmt::format("{} #{}", call.name,
                     history.numberOf(run.sequence + 1 - call.collectives.size()));
}

}  // namespace

CallVerifier::CallVerifier(Communicator& ranks, const group::Workspace& workspace,
                           group::FailureDomain* domain)
    : ranks_(ranks),
      health_(communicator::Group::of(ranks).health()),
      workspace_(workspace),
      progress_(workspace.control().nccl),
      domain_(domain),
      thread_(os::startThread("wigwag-verifier", [this] { serve(); })) {
  health_.setDeviceCheck([this] {
    return std::max(posted_.load(), loadWord(progress_.begun)) > loadWord(progress_.ended);
  });
  if (domain_ == nullptr) return;
  domain_->addHolder(this, [this](Word epoch) {
    const MutexLock lock(mutex_);
    return !haveAllStopped_ && std::ranges::any_of(runs_, [&](const Run& run) {
      return run.call->epoch == epoch && isHeld(run);
    });
  });
}

CallVerifier::~CallVerifier() {
  health_.setDeviceCheck(nullptr);
  if (domain_ != nullptr) domain_->removeHolder(this);
  MutexLock lock(mutex_);
  isClosing_ = true;
  lock.unlock();
  woken_.notifyOne();
  thread_.join();
}

bool CallVerifier::expectsDoorbell() const {
  const MutexLock lock(mutex_);
  return !expected_.empty();
}

CallVerifier::Run& CallVerifier::add(std::shared_ptr<const PostedCall> call, bool isPostedByHost) {
  sequence_ += call->collectives.size();
  return runs_.emplace_back(
      Run{std::move(call), ++posted_, sequence_ + health_.history().setUpCalls(), isPostedByHost});
}

Word CallVerifier::post(std::shared_ptr<const PostedCall> call) {
  MutexLock lock(mutex_);
  const Run run = add(std::move(call), /*isPostedByHost=*/true);
  const bool followsFailure = isHeld(run);
  if (!isStopped_ && !followsFailure) {
    lock.unlock();
    woken_.notifyOne();
    return run.number;
  }
  runs_.pop_back();
  --posted_;
  lock.unlock();
  const std::string name = describe(run, health_.history());
  if (followsFailure) health_.abort(group::cameAfterFailure(name));
  lock.lock();
  failOnHost(run);
  return 0;
}

Word CallVerifier::prepareDoorbell(std::shared_ptr<const PostedCall> call, std::uint64_t capture) {
  const MutexLock lock(mutex_);
  expected_.emplace(++doorbells_, Expected{std::move(call), capture});
  woken_.notifyOne();
  return doorbells_;
}

void CallVerifier::forgetCapture(std::uint64_t capture) {
  const MutexLock lock(mutex_);
  std::erase_if(expected_, [&](const auto& entry) { return entry.second.capture == capture; });
}

void CallVerifier::serve() noexcept try {
  while (const std::optional<Run> run = takeNext()) {
    compareWithPeers(ranks_, *run->call);
    const MutexLock lock(mutex_);
    if (isStopped_) return;
    // Pairs with a stream's wait, or with the load in NcclBoundary::admit.
    storeWord(progress_.verified, run->number);
  }
} catch (...) {
  health_.abort(std::current_exception());
}

// A kernel cannot wake this thread, so it polls for as long as one may ring.
std::optional<CallVerifier::Run> CallVerifier::takeNext() {
  const auto hasWork = [this] {
    return posted_ > taken_ || loadWord(progress_.begun) > taken_ || isClosing_;
  };
  for (Backoff backoff(Oversubscription::kNone); !hasWork() && backoff.pause();) {
  }
  MutexLock lock(mutex_);
  for (Waiter waiter(Deadline::max()); !hasWork() && !isStopped_;) {
    if (expected_.empty()) {
      woken_.wait(lock);
      waiter = Waiter(Deadline::max());
      continue;
    }
    lock.unlock();
    waiter.pause();
    lock.lock();
  }
  if (isClosing_ || isStopped_) return std::nullopt;
  if (++taken_ <= posted_) return runs_[taken_ - runs_.front().number];
  const auto rung = expected_.find(loadWord(progress_.doorbell));
  if (rung == expected_.end()) throw AbortError("a call on the GPU rang for a graph that is gone");
  const Run& run = add(rung->second.call, /*isPostedByHost=*/false);
  if (rung->second.capture == 0) expected_.erase(rung);
  return run;
}

std::vector<CallVerifier::Run> CallVerifier::takeProgress() {
  const MutexLock lock(mutex_);
  std::vector<Run> runs;
  for (; !runs_.empty() && runs_.front().number <= loadWord(progress_.ended); runs_.pop_front())
    runs.push_back(std::move(runs_.front()));
  if (!runs_.empty() && runs_.front().number <= loadWord(progress_.begun))
    runs.push_back(runs_.front());
  return runs;
}

std::shared_ptr<const PostedCall> CallVerifier::unlaunchedCapture() const {
  const MutexLock lock(mutex_);
  if (expected_.empty()) return nullptr;
  const Expected& latest = expected_.rbegin()->second;
  return latest.capture != 0 && !latest.call->isLaunched ? latest.call : nullptr;
}

// A call that a kernel posts needs no hold: that kernel fails, and so no peer verifies the call.
bool CallVerifier::isHeld(const Run& run) const {
  return domain_ != nullptr && run.isPostedByHost && run.call->epoch < domain_->failedEpochs() &&
         run.number > loadWord(progress_.begun);
}

void CallVerifier::failIfHeld() {
  MutexLock lock(mutex_);
  const auto held = std::ranges::find_if(runs_, [this](const Run& run) { return isHeld(run); });
  if (held == runs_.end()) return;
  const std::string name = describe(*held, health_.history());
  lock.unlock();
  health_.abort(group::cameAfterFailure(name));
}

// What a failing kernel does. A call that the host posts in a failure domain may have none.
void CallVerifier::failOnHost(const Run& run) {
  if (domain_ == nullptr || !run.isPostedByHost) return;
  if (failedCall_.empty()) failedCall_ = describe(run, health_.history());
  Word none = protocol::kNoError;
  std::atomic_ref(workspace_.control().report.error)
      .compare_exchange_strong(none, protocol::kStopped);
  domain_->failAs(workspace_.onDevice().numberInDomain, run.call->epoch);
}

// A call that had ended by now is sound: no rank aborts NCCL until this one has acknowledged.
void CallVerifier::stop() {
  const MutexLock lock(mutex_);
  isStopped_ = true;
  workspace_.stop(protocol::kStopped);
  const Word ended = loadWord(progress_.ended);
  std::erase_if(runs_, [&](const Run& run) { return run.number <= ended; });
  for (const Run& run : runs_) failOnHost(run);
  storeWord(progress_.verified, kAllCalls);
}

bool CallVerifier::releaseHeld() {
  MutexLock lock(mutex_);
  haveAllStopped_ = true;
  const auto held = std::ranges::find_if(runs_, [this](const Run& run) { return isHeld(run); });
  if (held == runs_.end()) return false;
  const Word epoch = held->call->epoch;
  lock.unlock();
  domain_->clearHoldUnlessNeeded(epoch);
  return true;
}

std::string CallVerifier::nameOfOldest() const {
  const MutexLock lock(mutex_);
  const auto oldest = std::ranges::upper_bound(runs_, loadWord(progress_.ended), {}, &Run::number);
  return !failedCall_.empty() || oldest == runs_.end() ? failedCall_
                                                       : describe(*oldest, health_.history());
}

}  // namespace wigwag::detail::gpu::nccl
