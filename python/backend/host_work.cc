#include "python/backend/host_work.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <wigwag/error.h>

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "python/backend/errors.h"
#include "python/backend/host_calls.h"
#include "python/backend/interpreter.h"
#include "python/backend/work.h"

namespace wigwag::python {
namespace {

std::optional<std::vector<at::Tensor>> profiledInputs(const Operation& operation) {
  if (!at::hasCallbacks()) return std::nullopt;
  return operation.staging.held().vec();
}

bool isReceive(c10d::OpType type) {
  return type == c10d::OpType::RECV || type == c10d::OpType::RECVANYSOURCE;
}

}  // namespace

// Its future is made when it is asked for, so a work without one involves no further thread.
class HostLedger::HostWork final : public c10d::Work {
 public:
  HostWork(HostLedger& ledger, int rank, Operation&& operation)
      : Work(rank, operation.type, operation.name, profiledInputs(operation)),
        operation_(std::move(operation)),
        ledger_(ledger.weak_from_this()),
        order_(ledger.order_),
        caller_(operation_.isMessage() ? nullptr : Turn::ofThisThread()),
        busy_(isReceive(operation_.type) ? nullptr : ledger.busy_),
        remaining_(operation_.calls.size()) {}

  // `entry` is this work's place among the ledger's running ones.
  void setEntry(Works::iterator entry) { entry_ = entry; }

  void call(Communicator& group) {
    if (caller_) callersTurn_ = caller_->keep();
    for (const Call& call : operation_.calls) {
      requests_.push_back(callAsync(group, call, operation_.timeout));
    }
  }

  // Once it has an entry. If `call` has thrown, `refusal` ends the calls that it did not make.
  void track(const std::exception_ptr& refusal = nullptr) {
    for (const Request& request : requests_) {
      request.onDone([this](const std::exception_ptr& error) { arrive(error); });
    }
    for (std::size_t i = requests_.size(); i < operation_.calls.size(); ++i) arrive(refusal);
    hasStarted_ = true;
    hasStarted_.notify_all();
  }

  // In place of those two, while a DDP hook is at work.
  void enqueue() {
    const auto self = c10::intrusive_ptr<HostWork>::reclaim_copy(this);
    queuedAs_ = order_->enqueue([self](Communicator* group) { self->startLate(group); },
                                operation_.timeout);
  }

  // For a call with a timeout of its own that waits behind this collective.
  void tighten(std::chrono::milliseconds longest) {
    if (!hasStarted_ || operation_.isMessage()) return;
    const std::lock_guard lock(tightening_);
    if (longest >= std::min(order_->timeoutOf(operation_.timeout), tightenedTo_)) return;
    tightenedTo_ = longest;
    for (const Request& request : requests_) request.setTimeout(longest);
  }

  bool hasStarted() const noexcept { return hasStarted_; }

  void join() const {
    awaitStart(WaitLimit(kNoTimeout));
    for (const Request& request : requests_) request.wait();
  }

  void limit(std::chrono::milliseconds longest) const {
    if (!hasStarted_) return;
    const auto timeout = order_->timeoutOf(operation_.timeout);
    for (const Request& request : requests_) request.setTimeout(std::min(timeout, longest));
  }

  bool isCompleted() override {
    if (!Work::isCompleted()) return false;
    const FuturePtr future = futureOfEnded();
    return !future || future->completed() || isInCallback();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const WaitLimit limit(timeout);
    throwingForTorch([&] { awaitStart(limit); });
    for (const Request& request : requests_) limit.wait(request);
    if (const FuturePtr future = futureOfEnded()) {
      const WaitScope waiting;
      if (!isInCallback()) throwingForTorch([&] { awaitCallbacks(limit); });
      future->wait();
    }
    if (const auto ledger = ledger_.lock()) ledger->freeEnded();
    return Work::wait(kNoTimeout);
  }

  int sourceRank() const override {
    if (!isReceive(operation_.type)) return Work::sourceRank();
    return requests_.front().received().source;
  }

