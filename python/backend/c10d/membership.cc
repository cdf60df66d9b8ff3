// How a backend gets other members: split, merge, shrink, reconfigure, grow and join.

#include <c10/util/hash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>
#include <random>
#include <sstream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <variant>

#include "python/backend/c10d/backend.h"
#include "python/backend/c10d/work.h"
#include "python/backend/common.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python {
namespace {

std::string broadcastText(Communicator& group, std::string text) {
  std::array length{text.size()};
  setUpInPlace(group, Collective::kBroadcast, std::span(length));
  text.resize(length.front());
  setUpInPlace(group, Collective::kBroadcast, std::as_writable_bytes(std::span(text)));
  return text;
}

constexpr std::string_view kHandlePrefix = "wigwag:";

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
  const auto part = subgroup(store, ranks, options ? options->timeout : timeout_.load(), child);
  if (const std::optional<at::Device> device = ncclDevice())  // torch binds only a `new_group`
    part->eagerConnectSingleDevice(*device);
  return part;
}

c10::intrusive_ptr<Backend> Backend::subgroup(const StorePtr& store, const std::vector<int>& ranks,
                                              std::chrono::milliseconds timeout,
                                              const GroupIdentity& identity) {
  const auto form = [&] { return group()->host().communicator().subgroup(ranks); };
  return c10::make_intrusive<Backend>(settingUp(identity, form), store, timeout, identity);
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

// Handles sort by rank. The random part tells a process from the one that it replaces. In a
// part of a job, the global rank follows.
std::string Backend::makeHandle(int rank, const GroupIdentity& identity) {
  std::random_device random;
  std::ostringstream handle;
  handle << kHandlePrefix << std::setfill('0') << std::setw(10) << rank << ':' << std::hex
         << random() << '-' << random();
  if (!identity.globalRanks.empty()) handle << '@' << std::dec << identity.globalRankOf(rank);
  return handle.str();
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
  Communicator grown = open->host().communicator().grow(wrapStore(store), count);
  open->markFailureReported();
  try {
    settings = broadcastText(grown, settings);
  } catch (const Error&) {  // the old group is gone, so the new one's next call reports this
  }
  return {c10::make_intrusive<Backend>(std::move(grown), store, timeout_), std::move(settings)};
}

Backend::Grown Backend::join(const StorePtr& store, std::chrono::milliseconds timeout) {
  Communicator grown = Communicator::join(wrapStore(store), optionsFor(timeout));
  std::string settings = broadcastText(grown, {});
  return {c10::make_intrusive<Backend>(std::move(grown), store, timeout), std::move(settings)};
}

}  // namespace wigwag::python
