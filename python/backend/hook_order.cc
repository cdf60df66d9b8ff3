#include "python/backend/hook_order.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>
#include <wigwag/error.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "python/backend/interpreter.h"

namespace wigwag::python {

// A callback that is added after a later call has been made belongs after that call. So they get
// another place behind each such call, and a marker among them tells when to go on to it.
struct HookOrder::Callbacks {
  const HookOrder* order;
  FuturePtr future;
  std::uint64_t takenAt;  // the place of the callback that took the future, or 0 for a hook
  std::deque<Steps::iterator> places{};  // none once the group has failed
  std::shared_ptr<Turn> turn{};          // once they run
};

namespace {

constexpr std::chrono::milliseconds kHookLookInterval{50};

thread_local HookOrder::Callbacks* callbacksOfThisThread = nullptr;

}  // namespace

// DDP's own reduction takes its futures with no GIL, and their callbacks call nothing. Under Join,
// a rank that is out of data runs the hook outside a backward pass.
bool HookOrder::isInHook() {
  if (isInCallback()) return callbacksOfThisThread != nullptr;
  return holdsGil() && (torch::autograd::get_current_graph_task_id() != -1 ||
                        isCalledFrom("_match_all_reduce_for_bwd_pass"));
}

HookOrder::HookOrder(Communicator& group, const std::atomic<Timeout>& timeout)
    : timeout_(timeout), group_(&group) {}

void HookOrder::close() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !isStarting_; });
  group_ = nullptr;
  releaseAll();
  startWhatIsDue(lock);
  lock.unlock();
  watcher_ = {};
}

std::shared_ptr<HookOrder::Callbacks> HookOrder::expect(const FuturePtr& future,
                                                        std::uint64_t call) {
  const std::lock_guard lock(mutex_);
  if (group_ == nullptr || hasExitBegun()) return nullptr;
  if (!watcher_.joinable()) {
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }
  auto place = placeOfThisThread();
  std::uint64_t takenAt = numberOf(place);
  // A callback may take the future of a call that is behind it.
  if (const auto own = std::ranges::find(place, steps_.end(), call, &Step::number);
      own != steps_.end()) {
    place = std::next(own);
    takenAt = call;
  }
  const auto callbacks = std::make_shared<Callbacks>(this, future, takenAt);
  holders_.push_back(callbacks);
  hold(*callbacks, place);
  isInUse_ = true;
  return callbacks;
}

void HookOrder::settle(const std::shared_ptr<Callbacks>& callbacks,
                       const std::function<void()>& complete) {
  {
    const std::lock_guard lock(mutex_);
    callbacks->turn = Turn::ofThisThread();
  }
  const auto leave =
      c10::make_scope_exit([&, outer = std::exchange(callbacksOfThisThread, callbacks.get())] {
        callbacksOfThisThread = outer;
        std::unique_lock lock(mutex_);
        release(*callbacks);
        startWhatIsDue(lock);
      });
  complete();
}

bool HookOrder::isInUse() const noexcept { return isInUse_ && !hasExitBegun(); }

std::uint64_t HookOrder::enqueue(Start start, Timeout timeout) {
  std::vector<std::shared_ptr<Callbacks>> earlier;
  std::unique_lock lock(mutex_);
  const auto place = placeOfThisThread();
  const std::uint64_t number = ++stepsSoFar_;
  steps_.insert(place, {std::move(start), timeout, Turn::Clock::now(), nullptr, number});
  ++waitingCalls_;
  if (timeout.count() > 0) ownTimeouts_.insert(timeout);
  isInUse_ = true;
  for (const std::shared_ptr<Callbacks>& callbacks : holders_) {
    if (callbacks->takenAt == numberOf(place)) hold(*earlier.emplace_back(callbacks), place);
  }
  startWhatIsDue(lock);
  lock.unlock();

  // A future that is complete runs the marker here, and has no use for the new place.
  for (const std::shared_ptr<Callbacks>& callbacks : earlier) {
    const auto marker = [this, of = callbacks.get()](c10::ivalue::Future&) {
      if (callbacksOfThisThread == of) passPlace(*of);
    };
    callbacks->future->addCallback(marker, /*uses_future=*/false);
  }
  return number;
}