  std::vector<at::Tensor> result() override {
    return {operation_.results.begin(), operation_.results.end()};
  }

  FuturePtr getFuture() override {
    const std::shared_ptr<HostLedger> ledger = ledger_.lock();
    const bool isOrdered = ledger && !operation_.isMessage();
    const bool isHooks = isOrdered && HookOrder::isInHook();
    const std::lock_guard lock(mutex_);
    if (future_) return future_;
    FuturePtr future = makeFuture(at::kCPU);
    if (ledger) lane_ = &ledger->laneFor(operation_);
    // Callbacks that are added to a complete future run at once, ahead of those that are due.
    const bool mustQueue = !completed_ || (isOrdered && !isSeenToEnd_ && lane_->isBusy());
    if (isHooks && mustQueue) callbacks_ = order_->expect(future, queuedAs_);
    future_ = std::move(future);
    if (!completed_) return future_;
    isSettled_ = true;
    mustQueue ? lane_->post(jobToSettle(*ledger)) : settler()();
    return future_;
  }

  std::uint64_t getSequencenumber() const override { return operation_.sequence; }

 private:
  void startLate(Communicator* group) {
    std::exception_ptr refusal;
    try {
      if (group == nullptr) throw AbortError("the process group was freed before this call began");
      call(*group);
    } catch (...) {
      refusal = std::current_exception();
    }
    track(refusal);
    if (const auto longest = order_->shortestOwnTimeout()) tighten(*longest);
  }

  void arrive(std::exception_ptr error) {
    {
      const std::lock_guard lock(mutex_);
      if (error && !exception_) exception_ = forTorch(error);
      if (--remaining_ > 0) return;
      error = exception_;
    }
    const std::shared_ptr<HostLedger> ledger = ledger_.lock();  // it outlives the group's calls
    const auto retire = c10::make_scope_exit([&] {
      callersTurn_.reset();
      ledger->retire(entry_);
      busy_.reset();
    });
    try {
      if (!error) operation_.staging.writeBack();
    } catch (...) {
      error = std::current_exception();
    }
    finish(error);
    std::unique_lock lock(mutex_);
    if (!future_ || std::exchange(isSettled_, true)) return;
    lock.unlock();
    lane_->post(jobToSettle(*ledger));
  }

  // What completes the future, and so runs its callbacks. It does not need this work.
  std::function<void()> settler() {
    return [future = future_, error = exception_, results = result()] {
      error ? future->setError(error) : future->markCompleted(results);
    };
  }

  std::function<void()> jobToSettle(const HostLedger& ledger) {
    std::function<void()> settle = settler();
    if (callbacks_) {
      settle = [order = order_, callbacks = callbacks_, complete = std::move(settle)] {
        order->settle(callbacks, complete);
      };
    }
    return [busy = ledger.busy_, began = beganBeforeExit_, settle = std::move(settle)]() mutable {
      runCallbacks(began, std::move(settle));
    };
  }

  // A callback parks, so that its lane goes on to the callbacks that are ahead of the call. Ctrl-C
  // aborts the group, as it does in the library's waits.
  void awaitStart(const WaitLimit& limit) const {
    if (hasStarted_) return;
    const WaitScope waiting;
    if (isInCallback() && limit.isEndless()) return hasStarted_.wait(false);
    try {
      pollUntil([this] { return hasStarted_.load(); }, limit);
    } catch (const TimeoutError&) {
      throw;
    } catch (...) {
      order_->abort("interrupted while it waited for a DDP hook's callbacks");
      throw;
    }
  }

  // For a caller that is about to learn that the calls have ended, and will take the future to be
  // complete as well. Null if there is none to wait for.
  FuturePtr futureOfEnded() {
    const std::lock_guard lock(mutex_);
    isSeenToEnd_ = true;
    return hasExitBegun() ? FuturePtr() : future_;
  }

