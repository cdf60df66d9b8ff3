#include "python/backend/host_channel.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <list>
#include <mutex>
#include <utility>

#include "python/backend/errors.h"
#include "python/backend/interpreter.h"
#include "python/backend/work.h"

namespace wigwag::python {

// Owns the works in flight, since torch may drop a work and still expect its call to end. A work
// that has ended is freed by the next thread to start or wait for one, and never by the library's
// thread: freeing a tensor can take the GIL.
class HostLedger {
 public:
  using Entry = std::list<WorkPtr>::iterator;

  Entry add(WorkPtr work) {
    const std::lock_guard lock(mutex_);
    return running_.insert(running_.end(), std::move(work));
  }

  void retire(Entry entry) {
    const std::lock_guard lock(mutex_);
    ended_.splice(ended_.end(), running_, entry);
  }

  void freeEnded() {
    std::list<WorkPtr> ended;  // outlives the lock
    const std::lock_guard lock(mutex_);
    ended.swap(ended_);
  }

  bool anyIsRunning() {
    const std::lock_guard lock(mutex_);
    return !running_.empty();
  }

  // Null if only receives are running.
  WorkPtr oldestToWaitFor() {
    const std::lock_guard lock(mutex_);
    for (const WorkPtr& work : running_) {
      const c10d::OpType type = work->retrieveOpType();
      if (type != c10d::OpType::RECV && type != c10d::OpType::RECVANYSOURCE) return work;
    }
    return nullptr;
  }

 private:
  std::mutex mutex_;
  std::list<WorkPtr> running_;
  std::list<WorkPtr> ended_;
};

namespace {

void callBlocking(Communicator& group, const Call& call) {
  using enum Call::Kind;
  switch (call.kind) {
    case kAllreduce:
      if (call.array) return group.allreduceArray(*call.array, call.reduction);
      return group.allreduce(call.output, call.reduction);
    case kAllreduceBatch:
      return group.allreduceBatch(call.batch, call.reduction);
    case kReduce:
      return group.reduce(call.output, call.peer, call.reduction);
    case kReduceScatter:
      return group.reduceScatter(call.input, call.output, call.reduction);
    case kReduceScatterv:
      return group.reduceScatterv(call.input, call.inputCounts, call.output, call.reduction);
    case kBroadcast:
      if (call.array) return group.broadcastArray(*call.array, call.peer);
      return group.broadcast(call.output, call.peer);
    case kAllgather:
      return group.allgather(call.input, call.output);
    case kAllgatherv:
      return group.allgatherv(call.input, call.output, call.outputCounts);
    case kGather:
      return group.gather(call.input, call.output, call.peer);
    case kScatter:
      return group.scatter(call.input, call.output, call.peer);
    case kAlltoall:
      return group.alltoall(call.input, call.output);
    case kAlltoallv:
      return group.alltoallv(call.input, call.inputCounts, call.output, call.outputCounts);
    case kBarrier:
      return group.barrier();
    case kSend:
    case kReceive:
      break;
  }
  TORCH_INTERNAL_ASSERT(false, "messages are always asynchronous");
}

Request callAsync(Communicator& group, const Call& call) {
  using enum Call::Kind;
  switch (call.kind) {
    case kAllreduce:
      if (call.array) return group.allreduceArrayAsync(*call.array, call.reduction);
      return group.allreduceAsync(call.output, call.reduction);
    case kAllreduceBatch:
      return group.allreduceBatchAsync(call.batch, call.reduction);
    case kReduce:
      return group.reduceAsync(call.output, call.peer, call.reduction);
    case kReduceScatter:
      return group.reduceScatterAsync(call.input, call.output, call.reduction);
    case kReduceScatterv:
      return group.reduceScattervAsync(call.input, call.inputCounts, call.output, call.reduction);
    case kBroadcast:
      if (call.array) return group.broadcastArrayAsync(*call.array, call.peer);
      return group.broadcastAsync(call.output, call.peer);
    case kAllgather:
      return group.allgatherAsync(call.input, call.output);
    case kAllgatherv:
      return group.allgathervAsync(call.input, call.output, call.outputCounts);
    case kGather:
      return group.gatherAsync(call.input, call.output, call.peer);
    case kScatter:
      return group.scatterAsync(call.input, call.output, call.peer);
    case kAlltoall:
      return group.alltoallAsync(call.input, call.output);
    case kAlltoallv:
      return group.alltoallvAsync(call.input, call.inputCounts, call.output, call.outputCounts);
    case kBarrier:
      return group.barrierAsync();
    case kSend:
      if (call.array) return group.sendArrayAsync(*call.array, call.peer, call.tag);
      return group.sendAsync(call.input, call.peer, call.tag);
    case kReceive:
      if (call.array) return group.receiveArrayAsync(*call.array, call.peer, call.tag);
      return group.receiveAsync(call.output, call.peer, call.tag);
  }
  TORCH_INTERNAL_ASSERT(false, "unknown kind of call");
}

std::optional<std::vector<at::Tensor>> profiledInputs(const Operation& operation) {
  if (!at::hasCallbacks()) return std::nullopt;
  return operation.staging.held().vec();
}

class HostWork final : public c10d::Work {
 public:
  HostWork(Communicator& group, Operation&& operation)
      : Work(group.rank(), operation.type, operation.name, profiledInputs(operation)),
        operation_(std::move(operation)),
        remaining_(operation_.calls.size()) {
    for (const Call& call : operation_.calls) requests_.push_back(callAsync(group, call));
  }

