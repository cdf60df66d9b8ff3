#include "python/backend/host/host_work.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "python/backend/c10d/future.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::host {
namespace {

std::optional<std::vector<at::Tensor>> profiledInputs(const TorchOp& operation) {
  if (!at::hasCallbacks()) return std::nullopt;
  return operation.staging.held().vec();
}

Request startMessage(Communicator& group, const P2pOp& op) {
  const ScopedCallLabel label(op.label);
  if (op.array) {
    return op.isSend ? group.sendArrayAsync(*op.array, op.peer, op.tag)
                     : group.receiveArrayAsync(*op.array, op.peer, op.tag);
  }
  return op.isSend ? group.sendAsync(op.buffer, op.peer, op.tag)
                   : group.receiveAsync(op.buffer, op.peer, op.tag);
}

}  // namespace

// Its future is made when it is asked for, so a work without one involves no further thread.
class WorkRegistry::HostWork final : public OrderedWork {
 public:
  HostWork(WorkRegistry& registry, int rank, TorchOp&& operation)
      : OrderedWork(rank, operation.type, operation.name, profiledInputs(operation)),
        operation_(std::move(operation)),
        registry_(registry.weak_from_this()),
        order_(registry.order_),
        remaining_(operation_.callCount()) {
    if (!isReceive()) activity_ = order_->activity().take();
    if (operation_.isMessage()) return;
    inGroup_ = registry.collectivesInFlight_.take();
    if (const auto& caller = Callback::current()) inCallback_ = caller->collectivesInFlight.take();
  }

  bool isReceive() const { return operation_.isReceive(); }
  bool hasStarted() const noexcept { return hasStarted_; }

  // `position` is this work's among the registry's running ones.
  void setPosition(Works::iterator position) { position_ = position; }

  void makeCalls(Communicator& group) {
    if (operation_.isMessage()) {
      registry_.lock()->messages_.startInOrder(group, operation_.messages, [&] {
        requests_.push_back(startMessage(group, operation_.messages.front()));
      });
    }
    for (const OwnedCollectiveOp& op : operation_.collectives) {
      const ScopedCallLabel label(op.label);
      requests_.push_back(group.runAsync(op));
      if (operation_.hasOwnTimeout()) requests_.back().setTimeout(operation_.timeout);
    }
  }

  // Once it has a position. If `makeCalls` has thrown, `refusal` ends those that it did not make.
  void trackCalls(const std::exception_ptr& refusal = nullptr) {
    hasStarted_ = true;
    for (const Request& request : requests_) {
      request.onDone([this](const std::exception_ptr& error) { onCallEnded(error); });
    }
    for (std::size_t i = requests_.size(); i < operation_.callCount(); ++i) onCallEnded(refusal);
  }

  // In place of those two, behind a callback.
  void enqueue() {
    const CallOrder::EntryPtr entry = order_->enqueue(
        [work = self()](Communicator* group) { work->startInTurn(group); }, operation_.timeout);
    const MutexLock lock(stateMutex_);
    entry_ = entry;
  }

  // For a call with a timeout of its own that waits behind this collective.
  void shortenTimeout(std::chrono::milliseconds longest) {
    if (!hasStarted_ || operation_.isMessage()) return;
    const MutexLock lock(timeoutMutex_);
    if (longest >= std::min(order_->timeoutOf(operation_.timeout), shortenedTo_)) return;
    shortenedTo_ = longest;
    for (const Request& request : requests_) request.setTimeout(longest);
  }

  void restartTimeout(std::chrono::milliseconds longest) const {
    if (!hasStarted_ || (isReceive() && !isAwaited_)) return;
    const auto timeout = order_->timeoutOf(operation_.timeout);
    for (const Request& request : requests_) request.setTimeout(std::min(timeout, longest));
  }

  void waitForCalls(const WaitLimit& limit = {}) const {
    if (!hasStarted_) waitForStart(limit);
    for (const Request& request : requests_) limit.wait(request);
  }

  bool isCompleted() override {
    if (!Work::isCompleted() || !isFutureSettled()) return false;
    noteEndSeen();
    return true;
  }

  // As with Gloo, it also waits for the callbacks of its future.
  bool wait(std::chrono::milliseconds timeout) override {
    const interpreter::WaitScope waiting;
    const WaitLimit limit(timeout);
    if (limit.isEndless()) isAwaited_ = true;
    const auto seeEnd = c10::make_scope_exit([this] { noteEndSeen(); });
    interpreter::throwingForTorch([&] {
      waitForCalls(limit);
      Work::wait(kNoTimeout);
      limit.waitUntil([this] { return isFutureSettled(); });
    });
    if (const auto registry = registry_.lock()) registry->freeEnded();
    return true;
  }

  int sourceRank() const override {
    if (!isReceive()) return Work::sourceRank();
    interpreter::withoutGil([this] { waitForCalls(); });
    return requests_.front().received().source;
  }

