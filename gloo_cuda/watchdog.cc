#include "gloo_cuda/watchdog.h"

#include <fmt/core.h>

#include <utility>

#include "gloo_cuda/polling.h"
#include "gloo_cuda/verdicts.h"

namespace wigwag::detail::gpu {
namespace {

using namespace std::chrono_literals;

constexpr auto kTick = 10ms;

// Any inquiry has ended by then.
constexpr auto kLongestInquiry = 2s;

}  // namespace

Clock::duration Watchdog::Stall::observe(Word value) {
  const Clock::time_point now = Clock::now();
  if (std::exchange(value_, value) != value || value == 0) since_ = now;
  return now - since_;
}

Watchdog::Watchdog(Monitor& monitor, const Workspace& workspace, bool isRelayed, NcclGroup* nccl)
    : monitor_(monitor), workspace_(workspace), isRelayed_(isRelayed), nccl_(nccl) {
  for (int other = 0; !isRelayed && other < monitor.roster().size(); ++other) {
    if (other != monitor.roster().rank) monitor.watch(other);
  }
  updateTimeout();
  thread_ = startThread("wigwag-watchdog", [this] { watch(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    isClosing_ = true;
  }
  woken_.notify_one();
  thread_.join();
}

// The relay thread's own call times out first, since it can name the rank that is late.
Clock::duration Watchdog::patience() const {
  return deadlineAfter(monitor_.timeout(), {}).time_since_epoch() +
         (isRelayed_ ? kLongestInquiry : 0s);
}

void Watchdog::updateTimeout() {
  storeWord(workspace_.control().timeoutNanoseconds, patience() / 1ns);
}

bool Watchdog::rest() {
  std::unique_lock lock(mutex_);
  return !woken_.wait_for(lock, kTick, [this] { return isClosing_; });
}

void Watchdog::watch() noexcept {
  try {
    while (!monitor_.hasFailed() && rest()) look();
  } catch (...) {
    monitor_.abort(std::current_exception());
  }
  if (!monitor_.hasFailed()) return;
  // The calls that the failure spares get a moment to finish.
  for (auto waited = 0ms; isRelayed_ && waited < kHearing && rest(); waited += kTick) {
  }
  workspace_.stop(kStopped);
  if (nccl_ != nullptr) nccl_->abort();
}

void Watchdog::look() {
  const Word departed = departures();
  if (departed != 0) storeWord(workspace_.control().departed, departed);
  watchGates(departed != 0);

  const Trouble trouble = workspace_.troubleOf(workspace_.onHost().party);
  const Clock::duration reported = report_.observe(trouble);
  if (trouble == kNoTrouble && nccl_ != nullptr) watchNccl();
  if (trouble == kNoTrouble) return;
  judgeReport(monitor_, workspace_, reported);
  if (reported > kLongestInquiry) {
    monitor_.fail({Failure::Kind::kTimeout,
                   {monitor_.roster().rank},
                   fmt::format("the GPU of {} gave up waiting (WIGWAG_TIMEOUT)",
                               monitor_.roster().identify({monitor_.roster().rank}))});
  }
}

Word Watchdog::departures() const {
  if (isRelayed_ || !monitor_.isTroubled()) return 0;
  Word departed = 0;
  for (int other = 0; other < monitor_.roster().size(); ++other) {
    if (monitor_.departureOf(other)) departed |= Word{1} << other;
  }
  return departed;
}

// Only the kernel behind a gate knows whom it waits for, so it is let through to see.
void Watchdog::watchGates(bool hasDepartures) {
  for (int end = 0; end < kEnds; ++end) {
    Word& gate = workspace_.control().gates[end];
    const Clock::duration closed = gates_[end].observe(loadWord(gate));
    if (closed > patience()) workspace_.stop(kTimedOut);
    if (closed > kHearing && hasDepartures) storeWord(gate, 0);
  }
}

// Between calls NCCL's errors do no harm, and it has one whenever a rank has left.
void Watchdog::watchNccl() {
  const Word handover = loadWord(workspace_.control().handover);
  const std::string error = handover != 0 ? nccl_->error() : "";
  if (ncclError_.observe(error.size()) > kHearing) monitor_.abort("NCCL failed: " + error);
  if (handover_.observe(handover) <= patience()) return;
  std::vector<int> others = nccl_->members();
  if (others.size() > 1) std::erase(others, monitor_.roster().rank);
  monitor_.suspectTimeout(kNever, std::move(others), "finished the call in NCCL");
}

}  // namespace wigwag::detail::gpu
