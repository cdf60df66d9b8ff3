#pragma once

#include <wigwag/export.h>

#include <cstddef>

namespace wigwag {

// Freeing CUDA memory waits for every kernel of the process, which could deadlock a collective. So
// while one is in flight, these owners leave their memory to a later allocation or release to free.

/// Owns zeroed, page-locked host memory that every device can read and write.
class WIGWAG_API CudaPinnedBuffer {
 public:
  CudaPinnedBuffer() noexcept = default;
  explicit CudaPinnedBuffer(std::size_t bytes);
  CudaPinnedBuffer(CudaPinnedBuffer&& other) noexcept;
  CudaPinnedBuffer& operator=(CudaPinnedBuffer&& other) noexcept;
  ~CudaPinnedBuffer();

  /// The host's address. `deviceView` gives the device's.
  void* data() const noexcept { return data_; }
  std::size_t bytes() const noexcept { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  int device_ = -1;
};

/// Owns uninitialised memory of the device that was current when it was made.
class WIGWAG_API CudaDeviceBuffer {
 public:
  CudaDeviceBuffer() noexcept = default;
  explicit CudaDeviceBuffer(std::size_t bytes);
  CudaDeviceBuffer(CudaDeviceBuffer&& other) noexcept;
  CudaDeviceBuffer& operator=(CudaDeviceBuffer&& other) noexcept;
  ~CudaDeviceBuffer();

  void* data() const noexcept { return data_; }
  std::size_t bytes() const noexcept { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  int device_ = -1;
};

/// The address at which the current device sees pinned host memory. Throws `ArgumentError` if
/// `pinned` is not pinned and mapped.
WIGWAG_API void* deviceView(void* pinned);

template <class T>
T* deviceView(T* pinned) {
  return static_cast<T*>(deviceView(static_cast<void*>(pinned)));
}

}  // namespace wigwag
