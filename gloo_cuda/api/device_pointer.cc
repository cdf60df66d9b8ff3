#include <fmt/core.h>
#include <wigwag/cuda/device_pointer.h>

#include "core/wait.h"
#include "gloo_cuda/api/status.h"
#include "gloo_cuda/devices/cuda_device.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag::detail {
namespace {

std::size_t bytesOf(std::size_t count, std::size_t elementSize) {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, elementSize, &bytes)) {
    throw ArgumentError(
        fmt::format("CudaDevicePointer: {} elements are more than memory can hold", count));
  }
  return bytes;
}

int deviceHolding(const void* pointer, std::size_t bytes, cudaStream_t stream) {
  if (pointer == nullptr && bytes == 0) return gpu::runtime::currentDevice();
  if (pointer == nullptr) throw ArgumentError("CudaDevicePointer: the pointer is null");
  const auto holderOf = [](const void* address) {
    const cudaPointerAttributes attributes = gpu::runtime::attributesOf(address);
    const bool isOnGpu =
        attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged;
    return isOnGpu ? attributes.device : -1;
  };
  const int device = holderOf(pointer);
  if (device < 0) {
    if (stream != kStreamNotSet && gpu::devices::liesInCapturedAllocation(pointer, stream)) {
      return gpu::runtime::currentDevice();
    }
    throw ArgumentError(fmt::format(
        "CudaDevicePointer: {} is in host memory, not on a GPU. Communicator takes host buffers.",
        pointer));
  }
  if (bytes > 0 && holderOf(static_cast<const std::byte*>(pointer) + bytes - 1) != device) {
    throw ArgumentError(
        fmt::format("CudaDevicePointer: {} bytes at {} run past the GPU's memory", bytes, pointer));
  }
  return device;
}

}  // namespace

CudaPointerBase::CudaPointerBase(void* pointer, std::size_t count, std::size_t elementSize,
                                 cudaStream_t stream)
    : data_(pointer),
      event_(deviceHolding(pointer, bytesOf(count, elementSize), stream)),
      stream_(stream != kStreamNotSet ? stream : *ownedStream_.emplace(getDeviceID())),
      uses_(std::make_shared<gpu::api::BufferRegistry>(data_, count * elementSize)) {}

CudaPointerBase::CudaPointerBase(std::size_t count, std::size_t elementSize, cudaStream_t stream)
    : ownedMemory_(bytesOf(count, elementSize)),
      data_(ownedMemory_.data()),
      stream_(stream != kStreamNotSet ? stream : *ownedStream_.emplace(getDeviceID())),
      uses_(std::make_shared<gpu::api::BufferRegistry>(data_, count * elementSize)) {}

void CudaPointerBase::copy(void* destination, const void* source, std::size_t bytes) {
  if (bytes == 0) return;
  if (destination == nullptr || source == nullptr) {
    throw ArgumentError("CudaDevicePointer: cannot copy to or from a null pointer");
  }
  const CudaDeviceGuard onDevice(getDeviceID());
  gpu::runtime::require(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_),
                        "copy a buffer");
  markEnqueued();
}

gpu::api::BufferRegistry& CudaPointerBase::uses() const {
  if (!uses_) throw ArgumentError("this CudaDevicePointer has been moved from");
  return *uses_;
}

// False during a capture. From then on a graph may use the buffer at any time.
bool CudaPointerBase::markEnqueued() {
  const CudaDeviceGuard onDevice(getDeviceID());
  cudaStreamCaptureStatus status{};
  gpu::runtime::require(cudaStreamIsCapturing(stream_, &status), "query a stream");
  const bool isCaptured = status != cudaStreamCaptureStatusNone;
  if (!isCaptured) event_.record(stream_);
  uses().setMarked(isCaptured);
  return !isCaptured;
}

void CudaPointerBase::follow(CudaPointerBase& other) {
  other.event_.record(other.stream_);
  const CudaDeviceGuard onDevice(getDeviceID());
  other.event_.block(stream_);
}

void CudaPointerBase::waitAsync() {
  if (!uses().isMarked() && !markEnqueued()) {
    throw ArgumentError("waitAsync: the buffer's stream is still being captured");
  }
  const std::vector<gpu::api::BufferRegistry::Status> statuses = uses().statuses();
  waitUntil([this] { return event_.isDone(); }, Deadline::max(),
            [&] {
              for (const auto& status : statuses) status->checkForInterrupt();
            });
  for (const auto& status : statuses) status->check();
}

}  // namespace wigwag::detail
