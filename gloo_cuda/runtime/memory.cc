#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/runtime.h>
#include <wigwag/error.h>

#include <cstring>
#include <utility>

#include "gloo_cuda/runtime/platform.h"

namespace wigwag {
namespace {

namespace runtime = detail::gpu::runtime;
using runtime::Allocation;

auto releaserOf(Allocation kind) {
  return [kind, device = runtime::currentDevice()](void* data) { release(kind, data, device); };
}

}  // namespace

namespace detail {

CudaAllocation::CudaAllocation(CudaAllocation&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      bytes_(std::exchange(other.bytes_, 0)),
      free_(std::move(other.free_)) {}

CudaAllocation& CudaAllocation::operator=(CudaAllocation&& other) noexcept {
  CudaAllocation taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(bytes_, taken.bytes_);
  std::swap(free_, taken.free_);
  return *this;
}

CudaAllocation::~CudaAllocation() {
  if (data_ != nullptr) free_(data_);
}

void CudaAllocation::own(void* data, std::size_t bytes, std::function<void(void*)> free) noexcept {
  data_ = data;
  bytes_ = bytes;
  free_ = std::move(free);
}

}  // namespace detail

CudaPinnedBuffer::CudaPinnedBuffer(std::size_t bytes) {
  if (bytes == 0) return;
  own(runtime::allocatePinned(bytes), bytes, releaserOf(Allocation::kPinned));
  std::memset(data(), 0, bytes);
}

CudaDeviceBuffer::CudaDeviceBuffer(std::size_t bytes) {
  if (bytes == 0) return;
  own(runtime::allocateOnDevice(bytes), bytes, releaserOf(Allocation::kOnDevice));
}

CudaManagedBuffer::CudaManagedBuffer(std::size_t bytes) {
  if (bytes == 0) return;
  own(runtime::allocateManaged(bytes), bytes, releaserOf(Allocation::kOnDevice));
}

CudaStreamBuffer::CudaStreamBuffer(std::size_t bytes, cudaStream_t stream) {
  if (stream == kStreamNotSet) throw ArgumentError("kStreamNotSet is not a stream");
  if (bytes == 0) return;
  own(runtime::allocateOnStream(bytes, stream), bytes,
      [stream, device = runtime::currentDevice()](void* data) {
        runtime::releaseOnStream(data, device, stream);
      });
}

void* deviceView(void* pinned) {
  const cudaPointerAttributes attributes = runtime::attributesOf(pinned);
  if (attributes.type != cudaMemoryTypeHost || attributes.devicePointer == nullptr) {
    throw ArgumentError(
        "deviceView: the address is not in pinned, mapped host memory. Take it from a "
        "CudaPinnedBuffer.");
  }
  return attributes.devicePointer;
}

}  // namespace wigwag