std::optional<HookOrder::Timeout> HookOrder::shortestOwnTimeout() {
  const std::lock_guard lock(mutex_);
  if (ownTimeouts_.empty()) return std::nullopt;
  return *ownTimeouts_.begin();
}

void HookOrder::abort(std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (group_ != nullptr) group_->abort(reason);
}

// What this thread adds goes in front of it.
HookOrder::Steps::iterator HookOrder::placeOfThisThread() {
  const Callbacks* const own = callbacksOfThisThread;
  const bool hasPlace = own != nullptr && own->order == this && !own->places.empty();
  return hasPlace ? own->places.front() : steps_.end();
}

std::uint64_t HookOrder::numberOf(Steps::iterator place) const {
  return place == steps_.end() ? 0 : place->number;
}

void HookOrder::hold(Callbacks& callbacks, Steps::iterator before) {
  callbacks.places.push_back(
      steps_.insert(before, {.holder = &callbacks, .number = ++stepsSoFar_}));
}

void HookOrder::passPlace(Callbacks& callbacks) {
  std::unique_lock lock(mutex_);
  if (callbacks.places.size() < 2) return;
  steps_.erase(callbacks.places.front());
  callbacks.places.pop_front();
  startWhatIsDue(lock);
}

void HookOrder::release(Callbacks& callbacks) {
  for (const Steps::iterator place : std::exchange(callbacks.places, {})) steps_.erase(place);
  holders_.remove_if([released = &callbacks](const auto& any) { return any.get() == released; });
}

void HookOrder::releaseAll() {
  while (!holders_.empty()) release(*holders_.front());
}

// One thread at a time, and without the lock: a call that ends at once may run callbacks.
void HookOrder::startWhatIsDue(std::unique_lock<std::mutex>& lock) {
  if (std::exchange(isStarting_, true)) return;
  while (!steps_.empty() && steps_.front().holder == nullptr) {
    Step call = std::move(steps_.front());
    steps_.pop_front();
    --waitingCalls_;
    ownTimeouts_.extract(call.timeout);
    Communicator* const group = group_;
    lock.unlock();
    std::exchange(call.start, nullptr)(group);
    lock.lock();
  }
  isStarting_ = false;
  isInUse_ = !steps_.empty();
  changed_.notify_all();
}

bool HookOrder::isOverdue(const Step& step, Turn::Clock::time_point stalledSince) const {
  const auto waited = Turn::Clock::now() - std::max(stalledSince, step.madeAt);
  return step.holder == nullptr && std::chrono::floor<Timeout>(waited) >= timeoutOf(step.timeout);
}

bool HookOrder::hasFailed() const {
  try {
    group_->check();
    return false;
  } catch (const Error&) {
    return true;
  }
}

// A call that went ahead of a stalled callback could pair with that callback's on another rank. So
// places are given up only once the group has failed, which it does here at its timeout.
void HookOrder::watch(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "wigwag-hooks");
  std::uint64_t watched = 0;
  Turn::Clock::time_point since;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return waitingCalls_ > 0; }) &&
         !stop.stop_requested()) {
    changed_.wait_for(lock, stop, kHookLookInterval, [] { return false; });
    if (waitingCalls_ == 0 || steps_.front().holder == nullptr) continue;
    const Step& first = steps_.front();
    const Turn* const turn = first.holder->turn.get();
    const bool isNew = std::exchange(watched, first.number) != first.number;
    const bool isStalled = !isNew && turn != nullptr;
    since = isStalled ? std::max(since, turn->idleSince()) : Turn::Clock::now();
    if (isStalled &&
        std::ranges::any_of(steps_, [&](const Step& step) { return isOverdue(step, since); })) {
      group_->abort("a DDP hook's callback has held up later collectives until the timeout");
    }
    if (!hasFailed()) continue;
    releaseAll();
    startWhatIsDue(lock);
  }
}

}  // namespace wigwag::python
