#include "python/backend/c10d/backend.h"

#include <wigwag/wigwag.h>

#include <array>
#include <numeric>
#include <utility>

#include "python/backend/c10d/work.h"
#include "python/backend/common.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python {
namespace {

thread_local bool mayBatchUseNccl = true;

}  // namespace

c10::intrusive_ptr<Backend> Backend::create(const StorePtr& store, int rank, int size,
                                            std::chrono::milliseconds timeout,
                                            const GroupIdentity& identity) {
  return c10::make_intrusive<Backend>(connectThrough(store, rank, size, timeout, identity), store,
                                      timeout, identity);
}

Backend::Backend(Communicator communicator, StorePtr store, std::chrono::milliseconds timeout,
                 const GroupIdentity& identity)
    : Backend(std::move(store), communicator.rank(), communicator.size(), timeout, identity) {
  attach(std::move(communicator));
}

Backend::Backend(StorePtr store, int rank, int size, std::chrono::milliseconds timeout,
                 const GroupIdentity& identity)
    : c10d::Backend(rank, size),
      store_(std::move(store)),
      handle_(makeHandle(rank, identity)),
      timeout_(optionsFor(timeout).timeout) {
  init();
  setIdentity(identity);
}

void Backend::setIdentity(const GroupIdentity& identity) {
  recorder_.identify(identity, rank_, size_);
  if (const auto open = groupIfOpen()) open->host().communicator().setName(identity.displayName());
  const MutexLock lock(mutex_);
  identity_ = identity;
}

GroupIdentity Backend::identity() {
  const MutexLock lock(mutex_);
  return identity_;
}

void Backend::attach(Communicator communicator) {
  communicator.setName(identity().displayName());
  sequence_ = 0;
  finishedBeforeShrink_.reset();
  originalRanks_.resize(size_);
  std::iota(originalRanks_.begin(), originalRanks_.end(), 0);
  std::shared_ptr<TorchGroup> open = TorchGroup::open(std::move(communicator), timeout_);
  const MutexLock lock(mutex_);
  group_.swap(open);
}

std::shared_ptr<TorchGroup> Backend::groupIfOpen() const {
  const MutexLock lock(mutex_);
  return group_;
}

std::shared_ptr<TorchGroup> Backend::group() {
  const MutexLock lock(mutex_);
  WIGWAG_REQUIRE(!isDestroyed_, "this process group has been destroyed");
  WIGWAG_REQUIRE(group_, "this process group is not connected until a reconfigure has succeeded");
  return group_;
}

// `shrink_group`, and older versions of torch, describe a group only once it has been made.
RecordedCall Backend::record(const CallSummary& summary, bool isMessage, std::uint64_t sequence) {
  std::call_once(firstCall_, [this] {
    const GroupIdentity known = identity();
    if (!known.name.empty() && !getGroupDesc().empty())
      setIdentity({getGroupUid(), getGroupDesc(), known.globalRanks});
  });
  return recorder_.begin(summary, isMessage, sequence, timeout_);
}

WorkPtr Backend::submit(TorchOp&& operation, const CallSummary& summary) {
  const interpreter::WaitScope waiting;
  const std::shared_ptr<TorchGroup> open = group();
  operation.sequence = operation.isMessage() ? sequence_.load() : ++sequence_;
  return coalesce(interpreter::throwingForTorch([&] {
    cuda::throwCudaFailure();
    const std::shared_ptr<host::Callback>& caller = host::Callback::current();
    if (caller && caller->unreadError) std::rethrow_exception(caller->unreadError);
    operation.separateBuffers(rank_);
    const bool isOnCpu = operation.staging.device().is_cpu();
    // The host does not see a graph's replays.
    const bool isCaptured = !isOnCpu && cuda::isCapturingGraph();
    operation.recorded =
        record(isCaptured ? CallSummary() : summary, operation.isMessage(), operation.sequence);
    if (isOnCpu) return open->host().run(std::move(operation));
    return open->requireCuda().run(std::move(operation));
  }));
}

// Operations start at once inside a coalescing block too, since none of them holds up another.
WorkPtr Backend::coalesce(WorkPtr work) {
  if (work) {
    const MutexLock lock(mutex_);
    if (coalesced_) coalesced_->push_back(work);
  }
  return work;
}

// torch leaves a coalescing block open if it gets an exception inside, and from then on holds back
// the group's collectives. So there a message's error waits for the end of the block.
WorkPtr Backend::submitMessage(const std::function<WorkPtr()>& submit) try {
  {
    const MutexLock lock(mutex_);
    if (coalescedError_ && coalescer_ == std::this_thread::get_id()) return nullptr;
  }
  return submit();
} catch (...) {
  const MutexLock lock(mutex_);
  if (!coalesced_ || coalescer_ != std::this_thread::get_id()) throw;
  if (!coalescedError_) coalescedError_ = std::current_exception();
  return nullptr;
}

void Backend::noteBatch(bool hasUntaggedCudaMessage) { mayBatchUseNccl = hasUntaggedCudaMessage; }

