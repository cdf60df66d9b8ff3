#include "gloo_cuda/nccl/nccl_communicator.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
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

  // Both communicators have the same network thread, and so its error.
  bool isBusy() WIGWAG_REQUIRES(mutex) {
    Result state = Result::kSuccess;
    if (control != nullptr) note(api.commGetAsyncError(control, &state));
    note(state);
    return state == Result::kInProgress;
  }

  void note(Result result) WIGWAG_REQUIRES(mutex) {
    if (result == Result::kSuccess || result == Result::kInProgress || !error.empty()) return;
    const std::string_view detail = api.getLastError(nullptr);
    error = fmt::format("{}{}{}", api.getErrorString(result), detail.empty() ? "" : ": ", detail);
  }

  // NCCL returns to the thread's device after a call, which must not mean a new context on GPU 0.
  void inBackground(void (State::*work)()) {
    ++threads;
    os::startThread("wigwag-nccl", [self = shared_from_this(), work] {
      try {
        self->scope([&] { (*self.*work)(); });
      } catch (const Error&) {
        // The device is lost, and the communicators with it.
      }
      --self->threads;
    }).detach();
  }

  void abortControl() {
    MutexLock lock(mutex);
    Comm* const aborted = std::exchange(control, nullptr);
    lock.unlock();
    if (aborted != nullptr) api.commAbort(aborted);
  }

  // Unlike an abort, a destroy lets the network thread finish what it is still sending.
  void end() {
    waitUntil([this] { return threads == 1; });
    MutexLock lock(mutex);
    Comm* const sound = isConnected && error.empty() ? std::exchange(control, nullptr) : nullptr;
    lock.unlock();
    if (sound != nullptr) {
      api.commDestroy(data);
      api.commDestroy(sound);
      return;
    }
    abortControl();
    if (data != nullptr) api.commAbort(data);
  }

  const NcclApi& api;
  const devices::DeviceScope scope;
  Comm* data =
      nullptr;  // NCCL's own thread sets it, before the control communicator is ready again
  std::atomic<int> threads = 0;
  std::atomic<bool> isAborted = false;
  std::atomic<bool> hasFailedToLaunch = false;

  Mutex mutex;  // held for every call of NCCL on `control`
  Comm* control WIGWAG_GUARDED_BY(mutex) = nullptr;
  std::string error WIGWAG_GUARDED_BY(mutex);
  bool isConnected WIGWAG_GUARDED_BY(mutex) = false;
};

NcclCommunicator::NcclCommunicator(const NcclApi& api, devices::DeviceScope scope)
    : state_(std::make_shared<State>(api, std::move(scope))) {}

// It frees GPU memory, and so must wait for a quiet moment.
NcclCommunicator::~NcclCommunicator() {
  runtime::Reclaimer::free([state = state_] { state->inBackground(&State::end); });
  waitUntil([this] { return state_->threads == 0; }, Clock::now() + timing::kGpuNcclEndTimeout);
}

std::unique_ptr<NcclCommunicator> NcclCommunicator::form(Communicator& ranks,
                                                         devices::Device& device,
                                                         const std::string& barred,
                                                         Refusal& refusal) {
  std::unique_ptr<NcclCommunicator> nccl;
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
    return WireWriter().putString("").put(id).bytes();
  });
  for (refusal.rank = 0; refusal.rank < ranks.size(); ++refusal.rank) {
    refusal.reason = WireReader(offers[refusal.rank]).getString();
    if (!refusal.reason.empty()) return nullptr;
  }
  WireReader first(offers[0]);
  first.getString();
  const auto id = first.get<UniqueId>();

  State& state = *nccl->state_;
  Config ofControl{.blocking = 0, .splitShare = 1};
  Config ofData{.blocking = 1};
  const auto succeedsOnAll = [&](const std::function<Result(Comm * &control)>& start) {
    state.scope([&] {
      const MutexLock lock(state.mutex);
      state.note(start(state.control));
    });
    return nccl->allSucceed(
        ranks,
        [&] {
          const MutexLock lock(state.mutex);
          return !state.isBusy();
        },
        refusal);
  };
  const bool isUp =
      succeedsOnAll([&](Comm*& control) {
        return state.api.commInitRankConfig(&control, ranks.size(), id, ranks.rank(), &ofControl);
      }) &&
      succeedsOnAll([&](Comm*& control) {
        return state.api.commSplit(control, 0, ranks.rank(), &state.data, &ofData);
      }) &&
      nccl->sendFirstBytes(ranks, device, refusal);
  if (!isUp) return nullptr;
  const MutexLock lock(state.mutex);
  state.isConnected = true;
  return nccl;
}

