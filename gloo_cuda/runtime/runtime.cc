#include <fmt/core.h>
#include <wigwag/cuda/runtime.h>

#include <atomic>
#include <map>
#include <utility>

#include "core/mutex.h"
#include "gloo_cuda/runtime/driver.h"

namespace wigwag {
namespace {

using detail::gpu::runtime::cleanUpOn;
using detail::gpu::runtime::currentDevice;
using detail::gpu::runtime::require;

std::mutex ownMutex;  // CudaShared describes it
std::atomic<std::mutex*> sharedMutex{&ownMutex};

// The one that the CUDA runtime uses. It is held until the process ends, as the runtime holds it.
CUcontext primaryContextOf(int device) {
  struct Contexts {
    detail::Mutex mutex;
    std::map<int, CUcontext> byDevice WIGWAG_GUARDED_BY(mutex);
  };
  static auto* const contexts = new Contexts;
  const detail::MutexLock lock(contexts->mutex);
  CUcontext& context = contexts->byDevice[device];
  if (context != nullptr) return context;
  CUdevice handle = 0;
  require(WIGWAG_DRIVER(cuDeviceGet)(&handle, device), "use the GPU");
  require(WIGWAG_DRIVER(cuDevicePrimaryCtxRetain)(&context, handle), "use the GPU");
  return context;
}

}  // namespace

int cudaDeviceCount() noexcept {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

// It goes through the driver, since cudaSetDevice makes a context on the device that it returns to.
CudaDeviceGuard::CudaDeviceGuard(int device) {
  const bool isCurrent = currentDevice() == device;
  CUcontext context = nullptr;
  require(WIGWAG_DRIVER(cuCtxGetCurrent)(&context), "find the current GPU");
  if (isCurrent && context != nullptr) return;
  if (const int count = cudaDeviceCount(); device < 0 || device >= count) {
    throw ArgumentError(fmt::format("there is no GPU {}: this process sees {}", device, count));
  }
  require(WIGWAG_DRIVER(cuCtxSetCurrent)(primaryContextOf(device)), "change the current GPU");
  previous_ = context;
}

CudaDeviceGuard::CudaDeviceGuard(CudaDeviceGuard&& other) noexcept
    : previous_(std::exchange(other.previous_, std::nullopt)) {}

CudaDeviceGuard::~CudaDeviceGuard() {
  if (previous_) WIGWAG_DRIVER(cuCtxSetCurrent)(*previous_);
}

CudaStream::CudaStream() : CudaStream(currentDevice()) {}

CudaStream::CudaStream(int device) : device_(device) {
  const CudaDeviceGuard onDevice(device);
  require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
}

CudaStream::CudaStream(CudaStream&& other) noexcept
    : stream_(std::exchange(other.stream_, nullptr)), device_(std::exchange(other.device_, -1)) {}

CudaStream& CudaStream::operator=(CudaStream&& other) noexcept {
  CudaStream taken(std::move(other));
  std::swap(stream_, taken.stream_);
  std::swap(device_, taken.device_);
  return *this;
}

CudaStream::~CudaStream() {
  if (stream_ != nullptr) cleanUpOn(device_, [this] { return cudaStreamDestroy(stream_); });
}

void CudaStream::synchronize() const {
  if (stream_ == nullptr) return;
  const CudaDeviceGuard onDevice(device_);
  require(cudaStreamSynchronize(stream_), "wait for a stream");
}

CudaEvent::CudaEvent() : CudaEvent(currentDevice()) {}

CudaEvent::CudaEvent(int device) : device_(device) {
  const CudaDeviceGuard onDevice(device);
  require(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

CudaEvent::CudaEvent(CudaEvent&& other) noexcept
    : event_(std::exchange(other.event_, nullptr)), device_(std::exchange(other.device_, -1)) {}

CudaEvent& CudaEvent::operator=(CudaEvent&& other) noexcept {
  CudaEvent taken(std::move(other));
  std::swap(event_, taken.event_);
  std::swap(device_, taken.device_);
  return *this;
}

CudaEvent::~CudaEvent() {
  if (event_ != nullptr) cleanUpOn(device_, [this] { return cudaEventDestroy(event_); });
}

void CudaEvent::record(cudaStream_t stream) {
  const CudaDeviceGuard onDevice(device_);  // which default stream is meant
  require(cudaEventRecord(event_, stream), "record an event");
}

void CudaEvent::block(cudaStream_t stream) const {
  require(cudaStreamWaitEvent(stream, event_), "make a stream wait for an event");
}

bool CudaEvent::isDone() const {
  const CudaDeviceGuard onDevice(device_);
  const cudaError_t status = cudaEventQuery(event_);
  if (status == cudaErrorNotReady) return false;
  require(status, "query an event");
  return true;
}

void CudaEvent::synchronize() const {
  const CudaDeviceGuard onDevice(device_);
  require(cudaEventSynchronize(event_), "wait for an event");
}

std::mutex& CudaShared::getMutex() noexcept { return *sharedMutex.load(); }

void CudaShared::SetMutex(std::mutex* mutex) noexcept {
  sharedMutex.store(mutex != nullptr ? mutex : &ownMutex);
}

}  // namespace wigwag
