#pragma once

#include <wigwag/buffer.h>
#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/runtime.h>
#include <wigwag/export.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

namespace wigwag::detail::gpu::api {
class BufferRegistry;
}

namespace wigwag {

class CudaCommunicator;

namespace detail {

// The part of CudaDevicePointer that does not depend on the element type.
class WIGWAG_API CudaPointerBase {
 public:
  int getDeviceID() const noexcept { return event_.getDeviceID(); }
  cudaStream_t getStream() const noexcept { return stream_; }

  /// Blocks until this object's copies, and the calls on its stream that took its memory, are done.
  /// Throws the error of any communicator that took the memory and has failed, until that error has
  /// been thrown somewhere and another communicator has taken the memory. After a capture, or a
  /// call on `view()`, it waits for all work on the stream.
  void waitAsync();

 protected:
  CudaPointerBase(void* pointer, std::size_t count, std::size_t elementSize, cudaStream_t stream);
  CudaPointerBase(std::size_t count, std::size_t elementSize, cudaStream_t stream);

  void* data() const noexcept { return data_; }
  void copy(void* destination, const void* source, std::size_t bytes);

 private:
  friend class wigwag::CudaCommunicator;
  gpu::api::BufferRegistry& uses() const;
  bool markEnqueued();
  void follow(CudaPointerBase& other);

  CudaDeviceBuffer ownedMemory_;
  void* data_;
  CudaEvent event_;
  std::optional<CudaStream> ownedStream_;
  cudaStream_t stream_;
  std::shared_ptr<gpu::api::BufferRegistry> uses_;
};

}  // namespace detail

/// Elements in device memory, with the stream that reduceTasks their use and an event to wait on.
///
/// It makes a stream of its own only when it is given none, and never destroys the caller's. No
/// call changes the current device. It can be moved, not copied.
template <class T>
class CudaDevicePointer : public detail::CudaPointerBase {
 public:
  /// Borrows `count` elements at `pointer`, on whichever device holds them. Throws `ArgumentError`
  /// for host memory.
  static CudaDevicePointer create(T* pointer, std::size_t count,
                                  cudaStream_t stream = kStreamNotSet) {
    return CudaDevicePointer(pointer, count, stream);
  }

  /// Owns `count` uninitialised elements on the current device.
  static CudaDevicePointer allocate(std::size_t count, cudaStream_t stream = kStreamNotSet) {
    return CudaDevicePointer(count, stream);
  }

  T* operator*() const noexcept { return static_cast<T*>(data()); }
  std::size_t getCount() const noexcept { return count_; }

  /// The same elements, for the calls of `CudaCommunicator` that take a stream.
  Buffer view() const noexcept { return std::span<T>(**this, count_); }

  /// Enqueues a copy of all elements. CUDA may block the caller unless the host memory is pinned.
  void copyToHostAsync(T* destination) { copy(destination, data(), count_ * sizeof(T)); }
  void copyFromHostAsync(const T* source) { copy(data(), source, count_ * sizeof(T)); }

 private:
  CudaDevicePointer(T* pointer, std::size_t count, cudaStream_t stream)
      : CudaPointerBase(pointer, count, sizeof(T), stream), count_(count) {}
  CudaDevicePointer(std::size_t count, cudaStream_t stream)
      : CudaPointerBase(count, sizeof(T), stream), count_(count) {}

  std::size_t count_;
};

}  // namespace wigwag
