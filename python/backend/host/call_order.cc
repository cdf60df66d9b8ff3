#include "python/backend/host/call_order.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "python/backend/interpreter/interpreter.h"
#include "python/library/text.h"

namespace wigwag::python::host {

// While it is in the queue, its state and position are guarded by the order's mutex.
struct OrderEntry {
  // A place is reserved until its future is complete, and then released until it is at the front.
  enum class State : std::uint8_t { kCall, kReserved, kReleased, kRunning };

  bool isCall() const { return state == State::kCall; }

  State state;
  const CallOrder* order = nullptr;
  std::optional<CallOrder::Queue::iterator> position{};  // until it has had its turn

  // Of a call.
  CallOrder::Start start{};
  CallOrder::Timeout timeout{};
  Clock::time_point madeAt{};

  // Of a place.
  std::shared_ptr<Callback> callback{};
  ThreadPool::Job job{};
  Counter::Token activity{};
  bool isDeferred = false;  // it is behind the callback that added it
};

CallOrder::CallOrder(Communicator& group, Timeout timeout, interpreter::ErrorLog& errors)
    : timeout_(timeout), errors_(errors), group_(&group) {}

void CallOrder::close() {
  MutexLock lock(mutex_);
  isClosed_ = true;
  group_ = nullptr;
  hasFailed_ = true;
  advance();
  while (isStartingCalls_) changed_.wait(lock);
  std::thread watcher = std::move(watcher_);
  lock.unlock();
  if (watcher.joinable()) watcher.join();
  callbacks_.close();
  completions_.close();
}

bool CallOrder::ordersThisThread() const noexcept {
  const std::shared_ptr<Callback>& callback = Callback::current();
  return !callback || callback->order.get() == this;
}

bool CallOrder::isInUse() const noexcept {
  return isInUse_ && !interpreter::hasExitBegun() && !isInherited();
}

CallOrder::Queue::iterator CallOrder::positionOfThisThread() {
  const std::shared_ptr<Callback>& caller = Callback::current();
  return caller ? *caller->place.lock()->position : queue_.end();
}

// Nothing unless one of `awaited` is behind this thread's callback. Whatever follows that one has
// not had its turn on any rank that is at this point. But the program may or may not have added to
// it yet, so the position goes past other deferred places only.
std::optional<CallOrder::Queue::iterator> CallOrder::positionBehind(
    std::span<const std::weak_ptr<OrderEntry>> awaited) {
  auto entry = positionOfThisThread();
  if (entry == queue_.end()) return std::nullopt;
  std::set<EntryPtr> behind;
  for (const std::weak_ptr<OrderEntry>& weak : awaited) {
    EntryPtr one = weak.lock();
    if (one && one->order == this && one->position) behind.insert(std::move(one));
  }
  for (auto ahead = std::next(entry); ahead != queue_.begin() && !behind.empty();)
    behind.erase(*--ahead);
  if (behind.empty()) return std::nullopt;
  while (!behind.empty()) behind.erase(*entry++);
  return std::find_if_not(entry, queue_.end(),
                          [](const EntryPtr& next) { return next->isDeferred; });
}

CallOrder::EntryPtr CallOrder::insert(Queue::iterator before, OrderEntry entry) {
  const auto inserted = std::make_shared<OrderEntry>(std::move(entry));
  inserted->order = this;
  inserted->position = queue_.insert(before, inserted);
  isInUse_ = true;
  return inserted;
}

CallOrder::EntryPtr CallOrder::enqueue(Start start, Timeout timeout) {
  const MutexLock lock(mutex_);
  EntryPtr call = insert(positionOfThisThread(), {.state = OrderEntry::State::kCall,
                                                  .start = std::move(start),
                                                  .timeout = timeout,
                                                  .madeAt = Clock::now()});
  ++waitingCalls_;
  if (timeout.count() > 0) ownTimeouts_.insert(timeout);
  advance();
  if (waitingCalls_ > 0 && !hasFailed_ && !watcher_.joinable()) {
    watcher_ = std::thread([this] { watch(); });
  }
  return call;
}

std::optional<CallOrder::Timeout> CallOrder::shortestOwnTimeout() {
  const MutexLock lock(mutex_);
  if (ownTimeouts_.empty()) return std::nullopt;
  return *ownTimeouts_.begin();
}

void CallOrder::abort(std::string_view reason) {
  const MutexLock lock(mutex_);
  if (group_ != nullptr) group_->abort(reason);
}

CallOrder::EntryPtr CallOrder::reserve(const std::shared_ptr<Callback>& callback,
                                       ThreadPool::Job job,
                                       std::span<const std::weak_ptr<OrderEntry>> awaited) {
  const MutexLock lock(mutex_);
  const std::optional<Queue::iterator> behind = positionBehind(awaited);
  EntryPtr place =
      insert(behind.value_or(positionOfThisThread()), {.state = OrderEntry::State::kReserved,
                                                       .callback = callback,
                                                       .job = std::move(job),
                                                       .activity = activity_.take(),
                                                       .isDeferred = behind.has_value()});
  callback->order = shared_from_this();
  callback->place = place;
  return place;
}

void CallOrder::release(const EntryPtr& place) {
  const MutexLock lock(mutex_);
  place->state = OrderEntry::State::kReleased;
  advance();
}

bool CallOrder::claimIfFirst(const EntryPtr& place) {
  const MutexLock lock(mutex_);
  if (queue_.front() != place) return false;
  place->state = OrderEntry::State::kRunning;
  return true;
}

void CallOrder::run(const EntryPtr& place, const std::function<void()>& letNextStart) {
  const Counter::Token activity = std::move(place->activity);
  const auto leave = c10::make_scope_exit([&] {
    const MutexLock lock(mutex_);
    queue_.erase(*std::exchange(place->position, std::nullopt));
    advance();
  });
  std::exchange(place->job, nullptr)(letNextStart);
}

// Only what a running callback has added lies ahead of its place.
bool CallOrder::isBehindThisThread(const std::weak_ptr<OrderEntry>& entry) {
  const std::shared_ptr<Callback>& callback = Callback::current();
  const EntryPtr other = entry.lock();
  if (!callback || !other || other->order != callback->order.get()) return false;
  CallOrder& order = *callback->order;
  const MutexLock lock(order.mutex_);
  const auto ahead = std::make_reverse_iterator(*callback->place.lock()->position);
  return other->position && std::find(ahead, order.queue_.rend(), other) == order.queue_.rend();
}

void CallOrder::postCallback(ThreadPool::Job job) {
  callbacks_.post([activity = activity_.take(), job = std::move(job)](const auto& letNextStart) {
    job(letNextStart);
  });
}

void CallOrder::postCompletion(std::function<void()> complete) {
  completions_.post([activity = activity_.take(),
                     complete = std::move(complete)](const auto& letNextStart) mutable {
    letNextStart();
    std::exchange(complete, nullptr)();
  });
}

// One thread at a time starts calls, and without the lock, since a call may end at once. A thread
// that finds another one at it leaves its own changes to that one.
void CallOrder::advance() noexcept {
  if (std::exchange(isStartingCalls_, true)) return;
  while (waitingCalls_ > 0 && (hasFailed_ || queue_.front()->isCall())) startFirstCall();
  isStartingCalls_ = false;
  isInUse_ = !queue_.empty();
  changed_.notifyAll();
  if (queue_.empty() || queue_.front()->state != OrderEntry::State::kReleased) return;
  const EntryPtr place = queue_.front();
  place->state = OrderEntry::State::kRunning;
  mutex_.unlock();
  callbacks_.post([self = shared_from_this(), place](const auto& letNextStart) {
    self->run(place, letNextStart);
  });
  mutex_.lock();
}

void CallOrder::startFirstCall() {
  const EntryPtr call = *std::ranges::find_if(queue_, &OrderEntry::isCall);
  queue_.erase(*std::exchange(call->position, std::nullopt));
  --waitingCalls_;
  ownTimeouts_.extract(call->timeout);
  Communicator* const group = group_;
  mutex_.unlock();
  std::exchange(call->start, nullptr)(group);
  mutex_.lock();
}

bool CallOrder::hasOverdueCall(Clock::time_point stalledSince) const {
  const Clock::time_point now = Clock::now();
  return std::ranges::any_of(queue_, [&](const EntryPtr& entry) {
    return entry->isCall() && now >= detail::deadlineAfter(timeoutOf(entry->timeout),
                                                           std::max(stalledSince, entry->madeAt));
  });
}

// The clock only decides when to give up: no call goes ahead of a place until the group has failed.
// While a callback has a collective in flight, that one's timeout applies, which can name a rank.
void CallOrder::watch() {
  pthread_setname_np(pthread_self(), "wigwag-order");
  std::weak_ptr<OrderEntry> watched;
  Clock::time_point stalledSince;
  MutexLock lock(mutex_);
  while (!hasFailed_) {
    while (!hasFailed_ && waitingCalls_ == 0) changed_.wait(lock);
    const Deadline nextLook = Clock::now() + timing::kTorchOrderWatchInterval;
    while (!hasFailed_ && changed_.waitUntil(lock, nextLook)) {
    }
    if (hasFailed_ || waitingCalls_ == 0) continue;
    const EntryPtr& front = queue_.front();
    const bool isStalled = std::exchange(watched, front).lock() == front &&
                           front->state == OrderEntry::State::kRunning &&
                           front->callback->collectivesInFlight.isZero();
    if (!isStalled) stalledSince = Clock::now();
    const bool isOverdue = isStalled && hasOverdueCall(stalledSince);
    if (isOverdue)
      group_->abort("a future's callback has held up later collectives until the timeout");
    try {
      group_->check();
    } catch (const Error& error) {
      if (isOverdue) errors_.record(std::current_exception());
      // A peer's timeout came first, and says only that this rank has not made its call.
      if (isStalled && dynamic_cast<const TimeoutError*>(&error) != nullptr) {
        logWarning(c10::str("on rank ", group_->globalRank(),
                            ", collectives were waiting for a future's callback to return"));
      }
      hasFailed_ = true;
    }
  }
  advance();
}

}  // namespace wigwag::python::host
