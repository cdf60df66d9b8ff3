#include "gloo_cuda/nccl/nccl_communicator.h"

#include <fmt/core.h>
#include <wigwag/cuda/runtime.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "communicator/group.h"
#include "core/mutex.h"
#include "core/os/system.h"
#include "core/wait.h"
#include "core/wire.h"
#include "gloo_cuda/group/exchange.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu::nccl {

struct NcclCommunicator::State : std::enable_shared_from_this<State> {
  State(const NcclApi& loaded, devices::DeviceScope ofDevice)
      : api(loaded), scope(std::move(ofDevice)) {}

  Result poll() WIGWAG_REQUIRES(mutex) {
    Result state = Result::kSuccess;
    note(api.commGetAsyncError(comm, &state));
    return note(state);
  }

  Result note(Result result) WIGWAG_REQUIRES(mutex) {
    if (result == Result::kSuccess || result == Result::kInProgress || !error.empty())
      return result;
    const std::string_view detail = api.getLastError(nullptr);
    error = fmt::format("{}{}{}", api.getErrorString(result), detail.empty() ? "" : ": ", detail);
    return result;
  }

  // NCCL returns to the thread's device after a call, which must not mean a new context on GPU 0.
  void inBackground(void (State::*work)()) {
    ++threads;
    os::startThread("wigwag-nccl-end", [self = shared_from_this(), work] {
      try {
        self->scope([&] { (*self.*work)(); });
      } catch (const Error&) {
        // The device is lost, and the communicator with it.
      }
      --self->threads;
    }).detach();
  }

  // NCCL lets its kernels wait again once a revoke is complete, so a graph needs the abort at once.
  void revoke() {
    MutexLock lock(mutex);
    if (comm == nullptr) return;
    api.commRevoke(comm, 0);
    isRevoked = true;
    const bool mustAbort = isInGraph;
    lock.unlock();
    waitUntil([this] {
      const MutexLock again(mutex);
      return poll() != Result::kInProgress;
    });
    if (mustAbort) end();
  }

  void end() {
    MutexLock lock(mutex);
    Comm* const ending = std::exchange(comm, nullptr);
    const bool isSound = isConnected && error.empty() && !isRevoked;
    lock.unlock();
    if (ending != nullptr) isSound ? api.commDestroy(ending) : api.commAbort(ending);
  }

  void endAfterRevoke() {
    waitUntil([this] { return threads == 1; });
    end();
  }

  const NcclApi& api;
  const devices::DeviceScope scope;
  std::atomic<int> threads = 0;
  std::atomic<bool> hasFailedToLaunch = false;

  Mutex mutex;  // held for every call of NCCL on `comm`
  Comm* comm WIGWAG_GUARDED_BY(mutex) = nullptr;
  std::string error WIGWAG_GUARDED_BY(mutex);
  bool isConnected WIGWAG_GUARDED_BY(mutex) = false;
  bool isInGraph WIGWAG_GUARDED_BY(mutex) = false;
  bool isRevoked WIGWAG_GUARDED_BY(mutex) = false;
};

NcclCommunicator::NcclCommunicator(const NcclApi& api, devices::DeviceScope scope)
    : state_(std::make_shared<State>(api, std::move(scope))) {}

// It frees GPU memory, and so must wait for a quiet moment.
NcclCommunicator::~NcclCommunicator() {
  runtime::Reclaimer::free([state = state_] { state->inBackground(&State::endAfterRevoke); });
  waitUntil([this] { return state_->threads == 0; }, Clock::now() + timing::kGpuNcclEndTimeout);
}

