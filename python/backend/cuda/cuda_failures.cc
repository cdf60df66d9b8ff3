#include "python/backend/cuda/cuda_failures.h"

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "python/backend/c10d/torch_group.h"
#include "python/backend/cuda/cuda_backend.h"
#include "python/backend/cuda/cuda_domain.h"
#include "python/backend/cuda/cuda_work.h"
#include "python/backend/interpreter/error_log.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::cuda {
namespace {

// Who has been told of how many failed epochs. A *caller* is the main thread, or one that has made
// a CUDA call: each gets the exception once. Other threads only read, as a logger's does. They get
// it until a caller has, since the program then knows. So do autograd's threads, which call only on
// behalf of the thread that began the backward pass.
struct CudaReports {
  const CudaFailureDomain domain;
  const Counter awaitedReceives;
  std::atomic<std::uint64_t> devices = 0;  // a bit for each that calls were made on
  std::atomic<std::uint64_t> capturedCalls = 0;
  std::atomic<std::uint64_t> toAnyCaller = 0;
  std::atomic<std::uint64_t> toAll = 0;
  std::atomic<std::uint64_t> byOwnAbort = 0;  // if the epoch has then failed for that reason
  Mutex replaysMutex;
  // The end of the latest graph with calls that was launched on each stream.
  std::unordered_map<c10::Stream, std::shared_ptr<c10::Event>> replays
      WIGWAG_GUARDED_BY(replaysMutex);
};

// What the counts were before a thread was told of an error.
struct Untold {
  std::string cause;
  std::uint64_t toThread = 0;
  std::uint64_t toAnyCaller = 0;
  std::uint64_t toAll = 0;
};

struct ReportsToThread {
  std::uint64_t failures = 0;
  std::optional<Untold> before;  // the latest time that it was told
  bool hasCalled = false;
  int gatedBackward = -1;  // the latest pass at whose end the thread has put a gate
};

std::atomic<CudaReports*> cudaReports = nullptr;  // from the first CUDA call; never destroyed
thread_local ReportsToThread toThisThread;

[[maybe_unused]] const int cudaReportsForkHandler = pthread_atfork(nullptr, nullptr, [] {
  cudaReports = nullptr;
  toThisThread = {};
});

CudaReports& requireCudaReports() {
  static Mutex creating;  // guards the setting of `cudaReports`
  if (cudaReports == nullptr) {
    const MutexLock lock(creating);
    if (cudaReports == nullptr) cudaReports = new CudaReports;
  }
  return *cudaReports;
}

void raiseTo(std::atomic<std::uint64_t>& count, std::uint64_t least) {
  for (std::uint64_t now = count; now < least && !count.compare_exchange_weak(now, least);) {
  }
}

bool isCaller() { return toThisThread.hasCalled || interpreter::isMainThread(); }

// `toAnyCaller` is that count from before the thread began to wait for the GPU.
bool isDue(const CudaReports& reports, std::uint64_t toAnyCaller) {
  const std::uint64_t failures = reports.domain.failedEpochs();
  return failures > toThisThread.failures && failures > reports.toAll &&
         (failures > toAnyCaller || isCaller());
}

void throwIfDue(const CudaReports& reports, std::uint64_t toAnyCaller) {
  if (isDue(reports, toAnyCaller))
    std::rethrow_exception(interpreter::forTorch(reports.domain.error()));
}

bool areCallsIdle(const CudaReports& reports) {
  return reports.awaitedReceives.isZero() && reports.domain.isIdle();
}

// `wait` gets the current stream of each GPU that calls were made on.
void throwAfterWaiting(const CudaReports& reports, const std::function<void(c10::Stream)>& wait) {
  const std::uint64_t toAnyCaller = reports.toAnyCaller;
  throwIfDue(reports, toAnyCaller);
  interpreter::withoutGil([&] {
    const interpreter::WaitScope waiting;
    for (std::uint64_t devices = reports.devices; devices != 0; devices &= devices - 1) {
      const auto index = static_cast<c10::DeviceIndex>(std::countr_zero(devices));
      const c10::Stream stream = currentStream({c10::kCUDA, index});
      if (!isCapturing(stream)) wait(stream);
    }
  });
  throwIfDue(reports, toAnyCaller);
}

bool hasCause(const std::exception_ptr& error, const std::string& cause) {
  return error && interpreter::causeOf(interpreter::messageOf(error)) == cause;
}

// An error begins "allreduce #3 on rank 2", and its cause then "rank 2 (node-b, pid 4711) aborted".
bool isOwnAbort(const std::exception_ptr& error) {
  constexpr std::string_view kOn = " on rank ";
  const std::string message = interpreter::messageOf(error);
  const std::size_t on = message.find(kOn);
  if (on == std::string::npos) return false;
  const std::size_t begin = on + kOn.size();
  const std::string self = message.substr(begin, message.find_first_of(" :", begin) - begin);
  const std::string cause = interpreter::causeOf(message);
  return cause.starts_with("rank " + self + " (") && cause.find(") aborted: ") == cause.find(')');
}

// How many of the failed epochs the program knows of. An abort may have failed no call, as when a
// graph only held the group, so it stands for no failure that has another cause.
std::uint64_t knownFailures(const CudaReports& reports, std::uint64_t failures) {
  const std::uint64_t told = reports.toAnyCaller;
  const bool isKnown =
      told >= failures || (reports.byOwnAbort >= failures && isOwnAbort(reports.domain.error()));
  return isKnown ? failures : told;
}

// A graph fails the epoch in which it runs. So those that were launched in a failed one must end
// before the next begins, or the program would get a second exception. Their calls fail at once.
void awaitReplays(CudaReports& reports) {
  MutexLock lock(reports.replaysMutex);
  const auto replays = reports.replays;
  lock.unlock();
  if (replays.empty() || isCapturingGraph()) return;
  interpreter::withoutGil([&] {
    const interpreter::WaitScope waiting;
    try {
      for (const auto& [stream, end] : replays) end->synchronize();
    } catch (const c10::Error&) {  // the context is lost, as the next use of it says
    }
  });
}

void reportToCallers(CudaReports& reports, std::uint64_t failures, bool toAll) {
  if (failures == 0) return;
  if (reports.domain.epoch() < failures) awaitReplays(reports);
  if (toAll) raiseTo(reports.toAll, failures);
  raiseTo(reports.toAnyCaller, failures);
  reports.domain.advanceFrom(failures - 1);
}

}  // namespace

