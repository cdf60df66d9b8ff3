#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/buffer.h>
#include <wigwag/export.h>

#include <cstddef>
#include <functional>

namespace wigwag {
namespace detail {

// What the owners below have in common. They can be moved, not copied.
class WIGWAG_API CudaAllocation {
 public:
  CudaAllocation(CudaAllocation&& other) noexcept;
  CudaAllocation& operator=(CudaAllocation&& other) noexcept;

  void* data() const noexcept { return data_; }
  std::size_t bytes() const noexcept { return bytes_; }

  /// Its bytes, for a copy or a collective.
  Buffer view() const noexcept { return {data_, bytes_, DataType::kUInt8}; }

 protected:
  CudaAllocation() noexcept = default;
  ~CudaAllocation();

  void own(void* data, std::size_t bytes, std::function<void(void*)> free) noexcept;

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  std::function<void(void*)> free_;
};

}  // namespace detail

// Freeing CUDA memory waits for every kernel of the process, which could deadlock a collective. So
// while one is in flight, the next three leave their memory to a later allocation or release to
// free.

/// Owns zeroed, page-locked host memory that every device can read and write. `data` is the host's
/// address, and `deviceView` gives the device's.
class WIGWAG_API CudaPinnedBuffer : public detail::CudaAllocation {
 public:
  CudaPinnedBuffer() noexcept = default;
  explicit CudaPinnedBuffer(std::size_t bytes);
};

/// Owns uninitialised memory of the device that was current when it was made.
class WIGWAG_API CudaDeviceBuffer : public detail::CudaAllocation {
 public:
  CudaDeviceBuffer() noexcept = default;
  explicit CudaDeviceBuffer(std::size_t bytes);
};

/// Owns uninitialised unified memory, which the host and the devices use at one address.
class WIGWAG_API CudaManagedBuffer : public detail::CudaAllocation {
 public:
  CudaManagedBuffer() noexcept = default;
  explicit CudaManagedBuffer(std::size_t bytes);
};

/// Owns uninitialised memory of the current device, for the work that is put on `stream` between
/// its making and its end. Neither waits for the device. The stream must outlive it.
class WIGWAG_API CudaStreamBuffer : public detail::CudaAllocation {
 public:
  CudaStreamBuffer() noexcept = default;
  CudaStreamBuffer(std::size_t bytes, cudaStream_t stream);
};

/// The address at which the current device sees pinned host memory. Throws `ArgumentError` if
/// `pinned` is not pinned and mapped.
WIGWAG_API void* deviceView(void* pinned);

template <class T>
T* deviceView(T* pinned) {
  return static_cast<T*>(deviceView(static_cast<void*>(pinned)));
}

}  // namespace wigwag