bool Backend::supportsCoalescing() const {
  return cuda::isCapturingGraph() || (mayBatchUseNccl && ncclDevice());
}

std::optional<at::Device> Backend::ncclDevice() const {
  const std::shared_ptr<TorchGroup> open = groupIfOpen();
  return open && open->cuda() ? open->cuda()->ncclDevice() : std::nullopt;
}

void Backend::startCoalescing() {
  if (const auto open = group(); open->cuda()) open->cuda()->startBatch();
  std::optional<std::vector<WorkPtr>> abandoned(std::in_place);  // freed after the lock
  const MutexLock lock(mutex_);
  coalesced_.swap(abandoned);
  coalescer_ = std::this_thread::get_id();
  coalescedError_ = nullptr;
}

WorkPtr Backend::endCoalescing() {
  std::optional<std::vector<WorkPtr>> works;
  std::exception_ptr error;
  {
    const MutexLock lock(mutex_);
    works.swap(coalesced_);
    error = std::exchange(coalescedError_, nullptr);
  }
  if (!works) throw ArgumentError("a coalescing block ended that had not started");
  if (const auto open = group(); open->cuda()) {
    if (error) open->cuda()->dropBatch();
    const interpreter::WaitScope waiting;
    if (WorkPtr batch = interpreter::throwingForTorch([&] { return open->cuda()->endBatch(); }))
      works->push_back(std::move(batch));
  }
  if (error) std::rethrow_exception(error);
  return works->size() == 1 ? works->front() : combineWorks(rank_, std::move(*works));
}

void Backend::finishCudaCollectives(std::chrono::milliseconds timeout) {
  const std::shared_ptr<TorchGroup> open = group();
  if (!open->cuda()) return;
  interpreter::throwingForTorch([&] {
    open->cuda()->finishCollectives(timeout);
    cuda::throwCudaFailure();
    open->cuda()->check();
  });
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (const auto open = groupIfOpen(); open && device.is_cuda()) open->requireCuda().bind(device);
}

void Backend::connectChosenDevices(std::optional<int> device, int deviceCount) {
  const std::shared_ptr<TorchGroup> open = group();
  // A rank on device 0 of several may not have chosen yet. Any rank on another shows that all have.
  std::array<bool, 3> any{!device || !open->cuda(), deviceCount > 1, device.value_or(0) != 0};
  setUpInPlace(open->host().communicator(), Collective::kAllreduce, std::span(any));
  const auto [anyWithoutCuda, anyHasChoice, anyHasChosen] = any;
  if (!device || anyWithoutCuda || (anyHasChoice && !anyHasChosen)) return;
  open->cuda()->connect(at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(*device)));
}

std::uint64_t Backend::finishedCalls() { return group()->host().communicator().finishedCalls(); }

// A copy, because torch changes what it gets before it passes it to `split`.
c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName(), timeout_);
  options->group_name = getGroupUid();
  options->group_desc = getGroupDesc();
  return options;
}

std::string Backend::recentCalls() { return group()->host().communicator().recentCalls(); }

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  if (const auto open = groupIfOpen())
    open->forEachDevice([timeout](DeviceBackend& backend) { backend.setTimeout(timeout); });
  timeout_ = timeout;
}

c10d::ErrorType Backend::getError() {
  const std::shared_ptr<TorchGroup> open = groupIfOpen();
  if (!open) return c10d::ErrorType::COMM_ERROR;
  try {
    open->forEachDevice([](DeviceBackend& backend) { backend.check(); });
    return c10d::ErrorType::SUCCESS;
  } catch (const TimeoutError&) {
    return c10d::ErrorType::TIMEOUT;
  } catch (const Error&) {
    return c10d::ErrorType::COMM_ERROR;
  }
}

void Backend::waitForPendingWorks() {
  group()->forEachDevice([](DeviceBackend& backend) {
    backend.drain();
    cuda::throwCudaFailure();
  });
}

void Backend::abort() {
  const std::shared_ptr<TorchGroup> open = groupIfOpen();
  if (!open) return;
  open->abort("its process group was aborted");
  open->markFailureReported();  // a peer's abort may have come first
}

void Backend::shutdown() {
  WIGWAG_REQUIRE(!interpreter::isInCallback(),
                 "a future's callback cannot destroy a process group, since that ",
                 "waits for the callbacks of its calls");
  const std::shared_ptr<TorchGroup> open = groupIfOpen();
  // While this waits, `abort` can still reach the group.
  if (open) interpreter::withoutGil([&open] { open->drain(); });
  {
    const MutexLock lock(mutex_);
    group_.reset();
    isDestroyed_ = true;
  }
  if (!open) return;
  if (const std::exception_ptr error = open->unseenError()) std::rethrow_exception(error);
}

int Backend::checkedRank(std::int64_t rank, const char* role) const {
  WIGWAG_REQUIRE(rank >= 0 && rank < size_, "the ", role, " is ", rank,
                 ", but the group's ranks are 0 to ", size_ - 1);
  return static_cast<int>(rank);
}

}  // namespace wigwag::python
