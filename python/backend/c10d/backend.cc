#include "python/backend/c10d/backend.h"

#include <c10/util/hash.h>
#include <wigwag/wigwag.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>
#include <numeric>
#include <random>
#include <sstream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <variant>

#include "python/backend/c10d/work.h"
#include "python/backend/common.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(Backend::StorePtr store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::optional<std::string> get(const std::string& key) override {
    if (!store_->check({key})) return std::nullopt;
    return store_->get_to_str(key);
  }

 private:
  const Backend::StorePtr store_;
};

// torch always passes a timeout. Its default counts as none, so that WIGWAG_TIMEOUT applies.
wigwag::Options optionsFor(std::chrono::milliseconds timeout) {
  wigwag::Options options = wigwag::Options::fromEnvironment();
  if (timeout != kBackendDefaultTimeout) options.timeout = timeout;
  options.interruptCheck = interpreter::checkForCtrlC;
  options.exactReceives = true;
  options.timeoutName = "timeout=";
  return options;
}

Communicator connectThrough(const Backend::StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout, const GroupIdentity& identity) {
  // The ranks may have added different callbacks so far. A group that is open needs its counts.
  if (TorchGroup::all().empty()) host::Callback::restartCounts();
  wigwag::Options options = optionsFor(timeout);
  options.globalRanks = identity.globalRanks;
  return settingUp(identity, [&] {
    return Communicator(std::make_shared<TorchStore>(store), rank, size, options);
  });
}

void setUpInPlace(Communicator& group, Collective collective, Buffer data) {
  group.runForSetUp({.collective = collective, .input = data, .output = data});
}

std::string broadcastText(Communicator& group, std::string text) {
  std::array length{text.size()};
  setUpInPlace(group, Collective::kBroadcast, std::span(length));
  text.resize(length.front());
  setUpInPlace(group, Collective::kBroadcast, std::as_writable_bytes(std::span(text)));
  return text;
}

constexpr std::string_view kHandlePrefix = "wigwag:";