  // Until they have returned or stalled: they may be waiting for what the caller does next.
  void awaitCallbacks(const WaitLimit& limit) {
    const std::shared_ptr<HostLedger> ledger = ledger_.lock();
    if (!ledger || !lane_->isBusy()) return;
    const auto hasPassed = std::make_shared<std::atomic<bool>>(false);
    lane_->post([hasPassed] { *hasPassed = true; });
    pollUntil([&] { return hasPassed->load(); }, limit);
  }

  const Operation operation_;
  const bool beganBeforeExit_ = !hasExitBegun();
  const std::weak_ptr<HostLedger> ledger_;
  const std::shared_ptr<HookOrder> order_;
  const std::shared_ptr<Turn> caller_;  // if a callback has called this collective
  Works::iterator entry_;
  std::shared_ptr<void> busy_;
  std::shared_ptr<void> callersTurn_;
  std::atomic<bool> hasStarted_ = false;  // until then, `requests_` is the starting thread's
  std::uint64_t queuedAs_ = 0;

  std::mutex tightening_;  // guards the next
  std::chrono::milliseconds tightenedTo_ = std::chrono::milliseconds::max();

  // Under mutex_.
  std::size_t remaining_;  // calls that have not ended
  FuturePtr future_;
  std::shared_ptr<HookOrder::Callbacks> callbacks_;  // if a hook has taken `future_`
  CallbackLane* lane_ = nullptr;                     // the ledger's; set with `future_`
  bool isSettled_ = false;  // whether some thread has seen to completing `future_`
  bool isSeenToEnd_ = false;

  std::vector<Request> requests_;  // last: destroying one waits for its call and its callback
};

HostLedger::HostLedger(std::shared_ptr<HookOrder> order) : order_(std::move(order)) {}
HostLedger::~HostLedger() = default;

WorkPtr HostLedger::start(Communicator& group, Operation&& operation) {
  const bool isQueued = !operation.isMessage() && order_->isInUse();
  const std::chrono::milliseconds timeout = operation.timeout;
  auto work = c10::make_intrusive<HostWork>(*this, group.rank(), std::move(operation));
  if (isQueued) {
    admit(work);
    work->enqueue();
    if (timeout.count() > 0 && !work->hasStarted()) {
      for (const auto& ahead : runningWorks()) ahead->tighten(timeout);
    }
  } else {
    work->call(group);
    admit(work);
    work->track();
  }
  return work;
}

void HostLedger::admit(const c10::intrusive_ptr<HostWork>& work) {
  const std::lock_guard lock(mutex_);
  work->setEntry(running_.insert(running_.end(), work));
}

void HostLedger::retire(Works::iterator entry) {
  const std::lock_guard lock(mutex_);
  ended_.splice(ended_.end(), running_, entry);
}

void HostLedger::freeEnded() {
  Works ended;  // outlives the lock
  const std::lock_guard lock(mutex_);
  ended.swap(ended_);
}

bool HostLedger::anyIsRunning() {
  const std::lock_guard lock(mutex_);
  return !running_.empty();
}

void HostLedger::limit(std::chrono::milliseconds longest) {
  for (const auto& work : runningWorks()) work->limit(longest);
}

HostLedger::Works HostLedger::runningWorks() {
  const std::lock_guard lock(mutex_);
  return running_;
}

// Null if only receives are running.
c10::intrusive_ptr<HostLedger::HostWork> HostLedger::oldestToWaitFor() {
  const std::lock_guard lock(mutex_);
  for (const auto& work : running_) {
    if (!isReceive(work->retrieveOpType())) return work;
  }
  return nullptr;
}

void HostLedger::drain() {
  pollUntil([this] {
    while (const auto work = oldestToWaitFor()) work->join();
    return isIdle() || isInCallback();
  });
  freeEnded();
}

// A callback that takes a future is likely to wait for it, as PowerSGD's does. In a lane apart,
// that future need not wait for the callback to lose its turn.
CallbackLane& HostLedger::laneFor(const Operation& operation) {
  if (operation.isMessage()) return messages_;
  return isInCallback() ? nestedCollectives_ : collectives_;
}

}  // namespace wigwag::python
