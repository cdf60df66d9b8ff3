#include "python/backend/cuda/cuda_timeouts.h"

#include <ATen/ops/zeros.h>
#include <wigwag/cuda/flags.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <utility>

#include "python/backend/cuda/cuda_work.h"

namespace wigwag::python::cuda {
namespace {

constexpr std::int64_t kTimeoutFlags = 512;

}  // namespace

// Acquire: pairs with the stream's writeFlag.
bool CudaTimeouts::Limited::hasEnded() const {
  return std::atomic_ref(*flag).load(std::memory_order_acquire) >= number;
}

CudaTimeouts::CudaTimeouts(CudaCommunicator& group, std::chrono::milliseconds usual)
    : group_(group),
      flags_(at::zeros({kTimeoutFlags}, at::TensorOptions(at::kLong).pinned_memory(true))),
      usual_(usual) {
  const MutexLock lock(mutex_);
  apply();
}

// Flags that a stream has yet to write must never go back to torch's pool.
CudaTimeouts::~CudaTimeouts() {
  const MutexLock lock(mutex_);
  if (!std::ranges::all_of(running_, &Limited::hasEnded)) flags_.unsafeReleaseTensorImpl();
  isStopping_ = true;
  wake_.notifyOne();
}

void CudaTimeouts::setUsual(std::chrono::milliseconds usual) {
  const MutexLock lock(mutex_);
  group_.setTimeout(usual);  // first, since it may refuse
  applied_ = usual_ = usual;
  apply();
}

void CudaTimeouts::limit(std::chrono::milliseconds timeout, c10::Stream stream) {
  MutexLock lock(mutex_);
  const std::uint64_t number = ++callsSoFar_;
  auto* const flag = static_cast<std::uint64_t*>(flags_.data_ptr()) + number % kTimeoutFlags;
  running_.push_back({flag, number, timeout, detail::deadlineAfter(timeout)});
  apply();
  if (!watcher_.joinable()) watcher_ = std::jthread([this] { watch(); });
  lock.unlock();
  wake_.notifyOne();
  writeFlag(flag, number, handleOf(stream));  // last, since a launch may block behind the call
}

// A shorter timeout applies only once it has passed, or it would end an earlier call too soon.
void CudaTimeouts::apply() {
  std::erase_if(running_, std::mem_fn(&Limited::hasEnded));
  const Clock::time_point now = Clock::now();
  std::optional<std::chrono::milliseconds> least;
  for (const Limited& call : running_) {
    const auto timeout = now >= call.deadline ? call.timeout : std::max(call.timeout, usual_);
    least = std::min(least.value_or(timeout), timeout);
  }
  const auto wanted = least.value_or(usual_);
  if (std::exchange(applied_, wanted) != wanted) group_.setTimeout(wanted);
}

void CudaTimeouts::watch() {
  pthread_setname_np(pthread_self(), "wigwag-timeouts");
  MutexLock lock(mutex_);
  while (!isStopping_) {
    apply();
    const Deadline nextLook = Clock::now() + timing::kTorchCudaTimeoutInterval;
    wake_.waitUntil(lock, running_.empty() ? Deadline::max() : nextLook);
  }
}

}  // namespace wigwag::python::cuda
