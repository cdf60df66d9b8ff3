#include "python/backend/backend.h"

#include <unistd.h>
#include <wigwag/wigwag.h>

#include <algorithm>
#include <array>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "python/backend/interpreter.h"
#include "python/backend/require.h"
#include "python/backend/work.h"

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

// torch always passes a timeout. Its default counts as none, so that WIGWAG_TIMEOUT has its say.
wigwag::Options optionsFor(std::chrono::milliseconds timeout) {
  wigwag::Options options = wigwag::Options::fromEnvironment();
  if (timeout != kBackendDefaultTimeout) options.timeout = timeout;
  options.interruptCheck = checkSignals;
  return options;
}

// The groups that are open in this process.
template <class Group>
class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;  // groups may outlive static destructors
    return *registry;
  }

  void add(const std::shared_ptr<Group>& group) {
    const std::lock_guard lock(mutex_);
    std::erase_if(groups_, [](const auto& known) { return known.expired(); });
    groups_.push_back(group);
  }

  std::vector<std::weak_ptr<Group>> all() {
    const std::lock_guard lock(mutex_);
    return groups_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Group>> groups_;
};

}  // namespace

// What `shutdown` releases. A call shares it for as long as it runs.
struct Backend::Channels {
  Channels(Communicator communicator, StorePtr store, std::chrono::milliseconds timeout)
      : store(std::move(store)),
        host(std::move(communicator), timeout),
        cuda(makeCudaChannel(host)) {}

  // A forked child has none of the threads, and must leave the parent's connections and GPU alone.
  bool isInherited() const { return owner != getpid(); }

  template <class Action>
  void forEach(Action action) {
    if (cuda) action(*cuda);
    action(host);
  }

  CudaChannel& requireCuda() const {
    WIGWAG_REQUIRE(cuda, "this wigwag was built without CUDA. Put the CUDA Toolkit's nvcc on PATH ",
                   "and install wigwag again");
    return *cuda;
  }

  // A group that has failed has nothing left to deliver, and has thrown its error where it matters.
  void drainQuietly() {
    forEach([](Channel& channel) {
      try {
        channel.drain();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      }
    });
  }

  const pid_t owner = getpid();
  const StorePtr store;
  HostChannel host;
  const std::unique_ptr<CudaChannel> cuda;
};

c10::intrusive_ptr<Backend> Backend::create(const StorePtr& store, int rank, int size,
                                            std::chrono::milliseconds timeout) {
  const wigwag::Options options = optionsFor(timeout);
  return c10::make_intrusive<Backend>(
      Communicator(std::make_shared<TorchStore>(store), rank, size, options), store,
      options.timeout);
}

Backend::Backend(Communicator communicator, StorePtr store, std::chrono::milliseconds timeout)
    : c10d::Backend(communicator.rank(), communicator.size()),
      channels_(new Channels(std::move(communicator), std::move(store), timeout),
                [](Channels* channels) {
                  // The calls in flight may need the GIL for their callbacks.
                  if (!channels->isInherited()) withoutGil([channels] { delete channels; });
                }) {
  Registry<Channels>::instance().add(channels_);
  init();
}

Backend::~Backend() = default;

std::shared_ptr<Backend::Channels> Backend::channelsIfOpen() {
  const std::lock_guard lock(mutex_);
  return channels_;
}

std::shared_ptr<Backend::Channels> Backend::channels() {
  std::shared_ptr<Channels> open = channelsIfOpen();
  if (!open) throw ArgumentError("this process group has been destroyed");
  return open;
}

WorkPtr Backend::submit(Operation&& operation) {
  const std::shared_ptr<Channels> open = channels();
  operation.sequence = operation.isMessage() ? sequence_.load() : ++sequence_;
  if (operation.staging.device().is_cpu()) return coalesce(open->host.run(std::move(operation)));
  return coalesce(open->requireCuda().run(std::move(operation)));
}

// Operations start at once inside a coalescing block too, since none of them holds up another.
WorkPtr Backend::coalesce(WorkPtr work) {
  if (work) {
    const std::lock_guard lock(mutex_);
    if (coalesced_) coalesced_->push_back(work);
  }
  return work;
}

void Backend::startCoalescing() {
  if (const auto open = channels(); open->cuda) open->cuda->startBatch();
  std::optional<std::vector<WorkPtr>> abandoned(std::in_place);  // freed after the lock
  const std::lock_guard lock(mutex_);
  coalesced_.swap(abandoned);
}