  std::vector<at::Tensor> result() override {
    interpreter::withoutGil([this] { wait(kNoTimeout); });
    return results();
  }

  // DDP waits for the futures of a backward pass where this module cannot see it.
  FuturePtr getFuture() override {
    if (interpreter::isInBackward()) startTimeout();
    const MutexLock lock(stateMutex_);
    if (future_) return future_;
    future_ = makeFuture(at::kCPU);
    futureState_ = std::make_shared<FutureState>();
    futureState_->isSeenToEnd = isSeenToEnd_;
    if (hasEnded_) completer()();
    return future_;
  }

  std::optional<FutureSource> futureSource() override {
    getFuture();
    const MutexLock lock(stateMutex_);
    FutureSource source{order_, !operation_.isMessage(), {entry_}, {}, futureState_};
    if (operation_.isMessage()) source.messages.push_back(self());
    return source;
  }

  std::uint64_t getSequencenumber() const override { return operation_.sequence; }

  // The library times a message only while it sees a thread wait for it.
  void startTimeout() override {
    if (operation_.isMessage() && !isAwaited_.exchange(true)) restartTimeout(timing::kForever);
  }

  void awaitEnd() override {
    try {
      waitForCalls();
    } catch (const Error&) {  // the future gets it
    }
  }

  // The program may now use the tensor of a receive that has failed.
  void noteEndSeen() override {
    if (!isReceive()) return;
    const std::shared_ptr<WorkRegistry> registry = registry_.lock();
    const MutexLock lock(stateMutex_);
    if (registry && errorOnceSeen_) registry->errors_->record(std::exchange(errorOnceSeen_, {}));
  }

 private:
  c10::intrusive_ptr<HostWork> self() { return c10::intrusive_ptr<HostWork>::reclaim_copy(this); }

  std::vector<at::Tensor> results() const {
    return {operation_.results.begin(), operation_.results.end()};
  }

  void startInTurn(Communicator* group) {
    std::exception_ptr refusal;
    try {
      if (group == nullptr) throw AbortError("the process group was freed before this call began");
      makeCalls(*group);
    } catch (...) {
      refusal = std::current_exception();
    }
    trackCalls(refusal);
    if (const auto longest = order_->shortestOwnTimeout()) shortenTimeout(*longest);
  }

  // Ctrl-C aborts the group, as it does in the library's waits.
  void waitForStart(const WaitLimit& limit) const {
    if (order_->isInherited()) throw Error("a forked child cannot wait for its parent's call");
    MutexLock lock(stateMutex_);
    const std::weak_ptr<OrderEntry> entry = entry_;
    lock.unlock();
    requireNotBehind({entry});
    try {
      limit.waitUntil([this] { return hasStarted_.load(); });
    } catch (const TimeoutError&) {
      throw;
    } catch (...) {
      order_->abort("interrupted while it waited for a future's callbacks");
      throw;
    }
  }

  // Usually on the library's thread, which must not wait for the GIL.
  void onCallEnded(std::exception_ptr error) {
    const std::shared_ptr<WorkRegistry> registry = registry_.lock();  // it outlives the calls
    MutexLock lock(stateMutex_);
    if (error) recordError(*registry->errors_, error);
    if (!error_) error_ = interpreter::forTorch(error);
    if (--remaining_ > 0) return;
    error = error_;
    lock.unlock();

    const auto retire = c10::make_scope_exit([&] {
      const Counter::Token activity = std::move(activity_);  // another thread may free this work
      inGroup_ = {};
      inCallback_ = {};
      registry->retire(position_);
    });
    try {
      if (!error) operation_.staging.writeBack();
    } catch (...) {
      error = std::current_exception();
      registry->errors_->record(error);
    }
    if (!error) operation_.recorded.complete();

    lock.lock();
    error_ = error;
    hasEnded_ = true;
    finish(error);
    if (!future_) return;
    std::function<void()> complete = completer();
    lock.unlock();
    // Callbacks from C++ run here, and have no place in the order.
    order_->postCompletion([began = beganBeforeExit_, complete = std::move(complete),
                            callback = std::make_shared<Callback>(operation_.sequence)]() mutable {
      const Callback::Scope running(callback);
      interpreter::runCallbacks(began, std::move(complete));
    });
  }

  // A receive may stay unmatched until its group ends, so its error counts only once the program
  // learns that it has ended.
  void recordError(interpreter::ErrorLog& log, const std::exception_ptr& error)
      WIGWAG_REQUIRES(stateMutex_) {
    if (interpreter::isAbortBy(rank_, error)) return;
    try {
      std::rethrow_exception(error);
    } catch (const MismatchError&) {
      return log.record(error);
    } catch (...) {
    }
    if (!isReceive()) return log.record(error);
    if (!order_->isClosed()) errorOnceSeen_ = error;
  }

