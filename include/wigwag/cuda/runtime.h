#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/error.h>
#include <wigwag/export.h>

#include <cstdint>
#include <mutex>
#include <optional>

struct CUctx_st;

namespace wigwag {

/// A call of the CUDA runtime or driver failed, or there is no GPU.
class WIGWAG_API CudaError : public Error {
 public:
  using Error::Error;
};

/// The GPUs that this process can use: 0 where there is no driver.
WIGWAG_API int cudaDeviceCount() noexcept;

/// In place of a stream: make one. It differs from 0, which is the legacy default stream.
inline const cudaStream_t kStreamNotSet = reinterpret_cast<cudaStream_t>(~std::uintptr_t{0});

/// Makes a device current until the end of the scope. A thread that had used no device is left that
/// way, so no context comes into being on GPU 0.
class WIGWAG_API CudaDeviceGuard {
 public:
  explicit CudaDeviceGuard(int device);
  CudaDeviceGuard(CudaDeviceGuard&& other) noexcept;
  CudaDeviceGuard& operator=(CudaDeviceGuard&&) = delete;
  ~CudaDeviceGuard();

 private:
  std::optional<CUctx_st*> previous_;  // empty when there is nothing to restore
};

/// Owns a stream that does not synchronise with the legacy default stream.
class WIGWAG_API CudaStream {
 public:
  /// On the current device.
  CudaStream();
  explicit CudaStream(int device);
  CudaStream(CudaStream&& other) noexcept;
  CudaStream& operator=(CudaStream&& other) noexcept;
  ~CudaStream();

  cudaStream_t operator*() const noexcept { return stream_; }
  int getDeviceID() const noexcept { return device_; }

  /// Blocks until the work enqueued so far is done.
  void synchronize() const;

 private:
  cudaStream_t stream_ = nullptr;
  int device_ = -1;
};

/// Owns an event that keeps no time.
class WIGWAG_API CudaEvent {
 public:
  /// On the current device.
  CudaEvent();
  explicit CudaEvent(int device);
  CudaEvent(CudaEvent&& other) noexcept;
  CudaEvent& operator=(CudaEvent&& other) noexcept;
  ~CudaEvent();

  cudaEvent_t operator*() const noexcept { return event_; }
  int getDeviceID() const noexcept { return device_; }

  /// Marks the work enqueued so far on `stream`, which belongs to the same device.
  void record(cudaStream_t stream);

  /// Makes later work on `stream` wait for the marked work. Returns at once.
  void block(cudaStream_t stream) const;

  /// Whether the marked work is done. True if none was marked.
  bool isDone() const;

  /// Blocks until the marked work is done.
  void synchronize() const;

 private:
  cudaEvent_t event_ = nullptr;
  int device_ = -1;
};

/// The process-wide mutex that keeps CUDA allocation and NCCL launches apart, which may otherwise
/// deadlock. Wigwag holds it around both, and never while it waits for a peer.
class WIGWAG_API CudaShared {
 public:
  static std::mutex& getMutex() noexcept;

  /// Puts a framework's own mutex in place; null restores Wigwag's. Call it before any other use.
  static void SetMutex(std::mutex* mutex) noexcept;  // NOLINT(readability-identifier-naming)
};

}  // namespace wigwag