WorkPtr Backend::endCoalescing() {
  std::optional<std::vector<WorkPtr>> works;
  {
    const std::lock_guard lock(mutex_);
    works.swap(coalesced_);
  }
  if (!works) throw ArgumentError("a coalescing block ended that had not started");
  if (const auto open = channels(); open->cuda) {
    if (WorkPtr batch = open->cuda->endBatch()) works->push_back(std::move(batch));
  }
  return works->size() == 1 ? works->front() : combineWorks(rank_, std::move(*works));
}

void Backend::finishCudaCollectives() {
  if (const auto open = channels(); open->cuda) open->cuda->finishCollectives();
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cuda()) channels()->requireCuda().connect(device);
}

void Backend::connectChosenDevices(std::optional<int> device, int deviceCount) {
  const std::shared_ptr<Channels> open = channels();
  // A rank on device 0 of several may not have chosen yet, unless another rank shows that they
  // have.
  std::array<bool, 3> any{!device || !open->cuda, deviceCount > 1, device.value_or(0) != 0};
  open->host.communicator().allreduce(std::span(any));
  const auto [anyWithoutCuda, anyHasChoice, anyHasChosen] = any;
  if (!device || anyWithoutCuda || (anyHasChoice && !anyHasChosen)) return;
  open->cuda->connect(at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(*device)));
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const StorePtr& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::find(ranks, rank_) == ranks.end()) return nullptr;
  const std::shared_ptr<Channels> open = channels();
  const auto timeout = options ? optionsFor(options->timeout).timeout : open->host.timeout();
  return c10::make_intrusive<Backend>(open->host.communicator().subgroup(ranks), store, timeout);
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const StorePtr& store,
                                                 const c10::intrusive_ptr<Options>& options,
                                                 const int& rank, const int& size) {
  return create(store, rank, size, options ? options->timeout : channels()->host.timeout());
}

// The ranks that stay meet anew through the store, so this also works once the group has failed.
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
  const auto store = c10::make_intrusive<c10d::PrefixStore>("shrunk", channels()->store);
  return merge(store, options, static_cast<int>(self - staying.begin()),
               static_cast<int>(staying.size()));
}

// A copy, because torch changes what it gets before it passes it to `split`.
c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName(), channels()->host.timeout());
  options->group_name = getGroupUid();
  options->group_desc = getGroupDesc();
  return options;
}

std::string Backend::recentCalls() { return channels()->host.communicator().recentCalls(); }

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  channels()->forEach([timeout](Channel& channel) { channel.setTimeout(timeout); });
}

c10d::ErrorType Backend::getError() {
  const std::shared_ptr<Channels> open = channels();
  try {
    open->forEach([](Channel& channel) { channel.check(); });
    return c10d::ErrorType::SUCCESS;
  } catch (const TimeoutError&) {
    return c10d::ErrorType::TIMEOUT;
  } catch (const Error&) {
    return c10d::ErrorType::COMM_ERROR;
  }
}

void Backend::waitForPendingWorks() {
  channels()->forEach([](Channel& channel) { channel.drain(); });
}

void Backend::abort() {
  if (const auto open = channelsIfOpen(); open && !open->isInherited()) {
    open->forEach([](Channel& channel) { channel.abort("its process group was aborted"); });
  }
}

void Backend::shutdown() {
  const std::shared_ptr<Channels> open = channelsIfOpen();
  // While this waits, `abort` can still reach the channels.
  if (open && !open->isInherited()) withoutGil([&open] { open->drainQuietly(); });
  const std::lock_guard lock(mutex_);
  channels_.reset();
}

void Backend::prepareForExit(const std::optional<std::string>& failure) {
  for (const auto& group : Registry<Channels>::instance().all()) {
    const std::shared_ptr<Channels> open = group.lock();
    if (!open || open->isInherited()) continue;
    open->forEach([&failure](Channel& channel) {
      if (failure && !channel.isIdle()) channel.abort(*failure);
    });
    open->drainQuietly();
  }
}

int Backend::checkedRank(std::int64_t rank, const char* role) const {
  WIGWAG_REQUIRE(rank >= 0 && rank < size_, "the ", role, " is ", rank,
                 ", but the group's ranks are 0 to ", size_ - 1);
  return static_cast<int>(rank);
}

}  // namespace wigwag::python
