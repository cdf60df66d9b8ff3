#include "python/binding/open_communicator.h"

#include <wigwag/error.h>

#include <algorithm>
#include <string>
#include <utility>

#include "core/timing.h"
#include "python/library/exit_status.h"
#include "python/library/text.h"

namespace wigwag::binding {
namespace {

// Guarded by the GIL. Never destroyed, since daemon threads outlive static destructors.
std::vector<std::weak_ptr<OpenCommunicator>>& allOpen() {
  static auto* const all = new std::vector<std::weak_ptr<OpenCommunicator>>;
  return *all;
}

bool hasExitBegun = false;  // guarded by the GIL

// Python drops the variables of a `sys.exit`'s callers before it runs any exit handler. By then
// the main thread is outside all Python code. Needs the GIL.
bool isProgramEnding() {
  return hasExitBegun || (gettid() == getpid() && PyEval_GetFrame() == nullptr);
}

bool hasEnded(const std::shared_ptr<PendingCall>& call) { return call->isDone(); }

void awaitAtExit(const std::vector<std::shared_ptr<PendingCall>>& calls) noexcept {
  for (const std::shared_ptr<PendingCall>& call : calls) {
    try {
      if (!hasEnded(call)) call->wait();
    } catch (const std::exception& error) {
      python::logWarning(std::string("a call failed as the program ended: ") + error.what());
      python::failAtExit();
    }
  }
}

}  // namespace

OpenCommunicator::OpenCommunicator(Communicator communicator)
    : communicator_(std::move(communicator)) {}

OpenCommunicator::~OpenCommunicator() {
  withoutGil([this, isEnding = isProgramEnding()] {
    if (isEnding) limitForExit(calls_);
    close();
  });
}

void OpenCommunicator::beginExit() noexcept { hasExitBegun = true; }

void OpenCommunicator::limitForExit(const Calls& calls) noexcept {
  if (owner_ != getpid() || !communicator_) return;
  const std::chrono::milliseconds limit =
      communicator_->beginExitTimeout(detail::timing::kPythonExitTimeout);
  for (const std::shared_ptr<PendingCall>& call : calls) call->request.setTimeout(limit);
}

void OpenCommunicator::close() noexcept {
  if (gpu_) gpu_->close();
  python::closeCommunicator(communicator_);
}

python::GpuGroup& OpenCommunicator::gpuFor(int device, const Argument& argument) {
  const auto refuse = [&](const std::string& reason) {
    argument.refuse("is on GPU " + std::to_string(device) + ", but " + reason);
  };
  if (!gpu_) {
    try {
      auto made =
          use([=](Communicator& c) { return python::makeGpuGroup(c, device, checkForCtrlC); });
      if (!gpu_) gpu_ = std::move(made);  // another thread may have come first
    } catch (const Error& error) {
      refuse(std::string("Wigwag cannot use it: ") + error.what());
    }
  }
  if (gpu_->device() != device)
    refuse("this communicator uses GPU " + std::to_string(gpu_->device()) +
           ", where its first array was");
  return *gpu_;
}

void OpenCommunicator::keep(std::shared_ptr<PendingCall> call) {
  calls_.push_back(std::move(call));
  if (calls_.size() < sweepAt_) return;
  // Dropping a call may run Python code, and so other threads. That waits until the list is whole.
  std::vector<std::shared_ptr<PendingCall>> all = std::exchange(calls_, {});
  for (std::shared_ptr<PendingCall>& kept : all) {
    if (!hasEnded(kept)) calls_.push_back(std::move(kept));
  }
  sweepAt_ = 2 * calls_.size();
}

void OpenCommunicator::abort(std::string_view reason) {
  use([reason](Communicator& c) { c.abort(reason); });
}

void OpenCommunicator::abortIfBusy(std::string_view reason) {
  if (!std::ranges::all_of(calls_, hasEnded)) abort(reason);
}

std::vector<std::shared_ptr<OpenCommunicator>> OpenCommunicator::ownOpen() {
  std::vector<std::shared_ptr<OpenCommunicator>> own;
  for (const std::weak_ptr<OpenCommunicator>& weak : allOpen()) {
    std::shared_ptr<OpenCommunicator> open = weak.lock();
    if (open && open->owner_ == getpid()) own.push_back(std::move(open));
  }
  return own;
}

void OpenCommunicator::abortAllThatAreBusy(std::string_view reason) {
  for (const auto& open : ownOpen()) open->abortIfBusy(reason);
}

// The limits run in all groups at once.
void OpenCommunicator::awaitAllAtExit() {
  const auto all = ownOpen();
  std::vector<Calls> calls;  // copies, since other threads may add to the lists meanwhile
  calls.reserve(all.size());
  for (const auto& open : all) calls.push_back(open->calls_);
  withoutGil([&] {
    for (std::size_t i = 0; i < all.size(); ++i) all[i]->limitForExit(calls[i]);
    for (const Calls& ofOne : calls) awaitAtExit(ofOne);
  });
}

void OpenCommunicator::finishAllThatAreLeft() noexcept {
  const auto all = ownOpen();
  for (const auto& open : all) open->limitForExit(open->calls_);
  for (const auto& open : all) open->hasCallers() ? awaitAtExit(open->calls_) : open->close();
}

CommunicatorHandle::CommunicatorHandle(Communicator communicator, bool isShrunkFromGpu)
    : place_{communicator.rank(), communicator.size(), communicator.globalRank()},
      isShrunkFromGpu_(isShrunkFromGpu),
      open_(std::make_shared<OpenCommunicator>(std::move(communicator))) {
  std::erase_if(allOpen(), [](const auto& weak) { return weak.expired(); });
  allOpen().push_back(open_);
}

std::shared_ptr<OpenCommunicator> CommunicatorHandle::share(const char* call) const {
  if (open_) return open_;
  throw ArgumentError(std::string(call) + " on rank " + std::to_string(place_.globalRank) +
                      ": the communicator is closed");
}

void CommunicatorHandle::closeOnFailure(std::string_view reason) {
  if (const std::shared_ptr<OpenCommunicator> open = std::exchange(open_, nullptr))
    open->hasCallers() ? open->abort(reason) : open->abortIfBusy(reason);
}

void CommunicatorHandle::abort(std::string_view reason) const {
  if (const std::shared_ptr<OpenCommunicator> open = whileInUse_.lock()) open->abort(reason);
}

}  // namespace wigwag::binding