std::unique_ptr<NcclCommunicator> NcclCommunicator::form(Communicator& ranks,
                                                         devices::Device& device,
                                                         const std::string& barred,
                                                         Refusal& refusal) {
  std::unique_ptr<NcclCommunicator> nccl;
  std::shared_ptr<devices::Stream> stream;
  devices::Memory bytes;
  const std::vector<std::string> offers = group::onAllRanks(ranks, [&] {
    UniqueId id;
    try {
      if (!barred.empty()) throw SetupError(barred);
      nccl = std::make_unique<NcclCommunicator>(device.loadNccl(), device.scope());
      State& state = *nccl->state_;
      const MutexLock lock(state.mutex);
      if (ranks.rank() == 0) state.note(state.api.getUniqueId(&id));
      if (!state.error.empty()) throw SetupError(state.error);
    } catch (const SetupError& error) {
      return WireWriter().putString(error.what()).bytes();
    }
    stream = device.makeStream();
    bytes = device.allocate(2);
    return WireWriter().putString("").put(id).bytes();
  });
  for (refusal.rank = 0; refusal.rank < ranks.size(); ++refusal.rank) {
    refusal.reason = WireReader(offers[refusal.rank]).getString();
    if (!refusal.reason.empty()) return nullptr;
  }

  State& state = *nccl->state_;
  WireReader first(offers[0]);
  first.getString();
  state.scope([&] {
    Config config;
    const MutexLock lock(state.mutex);
    state.note(state.api.commInitRankConfig(&state.comm, ranks.size(), first.get<UniqueId>(),
                                            ranks.rank(), &config));
  });
  if (!nccl->allSucceed(ranks, [] { return true; }, refusal)) return nullptr;
  state.scope([&] {
    const MutexLock lock(state.mutex);
    Group group{state.api, state.comm, *stream};
    group.keep(state.api.groupStart());
    group.add(&NcclApi::allReduce, bytes.get(), bytes.get(), 1, Type::kUInt8, Operation::kMax);
    group.add(&NcclApi::broadcast, bytes.get() + 1, bytes.get() + 1, 1, Type::kUInt8, 0);
    state.note(group.result);
    state.note(state.api.groupEnd());
  });
  // Its kernel may be waiting, and no memory can be freed until that has ended.
  try {
    if (!nccl->allSucceed(ranks, [&] { return device.isIdle(*stream); }, refusal)) {
      nccl->revoke();
      return nullptr;
    }
  } catch (...) {
    nccl->revoke();
    throw;
  }
  const MutexLock lock(state.mutex);
  state.isConnected = true;
  return nccl;
}

// The ranks vote as they wait, since NCCL does not end one rank's set-up when another's fails.
bool NcclCommunicator::allSucceed(Communicator& ranks, const std::function<bool()>& isDone,
                                  Refusal& refusal) {
  enum Vote : int { kFailed, kWaiting, kDone };  // NOLINT(performance-enum-size): it is reduced
  const Options& options = communicator::Group::of(ranks).options();
  const Deadline deadline = deadlineAfter(std::min(options.linkTimeout, options.timeout));
  for (std::array<int, 1> least{kWaiting}; least[0] != kFailed;) {
    const bool isOver =
        waitUntil([&] { return outcome().has_value() && (!error().empty() || isDone()); },
                  Clock::now() + timing::kGpuNcclSetUpInterval);
    least[0] = isOver                    ? (error().empty() ? kDone : kFailed)
               : Clock::now() < deadline ? kWaiting
                                         : kFailed;
    ranks.runForSetUp({.collective = Collective::kAllreduce,
                       .input = std::span(least),
                       .output = std::span(least),
                       .reduction = ReduceOp::kMin});
    if (least[0] == kDone) return true;
  }
  const std::vector<std::string> errors = group::onAllRanks(ranks, [this] { return error(); });
  const auto first = std::ranges::find_if_not(errors, &std::string::empty);
  refusal = first != errors.end()
                ? Refusal{static_cast<int>(first - errors.begin()), "its set-up failed: " + *first}
                : Refusal{0, "its set-up did not end within WIGWAG_LINK_TIMEOUT"};
  return false;
}

// Whether the latest call has succeeded. Nothing while it is under way.
std::optional<bool> NcclCommunicator::outcome() {
  State& state = *state_;
  const MutexLock lock(state.mutex);
  if (state.comm == nullptr || state.isRevoked) return false;
  if (state.poll() == Result::kInProgress) return std::nullopt;
  return state.error.empty();
}

bool NcclCommunicator::launch(devices::Stream stream, bool isCaptured,
                              const std::function<void(Group&)>& enqueue,
                              const std::function<void()>& whileWaiting) {
  State& state = *state_;
  std::unique_lock shared(CudaShared::getMutex());
  {
    const MutexLock lock(state.mutex);
    if (!state.isRevoked && state.error.empty()) {
      state.isInGraph = state.isInGraph || isCaptured;
      Group group{state.api, state.comm, stream};
      group.keep(state.api.groupStart());
      enqueue(group);
      state.note(group.result);
      state.note(state.api.groupEnd());
    }
  }
  // A launch that lasts is waiting for the peers or for the stream, and must not hold up other
  // threads.
  std::optional<bool> isLaunched;
  waitUntil([&] { return (isLaunched = outcome()).has_value(); }, Clock::now());
  shared.unlock();
  for (Waiter waiter(Deadline::max(), whileWaiting); !isLaunched; isLaunched = outcome())
    waiter.pause();
  if (!*isLaunched) state.hasFailedToLaunch = true;
  return *isLaunched;
}

std::string NcclCommunicator::error() {
  State& state = *state_;
  const MutexLock lock(state.mutex);
  if (state.comm != nullptr && !state.isRevoked) state.poll();
  return state.error;
}

bool NcclCommunicator::hasFailedToLaunch() const { return state_->hasFailedToLaunch; }

void NcclCommunicator::revoke() { state_->inBackground(&State::revoke); }

}  // namespace wigwag::detail::gpu::nccl