const CudaFailureDomain& cudaDomain() { return requireCudaReports().domain; }

bool hasUsedCuda() noexcept { return cudaReports != nullptr; }

std::uint64_t capturedCalls() noexcept {
  const CudaReports* const reports = cudaReports;
  return reports != nullptr ? reports->capturedCalls.load() : 0;
}

void noteReplay(c10::Device device) {
  CudaReports& reports = requireCudaReports();
  const c10::Stream stream = currentStream(device);
  if (isCapturing(stream)) return;
  auto end = std::make_shared<c10::Event>(mark(stream));  // the one before it outlives the lock
  const MutexLock lock(reports.replaysMutex);
  reports.replays[stream].swap(end);
}

void noteOwnAbort() {
  CudaReports& reports = requireCudaReports();
  const CudaFailureDomain::Epoch epoch = reports.domain.epoch();
  if (reports.domain.failedEpochs() == epoch) raiseTo(reports.byOwnAbort, epoch + 1);
}

Counter::Token countAwaitedReceive() { return requireCudaReports().awaitedReceives.take(); }

bool isCudaFailureDue() {
  const CudaReports* const reports = cudaReports;
  return reports != nullptr && isDue(*reports, reports->toAnyCaller);
}

void throwCudaFailure() {
  if (const CudaReports* const reports = cudaReports) throwIfDue(*reports, reports->toAnyCaller);
}