// NCCL's set-up does not try the network. This also connects what most calls need: the ring, and
// the algorithm for small reductions.
bool NcclCommunicator::sendFirstBytes(Communicator& ranks, devices::Device& device,
                                      Refusal& refusal) {
  std::shared_ptr<devices::Stream> stream;
  devices::Memory bytes;
  group::onAllRanks(ranks, [&] {
    stream = device.makeStream();
    bytes = device.allocate(2);
    return std::string();
  });
  std::atomic<bool> isLaunched = false;
  std::thread launcher = os::startThread("wigwag-nccl", [&] {
    state_->scope([&] {
      isLaunched = launch(*stream, [&](Group& group) {
        group.add(&NcclApi::allReduce, bytes.get(), bytes.get(), 1, Type::kUInt8, Operation::kMax);
        group.add(&NcclApi::broadcast, bytes.get() + 1, bytes.get() + 1, 1, Type::kUInt8, 0);
      });
    });
  });
  bool haveArrived = false;
  const std::shared_ptr<void> atEnd(nullptr, [&](void*) {
    if (!haveArrived) abort();
    launcher.join();
  });
  haveArrived = allSucceed(ranks, [&] { return isLaunched && device.isIdle(*stream); }, refusal);
  return haveArrived;
}

// The ranks vote as they wait, since NCCL does not end one rank's set-up when another's fails.
bool NcclCommunicator::allSucceed(Communicator& ranks, const std::function<bool()>& isDone,
                                  Refusal& refusal) {
  constexpr int kFailed = 0;
  constexpr int kWaiting = 1;
  constexpr int kDone = 2;
  const Deadline deadline = deadlineAfter(communicator::Group::of(ranks).options().linkTimeout);
  for (std::array least{kWaiting}; least[0] != kFailed;) {
    const bool isOver = waitUntil([&] { return isDone() || !error().empty(); },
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

bool NcclCommunicator::launch(devices::Stream stream, const std::function<void(Group&)>& enqueue) {
  State& state = *state_;
  if (state.isAborted || state.hasFailedToLaunch) return false;
  Group group{state.api, state.data, stream};
  group.keep(state.api.groupStart());
  enqueue(group);
  group.keep(state.api.groupEnd());
  // NCCL_COMM_BLOCKING=0 overrides what was asked for.
  const auto isOver = [&] {
    state.api.commGetAsyncError(state.data, &group.result);
    return group.result != Result::kInProgress;
  };
  if (group.result == Result::kInProgress) waitUntil(isOver);
  if (group.result == Result::kSuccess) return true;
  const MutexLock lock(state.mutex);
  state.note(group.result);
  state.hasFailedToLaunch = true;
  return false;
}

std::string NcclCommunicator::error() {
  const MutexLock lock(state_->mutex);
  state_->isBusy();
  return state_->error;
}

bool NcclCommunicator::hasFailedToLaunch() const { return state_->hasFailedToLaunch; }

void NcclCommunicator::abort() {
  if (!state_->isAborted.exchange(true)) state_->inBackground(&State::abortControl);
}

}  // namespace wigwag::detail::gpu::nccl
