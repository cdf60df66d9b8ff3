#include <wigwag/cuda/memory.h>
#include <wigwag/error.h>

#include <cstring>
#include <utility>

#include "gloo_cuda/runtime/platform.h"

namespace wigwag {

using detail::gpu::Allocation;

CudaPinnedBuffer::CudaPinnedBuffer(std::size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  device_ = detail::gpu::currentDevice();
  data_ = std::memset(detail::gpu::allocatePinned(bytes), 0, bytes);
}

CudaPinnedBuffer::CudaPinnedBuffer(CudaPinnedBuffer&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      bytes_(std::exchange(other.bytes_, 0)),
      device_(other.device_) {}

CudaPinnedBuffer& CudaPinnedBuffer::operator=(CudaPinnedBuffer&& other) noexcept {
  CudaPinnedBuffer taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(bytes_, taken.bytes_);
  std::swap(device_, taken.device_);
  return *this;
}

CudaPinnedBuffer::~CudaPinnedBuffer() {
  if (data_ != nullptr) release(Allocation::kPinned, data_, device_);
}

CudaDeviceBuffer::CudaDeviceBuffer(std::size_t bytes)
    : bytes_(bytes), device_(detail::gpu::currentDevice()) {
  if (bytes > 0) data_ = detail::gpu::allocateOnDevice(bytes);
}

CudaDeviceBuffer::CudaDeviceBuffer(CudaDeviceBuffer&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      bytes_(std::exchange(other.bytes_, 0)),
      device_(other.device_) {}

CudaDeviceBuffer& CudaDeviceBuffer::operator=(CudaDeviceBuffer&& other) noexcept {
  CudaDeviceBuffer taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(bytes_, taken.bytes_);
  std::swap(device_, taken.device_);
  return *this;
}

CudaDeviceBuffer::~CudaDeviceBuffer() {
  if (data_ != nullptr) release(Allocation::kOnDevice, data_, device_);
}

void* deviceView(void* pinned) {
  cudaPointerAttributes attributes{};
  detail::gpu::require(cudaPointerGetAttributes(&attributes, pinned), "look an address up");
  if (attributes.type != cudaMemoryTypeHost || attributes.devicePointer == nullptr) {
    throw ArgumentError(
        "deviceView: the address is not in pinned, mapped host memory. Take it from a "
        "CudaPinnedBuffer.");
  }
  return attributes.devicePointer;
}

}  // namespace wigwag