  // What completes the future. It does not need this work.
  std::function<void()> completer() const WIGWAG_REQUIRES(stateMutex_) {
    return [future = future_, error = error_, results = results()] {
      error ? future->setError(error) : future->markCompleted(results);
    };
  }

  // For a caller that is about to learn that the calls have ended, and will take the future to be
  // complete and its callbacks to have run. A callback cannot wait for those, since it may be one.
  bool isFutureSettled() {
    const MutexLock lock(stateMutex_);
    isSeenToEnd_ = true;
    if (!future_) return true;
    futureState_->isSeenToEnd = true;
    return (future_->completed() &&
            (futureState_->callbacks.isZero() || interpreter::isInCallback())) ||
           interpreter::hasExitBegun() || order_->isInherited();
  }

  const TorchOp operation_;
  const bool beganBeforeExit_ = !interpreter::hasExitBegun();
  const std::weak_ptr<WorkRegistry> registry_;
  const std::shared_ptr<CallOrder> order_;
  Works::iterator position_;
  Counter::Token activity_;
  Counter::Token inGroup_;                // among the collectives in flight
  Counter::Token inCallback_;             // likewise, of the callback that made it
  std::atomic<bool> hasStarted_ = false;  // until then, `requests_` is the starting thread's
  std::atomic<bool> isAwaited_ = false;

  Mutex timeoutMutex_;  // taken before the next, since setting a timeout may end a call
  std::chrono::milliseconds shortenedTo_ WIGWAG_GUARDED_BY(timeoutMutex_) =
      std::chrono::milliseconds::max();

  mutable Mutex stateMutex_;
  std::weak_ptr<OrderEntry> entry_ WIGWAG_GUARDED_BY(stateMutex_);  // if it was queued
  std::size_t remaining_ WIGWAG_GUARDED_BY(stateMutex_);            // calls that have not ended
  std::exception_ptr error_ WIGWAG_GUARDED_BY(stateMutex_);
  std::exception_ptr errorOnceSeen_ WIGWAG_GUARDED_BY(stateMutex_);
  bool hasEnded_ WIGWAG_GUARDED_BY(stateMutex_) = false;
  bool isSeenToEnd_ WIGWAG_GUARDED_BY(stateMutex_) = false;
  FuturePtr future_ WIGWAG_GUARDED_BY(stateMutex_);
  std::shared_ptr<FutureState> futureState_ WIGWAG_GUARDED_BY(stateMutex_);  // set with `future_`

  std::vector<Request> requests_;  // last: destroying one waits for its call and its callback
};

WorkRegistry::WorkRegistry(std::shared_ptr<CallOrder> order,
                           std::shared_ptr<interpreter::ErrorLog> errors)
    : order_(std::move(order)), errors_(std::move(errors)) {}

WorkRegistry::~WorkRegistry() = default;

void WorkRegistry::bindWorks(pybind11::module_& module) { bindWork<HostWork>(module, "HostWork"); }

WorkPtr WorkRegistry::start(Communicator& group, TorchOp&& operation, bool isQueued) {
  const std::chrono::milliseconds timeout = operation.timeout;
  auto work = c10::make_intrusive<HostWork>(*this, group.rank(), std::move(operation));
  if (!isQueued) work->makeCalls(group);
  {
    const MutexLock lock(mutex_);
    work->setPosition(running_.insert(running_.end(), work));
  }
  ++startedSoFar_;
  isQueued ? work->enqueue() : work->trackCalls();
  if (timeout.count() > 0 && !work->hasStarted()) {
    for (const auto& ahead : runningWorks()) ahead->shortenTimeout(timeout);
  }
  return work;
}

void WorkRegistry::retire(Works::iterator position) {
  const MutexLock lock(mutex_);
  ended_.splice(ended_.end(), running_, position);
}

void WorkRegistry::freeEnded() {
  Works ended;  // outlives the lock
  const MutexLock lock(mutex_);
  ended.swap(ended_);
}

bool WorkRegistry::anyIsRunning() {
  const MutexLock lock(mutex_);
  return !running_.empty();
}

void WorkRegistry::restartTimeouts(std::chrono::milliseconds longest) {
  for (const auto& work : runningWorks()) work->restartTimeout(longest);
}

WorkRegistry::Works WorkRegistry::runningWorks() {
  const MutexLock lock(mutex_);
  return running_;
}

// Null if only receives are running.
c10::intrusive_ptr<WorkRegistry::HostWork> WorkRegistry::oldestToWaitFor() {
  const MutexLock lock(mutex_);
  const auto oldest = std::ranges::find_if(running_, [](auto& work) { return !work->isReceive(); });
  return oldest != running_.end() ? *oldest : nullptr;
}

void WorkRegistry::drain() {
  interpreter::waitUntil([this] {
    while (const auto work = oldestToWaitFor()) work->waitForCalls();
    return isIdle() || interpreter::isInCallback();
  });
  freeEnded();
}

}  // namespace wigwag::python::host