  // Hands this work to `ledger` until its calls have ended.
  void track(const std::shared_ptr<HostLedger>& ledger, HostLedger::Entry entry) {
    ledger_ = ledger;
    entry_ = entry;
    for (const Request& request : requests_) {
      request.onDone([this](const std::exception_ptr& error) { arrive(error); });
    }
  }

  // Unlike `wait`, has no limit, and returns only when the future's callbacks have.
  void join() const {
    for (const Request& request : requests_) request.wait();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (!isCompleted()) {
      const WaitLimit limit(timeout == kNoTimeout ? operation_.timeout : timeout);
      for (const Request& request : requests_) limit.wait(request);
    }
    if (const auto ledger = ledger_.lock(); ledger && !isInCallback()) ledger->freeEnded();
    return Work::wait(kNoTimeout);
  }

  int sourceRank() const override {
    if (operation_.calls.front().kind != Call::Kind::kReceive) return Work::sourceRank();
    return requests_.front().received().source;
  }

  std::vector<at::Tensor> result() override {
    return {operation_.results.begin(), operation_.results.end()};
  }

  FuturePtr getFuture() override { return future_; }
  std::uint64_t getSequencenumber() const override { return operation_.sequence; }

 private:
  void arrive(std::exception_ptr error) {
    {
      const std::lock_guard lock(mutex_);
      if (error && !exception_) exception_ = forTorch(error);
      if (--remaining_ > 0) return;
      error = exception_;
    }
    const auto retire = c10::make_scope_exit([this] {
      if (const auto ledger = ledger_.lock()) ledger->retire(entry_);
    });
    try {
      if (!error) operation_.staging.writeBack();
    } catch (...) {
      error = std::current_exception();
    }
    finish(error);
    runCallbacks(beganBeforeExit_,
                 [&] { error ? future_->setError(error) : future_->markCompleted(result()); });
  }

  const Operation operation_;
  const bool beganBeforeExit_ = !hasExitBegun();
  const FuturePtr future_ = makeFuture(at::kCPU);
  std::size_t remaining_;  // calls that have not ended; under mutex_
  std::weak_ptr<HostLedger> ledger_;
  HostLedger::Entry entry_;
  std::vector<Request> requests_;  // last: destroying one waits for its call and its callback
};

}  // namespace

HostChannel::HostChannel(Communicator communicator, std::chrono::milliseconds timeout)
    : timeout_(timeout),
      ledger_(std::make_shared<HostLedger>()),
      communicator_(std::move(communicator)) {
  communicator_.setTimeout(timeout);
}

WorkPtr HostChannel::run(Operation&& operation) {
  if (!isInCallback()) ledger_->freeEnded();
  if (!operation.async) {
    runBlocking(operation);
    return nullptr;
  }
  const bool isMessage = operation.isMessage();
  auto work = c10::make_intrusive<HostWork>(communicator_, std::move(operation));
  work->track(ledger_, ledger_->add(work));
  // A callback may go on to wait for this work's future, as PowerSGD's does. That wait drives
  // nothing, and this thread may be the one that would have run the call.
  if (isInCallback() && !isMessage) work->join();
  return work;
}

void HostChannel::runBlocking(const Operation& operation) {
  const at::TensorList held = operation.staging.held();
  RECORD_FUNCTION(operation.name, std::vector<c10::IValue>(held.begin(), held.end()));
  if (operation.hasTimeout()) communicator_.setTimeout(operation.timeout);
  const auto restore = c10::make_scope_exit([&] {
    if (operation.hasTimeout()) communicator_.setTimeout(timeout_);
  });
  for (const Call& call : operation.calls) callBlocking(communicator_, call);
  operation.staging.writeBack();
}

bool HostChannel::isIdle() { return !ledger_->oldestToWaitFor(); }

bool HostChannel::mayBeWaitedFor() { return ledger_->anyIsRunning(); }

void HostChannel::drain() {
  while (const WorkPtr work = ledger_->oldestToWaitFor()) {
    c10::static_intrusive_pointer_cast<HostWork>(work)->join();
  }
  ledger_->freeEnded();
}

void HostChannel::setTimeout(std::chrono::milliseconds timeout) {
  communicator_.setTimeout(timeout);
  timeout_ = timeout;
}

}  // namespace wigwag::python