// Handles sort by rank. The random part tells a process from the one that it replaces. In a
// part of a job, the global rank follows.
std::string makeHandle(int rank, const GroupIdentity& identity) {
  std::random_device random;
  std::ostringstream handle;
  handle << kHandlePrefix << std::setfill('0') << std::setw(10) << rank << ':' << std::hex
         << random() << '-' << random();
  if (!identity.globalRanks.empty()) handle << '@' << std::dec << identity.globalRankOf(rank);
  return handle.str();
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
// Empty unless each handle has one of its own.
std::vector<int> globalRanksOf(const std::vector<std::string>& handles) {
  std::vector<int> ranks;
  for (const std::string& handle : handles) {
    int rank = -1;
    std::from_chars(handle.data() + (handle.rfind('@') + 1), handle.data() + handle.size(), rank);
    if (rank < 0) return {};
    ranks.push_back(rank);
  }
  return std::set(ranks.begin(), ranks.end()).size() == ranks.size() ? ranks : std::vector<int>();
}
#endif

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

// An idle group is not aborted, since a peer may still be in the last call that this rank finished.
void Backend::leave() {
  const std::shared_ptr<TorchGroup> open = groupIfOpen();
  if (!open) return;
  bool isIdle = true;
  open->forEachDevice([&isIdle](DeviceBackend& backend) { isIdle = isIdle && backend.isIdle(); });
  if (!isIdle) open->abort("its process group was reconfigured");
  interpreter::withoutGil([&open] { open->drain(); });
  open->host().errors().ignore();
  open->markFailureReported();
  const MutexLock lock(mutex_);
  group_.reset();
}

std::shared_ptr<TorchGroup> Backend::groupIfOpen() {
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

void Backend::startCoalescing() {
  if (const auto open = group(); open->cuda()) open->cuda()->startBatch();
  std::optional<std::vector<WorkPtr>> abandoned(std::in_place);  // freed after the lock
  const MutexLock lock(mutex_);
  coalesced_.swap(abandoned);
}

WorkPtr Backend::endCoalescing() {
  std::optional<std::vector<WorkPtr>> works;
  {
    const MutexLock lock(mutex_);
    works.swap(coalesced_);
  }
  if (!works) throw ArgumentError("a coalescing block ended that had not started");
  if (const auto open = group(); open->cuda()) {
    if (WorkPtr batch = open->cuda()->endBatch()) works->push_back(std::move(batch));
  }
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
  if (const auto open = groupIfOpen(); open && device.is_cuda())
    open->requireCuda().connect(device);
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

c10::intrusive_ptr<c10d::Backend> Backend::split(const StorePtr& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::find(ranks, rank_) == ranks.end()) return nullptr;
  const GroupIdentity parent = identity();
  GroupIdentity child;
  for (const int rank : ranks)
    child.globalRanks.push_back(parent.globalRankOf(checkedRank(rank, "rank of a member")));
  if (options && !parent.name.empty()) child.name = options->group_name;
  if (options) child.description = options->group_desc;
  return subgroup(store, ranks, options ? options->timeout : timeout_.load(), child);
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const StorePtr& store,
                                                 const c10::intrusive_ptr<Options>& options,
                                                 const int& rank, const int& size) {
  return create(store, rank, size, options ? options->timeout : timeout_.load(), {});
}

// The ranks that stay connect anew through the store, so this also works once the group has failed.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded,
                                                  int /*flags*/,
                                                  const c10::intrusive_ptr<Options>& options) {
  std::vector<int> staying;
  for (const std::int64_t rank : excluded) checkedRank(rank, "excluded rank");
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::find(excluded, rank) == excluded.end()) staying.push_back(rank);
  }
  const auto self = std::ranges::find(staying, rank_);
  WIGWAG_REQUIRE(self != staying.end(), "an excluded rank takes no part in shrinking its group");
  const auto store = c10::make_intrusive<c10d::PrefixStore>("shrunk", store_);
  GroupIdentity shrunk = identity();
  if (!shrunk.name.empty()) shrunk.name += ":shrunk";
  if (!shrunk.globalRanks.empty()) {  // a whole job is numbered anew
    for (int& rank : staying) rank = shrunk.globalRankOf(rank);
    shrunk.globalRanks = staying;
  }
  return create(store, static_cast<int>(self - staying.begin()), static_cast<int>(staying.size()),
                options ? options->timeout : timeout_.load(), shrunk);
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
// The rank leaves its old group first, which ends the waits of peers that are to join the new one.
WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& options) {
  WIGWAG_REQUIRE(!interpreter::isInCallback(),
                 "a future's callback cannot reconfigure a process group, since that ",
                 "waits for the callbacks of its calls");
  {
    const MutexLock lock(mutex_);
    WIGWAG_REQUIRE(!isDestroyed_, "this process group has been destroyed");
  }
  std::vector<std::string> handles;
  std::visit([&](const auto& given) { handles.assign(given.begin(), given.end()); },
             options.handles);
  if (!std::holds_alternative<std::vector<std::string>>(options.handles))
    std::ranges::sort(handles);
  std::set<std::string_view> seen;
  for (const std::string& handle : handles) {
    WIGWAG_REQUIRE(handle.starts_with(kHandlePrefix), "reconfigure got \"", handle,
                   "\", which is not the handle of a wigwag group");
    WIGWAG_REQUIRE(seen.insert(handle).second, "reconfigure got the handle ", handle, " twice");
  }
  const auto self = std::ranges::find(handles, handle_);
  WIGWAG_REQUIRE(self != handles.end(), "reconfigure must get this rank's own handle, ", handle_,
                 ". A rank that is left out takes no part");
  WIGWAG_REQUIRE(!usedUuids_.contains(options.uuid), "the uuid ", options.uuid,
                 " was already used by this group. Give each reconfigure a new one");
  const std::chrono::milliseconds timeout = options.timeout.value_or(timeout_);
  WIGWAG_REQUIRE(timeout.count() > 0, "the timeout of reconfigure must be positive");

  // Only ranks that were given the same handles can meet.
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      c10::str("reconfigure/", options.uuid, "/", c10::sha1(c10::Join(",", handles)).str()),
      store_);
  GroupIdentity next = identity();
  next.globalRanks = globalRanksOf(handles);
  leave();
  interpreter::withoutGil([&] {
    const interpreter::WaitScope waiting;
    Communicator communicator = connectThrough(store, static_cast<int>(self - handles.begin()),
                                               static_cast<int>(handles.size()), timeout, next);
    rank_ = communicator.rank();
    size_ = communicator.size();
    setIdentity(next);
    attach(std::move(communicator));
  });
  usedUuids_.insert(options.uuid);
  return finishedWork(rank_, c10d::OpType::UNKNOWN, {});
}
#endif