// DDP and FSDP order the stream behind their calls in final callbacks of their own. A callback that
// another one queues runs after all of those.
void beginCudaCall(c10::Device device) {
  CudaReports& reports = requireCudaReports();
  throwCudaFailure();
  if (!isCaller())
    toThisThread.failures = std::max<std::uint64_t>(toThisThread.failures, reports.toAnyCaller);
  reports.devices |= std::uint64_t{1} << device.index();
  if (isCapturing(currentStream(device))) ++reports.capturedCalls;
  const int backward = torch::autograd::get_current_graph_task_id();
  if (backward == -1) toThisThread.hasCalled = true;
  if (backward == -1 || std::exchange(toThisThread.gatedBackward, backward) == backward) return;
  torch::autograd::Engine& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback([&engine] { engine.queue_callback(awaitCudaCalls); });
}

// The work that follows the last call keeps the GPU busy while the host gets ahead again.
void awaitCudaCalls() {
  const CudaReports* const reports = cudaReports;
  if (reports == nullptr) return;
  if (areCallsIdle(*reports)) return throwCudaFailure();
  throwAfterWaiting(*reports, [reports](c10::Stream stream) {
    detail::waitUntil([&] { return areCallsIdle(*reports) || stream.query(); });
  });
}

void awaitCudaCallsIfUpdating() {
  const CudaReports* const reports = cudaReports;
  if (reports != nullptr && isUpdatingWeights)
    throwAfterWaiting(*reports, [](c10::Stream stream) { stream.synchronize(); });
}

std::exception_ptr unseenCudaFailure() {
  const CudaReports* const reports = cudaReports;
  if (reports == nullptr) return nullptr;
  const std::uint64_t failures = reports->domain.failedEpochs();
  return knownFailures(*reports, failures) < failures ? reports->domain.error() : nullptr;
}

// An exception on one of autograd's threads goes on to whichever thread began the backward pass.
void noteRaisedForCuda(const std::string& cause) {
  CudaReports* const reports = cudaReports;
  if (reports == nullptr) return;
  const CudaFailureDomain& domain = reports->domain;
  const bool actsForProgram = isCaller() || interpreter::isInBackward();
  if (actsForProgram) {
    for (const std::shared_ptr<TorchGroup>& group : TorchGroup::all()) {
      const std::exception_ptr pending = group->cuda()->errorOfCallsInFlight();
      if (hasCause(pending, cause)) domain.fail(domain.epoch(), pending);
    }
  }
  const std::uint64_t failures = domain.failedEpochs();
  if (failures <= toThisThread.failures || !hasCause(domain.error(), cause)) return;
  toThisThread.before = {cause, toThisThread.failures, reports->toAnyCaller, reports->toAll};
  toThisThread.failures = failures;
  if (actsForProgram) reportToCallers(*reports, failures, /*toAll=*/interpreter::isInBackward());
}

void noteEscapedForCuda(const std::string& message) {
  CudaReports* const reports = cudaReports;
  const std::optional<Untold> before = std::exchange(toThisThread.before, std::nullopt);
  if (reports == nullptr || !before || message.find(before->cause) == std::string::npos) return;
  const std::uint64_t told = std::exchange(toThisThread.failures, before->toThread);
  if (!isCaller() && !interpreter::isInBackward()) return;
  const auto lower = [told](std::atomic<std::uint64_t>& count, std::uint64_t earlier) {
    std::uint64_t expected = told;  // unless a shrink has raised it further
    count.compare_exchange_strong(expected, earlier);
  };
  lower(reports->toAnyCaller, before->toAnyCaller);
  lower(reports->toAll, before->toAll);
}

void ignoreCudaFailures() {
  CudaReports* const reports = cudaReports;
  if (reports == nullptr) return;
  const CudaFailureDomain& domain = reports->domain;
  domain.fail(domain.epoch(), std::make_exception_ptr(AbortError("the job has shrunk")));
  domain.error();  // so that the library does not print it
  reportToCallers(*reports, domain.failedEpochs(), /*toAll=*/true);
}

void forgetSeenCudaFailures() {
  CudaReports* const reports = cudaReports;
  if (reports == nullptr) return;
  const std::uint64_t failures = knownFailures(*reports, reports->domain.failedEpochs());
  reportToCallers(*reports, failures, /*toAll=*/true);
}

}  // namespace wigwag::python::cuda
