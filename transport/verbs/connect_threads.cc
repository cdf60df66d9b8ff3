#include "transport/verbs/connect_threads.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "core/os/system.h"
#include "core/timing.h"

namespace wigwag::detail::verbs {

struct PendingConnect::State {
  State(std::size_t requests, std::function<void()> onDone)
      : errors(requests), left(requests), onDone(std::move(onDone)) {}

  bool isWanted() {
    const MutexLock lock(mutex);
    return onDone != nullptr;
  }

  void finish(std::size_t request, int error) {
    errors[request] = error;
    const MutexLock lock(mutex);
    // Pairs with the load in isDone, after which the errors are read.
    if (--left == 0 && onDone) onDone();
  }

  std::vector<int> errors;
  std::atomic<std::size_t> left;
  Mutex mutex;
  std::function<void()> onDone WIGWAG_GUARDED_BY(mutex);  // empty once it is cancelled
};

PendingConnect::~PendingConnect() {
  const MutexLock lock(state_->mutex);
  state_->onDone = nullptr;
}

bool PendingConnect::isDone() const noexcept { return state_->left == 0; }

int PendingConnect::errorOf(std::size_t request) const noexcept { return state_->errors[request]; }

bool PendingConnect::hasFailed() const noexcept {
  return std::ranges::any_of(state_->errors, [](int error) { return error != 0; });
}

ConnectThreads::~ConnectThreads() {
  for (Worker& worker : workers_) worker.thread.join();
}

std::unique_ptr<PendingConnect> ConnectThreads::start(std::vector<ConnectRequest> requests,
                                                      std::function<void()> onDone) {
  const auto state = std::make_shared<PendingConnect::State>(requests.size(), std::move(onDone));
  auto pending = std::make_unique<PendingConnect>(state);
  const MutexLock lock(mutex_);
  joinFinished();
  for (std::size_t at = 0; at < requests.size(); ++at) {
    // Shared, since copies of a thread's body may outlive its work.
    const auto request = std::make_shared<ConnectRequest>(std::move(requests[at]));
    const auto connect = [state, at, request] {
      int error = ETIMEDOUT;
      for (int tries = 0;
           error == ETIMEDOUT && tries < timing::kRdmaConnectTries && state->isWanted(); ++tries) {
        error = request->queue->connect(request->ports, request->peer);
      }
      request->queue.reset();  // from now on its owner alone decides when it is destroyed
      state->finish(at, error);
    };
    Worker& worker = workers_.emplace_back(Worker{state, {}});
    try {
      worker.thread = os::startThread("wigwag-connect", connect);
    } catch (const std::exception&) {
      workers_.pop_back();
      state->finish(at, EAGAIN);
    }
  }
  return pending;
}

bool ConnectThreads::isIdle() {
  const MutexLock lock(mutex_);
  joinFinished();
  return workers_.empty();
}

void ConnectThreads::joinFinished() {
  workers_.remove_if([](Worker& worker) {
    if (worker.state->left > 0) return false;
    worker.thread.join();
    return true;
  });
}

}  // namespace wigwag::detail::verbs