// A rank that is lost during the exchange may fail it on some ranks only. Those shrink again here
// and the others after their next call, so ranks are told apart by numbers that never change.
Backend::Shrunk Backend::shrinkToSurvivors() {
  const std::shared_ptr<TorchGroup> open = group();
  for (const std::shared_ptr<TorchGroup>& any : TorchGroup::all()) {
    any->abort("it called shrink");
    any->markFailureReported();
  }
  interpreter::ErrorLog::ignoreAll();
  cuda::ignoreCudaFailures();
  Communicator survivors = open->host().communicator().shrink();
  const std::uint64_t finished = survivors.finishedBeforeShrink();
  std::vector<int> originalRanks;
  for (;;) {
    try {
      originalRanks.resize(survivors.size());
      survivors.runForSetUp({.collective = Collective::kAllgather,
                             .input = std::span(originalRanks_).subspan(rank_, 1),
                             .output = std::span(originalRanks)});
      break;
    } catch (const Error&) {
      survivors = survivors.shrink();
    }
  }
  // The replays of a graph that were still queued have failed since the start of this function.
  for (const std::shared_ptr<TorchGroup>& any : TorchGroup::all()) any->drainCuda();
  cuda::ignoreCudaFailures();

  std::vector<int> lost;
  for (int rank = 0; rank < size_; ++rank) {
    if (!std::ranges::binary_search(originalRanks, originalRanks_[rank])) lost.push_back(rank);
  }
  auto next = c10::make_intrusive<Backend>(std::move(survivors), store_, timeout_);
  next->originalRanks_ = std::move(originalRanks);
  next->finishedBeforeShrink_ = finished;
  return {std::move(next), std::move(lost)};
}

// The caller destroys torch's groups afterwards, so whatever would make that fail is raised first.
Backend::Grown Backend::grow(const StorePtr& store, int count, std::string settings) {
  WIGWAG_REQUIRE(!interpreter::isInCallback(),
                 "a future's callback cannot grow a process group, since that ",
                 "waits for the callbacks of its calls");
  const std::shared_ptr<TorchGroup> open = group();
  for (const std::shared_ptr<TorchGroup>& any : TorchGroup::all()) {
    any->drain();
    if (const std::exception_ptr error = any->unseenError()) std::rethrow_exception(error);
  }
  Communicator grown = open->host().communicator().grow(std::make_shared<TorchStore>(store), count);
  open->markFailureReported();
  try {
    settings = broadcastText(grown, settings);
  } catch (const Error&) {  // the old group is gone, so the new one's next call reports this
  }
  return {c10::make_intrusive<Backend>(std::move(grown), store, timeout_), std::move(settings)};
}

Backend::Grown Backend::join(const StorePtr& store, std::chrono::milliseconds timeout) {
  Communicator grown = Communicator::join(std::make_shared<TorchStore>(store), optionsFor(timeout));
  std::string settings = broadcastText(grown, {});
  return {c10::make_intrusive<Backend>(std::move(grown), store, timeout), std::move(settings)};
}

std::uint64_t Backend::finishedCalls() { return group()->host().communicator().finishedCalls(); }

c10::intrusive_ptr<Backend> Backend::subgroup(const StorePtr& store, const std::vector<int>& ranks,
                                              std::chrono::milliseconds timeout,
                                              const GroupIdentity& identity) {
  const auto form = [&] { return group()->host().communicator().subgroup(ranks); };
  return c10::make_intrusive<Backend>(settingUp(identity, form), store, timeout, identity);
}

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
