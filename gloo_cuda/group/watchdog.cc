#include "gloo_cuda/group/watchdog.h"

#include <algorithm>
#include <utility>

#include "core/os/system.h"
#include "core/timing.h"
#include "gloo_cuda/group/device_error.h"

namespace wigwag::detail::gpu::group {

Clock::duration Watchdog::StallTimer::observe(Word value) {
  const Clock::time_point now = Clock::now();
  if (std::exchange(value_, value) != value || value == 0) since_ = now;
  return now - since_;
}

Watchdog::Watchdog(fault::GroupHealth& health, const Workspace& workspace,
                   const proxy::Proxy* proxy, nccl::NcclWatch* nccl)
    : health_(health), workspace_(workspace), proxy_(proxy), nccl_(nccl) {
  for (int other = 0; proxy == nullptr && nccl == nullptr && other < health.roster().size();
       ++other) {
    if (other != health.roster().rank) health.watch(other);
  }
  updateTimeout();
  thread_ = os::startThread("wigwag-watchdog", [this] { watch(); });
}

Watchdog::~Watchdog() {
  MutexLock lock(mutex_);
  isClosing_ = true;
  lock.unlock();
  woken_.notifyOne();
  thread_.join();
}

// On the proxy path a kernel waits only while the proxy is in a call of the host's. That call has
// the timeout, and can name the rank that is late, so the kernel needs none.
void Watchdog::updateTimeout() {
  const std::chrono::nanoseconds timeout =
      proxy_ != nullptr ? timing::kForever : std::min(health_.timeout(), timing::kForever);
  storeWord(workspace_.control().timeoutNanoseconds, timeout.count());
}

bool Watchdog::sleep() {
  const Deadline deadline = Clock::now() + timing::kGpuWatchdogInterval;
  MutexLock lock(mutex_);
  while (!isClosing_ && woken_.waitUntil(lock, deadline)) {
  }
  return !isClosing_;
}

void Watchdog::watch() noexcept {
  try {
    while (!health_.hasFailed() && sleep()) poll();
  } catch (...) {
    health_.abort(std::current_exception());
  }
  if (!health_.hasFailed()) return;
  if (nccl_ != nullptr) return nccl_->stop([this] { return sleep(); });
  if (proxy_ != nullptr) {
    // The host decides whether the proxy's call can still finish. No later one will, and the abort
    // tells that to the ranks that would wait for one.
    while (proxy_->isServing() && workspace_.error() == protocol::kNoError && sleep()) {
    }
    health_.abort("its GPU calls were stopped");
  }
  workspace_.stop(protocol::kStopped);
}

void Watchdog::poll() {
  if (nccl_ != nullptr) {
    nccl_->poll();
  } else {
    const Word departed = departures();
    if (departed != 0) storeWord(workspace_.control().departed, departed);
    watchGates(departed != 0);
    callTimes_.poll();
  }
  if (const protocol::DeviceError error = workspace_.error(); error != protocol::kNoError)
    diagnoseReport(health_, workspace_, Clock::now() - report_.observe(error));
}

Word Watchdog::departures() const {
  if (proxy_ != nullptr || !health_.hasFault()) return 0;
  Word departed = 0;
  for (int other = 0; other < health_.roster().size(); ++other) {
    if (health_.departureOf(other)) departed |= Word{1} << other;
  }
  return departed;
}

// Only the kernel behind a gate knows which ranks it waits for, so it is let through to look.
void Watchdog::watchGates(bool hasDepartures) {
  protocol::HostControl& control = workspace_.control();
  const std::chrono::nanoseconds timeout(loadWord(control.timeoutNanoseconds));
  for (int end = 0; end < protocol::kEnds; ++end) {
    const Clock::duration closed = gates_[end].observe(loadWord(control.gates[end]));
    if (closed > timeout) workspace_.stop(protocol::kTimedOut);
    if (closed > timing::kGpuDepartureGrace && hasDepartures) storeWord(control.gates[end], 0);
  }
}

}  // namespace wigwag::detail::gpu::group
