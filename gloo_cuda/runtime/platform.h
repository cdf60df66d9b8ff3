#pragma once

// What CudaPlatform, the owners of memory and the collectives are all built on: the one place where
// CUDA memory is allocated. All of it works on the current device.

#include <cuda_runtime_api.h>
#include <wigwag/cuda/module.h>

#include <cstddef>
#include <memory>
#include <string_view>

namespace wigwag::detail::gpu::runtime {

// Throws CudaError, or ResourceError for a lack of memory, as "cannot <what>: <why>".
void require(cudaError_t status, std::string_view what);

int currentDevice();

cudaPointerAttributes attributesOf(const void* address);

// The device's address of `data`. Null unless it is aligned, and in memory that kernels can use.
void* deviceAddressOf(const void* data, std::size_t alignment);

// Runs `release`, which gives CUDA's status, on `device`. An error is dropped: the context is then
// broken or gone, and what was to be released with it.
template <class Release>
void cleanUpOn(int device, Release release) noexcept {
  try {
    const CudaDeviceGuard onDevice(device);
    if (release() != cudaSuccess) cudaGetLastError();
  } catch (const Error&) {
    // The device cannot even be made current.
  }
}

// Lets this thread allocate, free and query without invalidating a capture that is under way.
class CaptureModeGuard {
 public:
  CaptureModeGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  CaptureModeGuard(const CaptureModeGuard&) = delete;
  CaptureModeGuard& operator=(const CaptureModeGuard&) = delete;
  ~CaptureModeGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// An entry point of the driver, which is loaded at run time. Throws CudaError.
void* driverFunction(const char* name);

// Each of these has its counterpart below, which may put the work off: see Reclaimer.
void* allocateOnDevice(std::size_t bytes);
void* allocatePinned(std::size_t bytes);
void* allocateManaged(std::size_t bytes);  // released as kOnDevice
void registerPinned(void* host, std::size_t bytes);
// The current device's view of `host`, which stays pinned and alive while the result does.
std::shared_ptr<std::byte> pin(const std::shared_ptr<std::byte>& host, std::size_t bytes);
void* openShared(const cudaIpcMemHandle_t& handle);

enum class Allocation { kOnDevice, kPinned, kRegistered, kShared };
void release(Allocation kind, void* address, int device, std::shared_ptr<void> keptTillThen = {});

void* allocateOnStream(std::size_t bytes, cudaStream_t stream);
void releaseOnStream(void* address, int device, cudaStream_t stream) noexcept;

// Loading waits for running kernels, so it is done before any of them can wait for this thread.
CudaKernel loadKernel(const void* kernel);
CudaKernel findKernel(const void* kernel);

}  // namespace wigwag::detail::gpu::runtime
