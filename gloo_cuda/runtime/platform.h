#pragma once

// The one place where CUDA memory is allocated and kernels are launched. All of it works on the
// current device.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <string_view>

namespace wigwag::detail::gpu {

// Throws CudaError, or ResourceError for a lack of memory, as "cannot <what>: <why>".
void require(cudaError_t status, std::string_view what);

int currentDevice();

// An entry point of the driver, which is loaded at run time. Throws CudaError.
void* driverFunction(const char* name);

// Each of these has its counterpart below, which may put the work off: see Reclaimer.
void* allocateOnDevice(std::size_t bytes);
void* allocatePinned(std::size_t bytes);
void registerPinned(void* host, std::size_t bytes);
void* openShared(const cudaIpcMemHandle_t& handle);

enum class Allocation { kOnDevice, kPinned, kRegistered, kShared };
void release(Allocation kind, void* address, int device, std::shared_ptr<void> keptTillThen = {});

// Loading waits for running kernels, so it is done before any of them can wait for this thread.
void loadKernel(const void* kernel);

// `kernel` takes one argument.
void launchKernel(const void* kernel, const void* argument, int blocks, int threads,
                  cudaStream_t stream);

}  // namespace wigwag::detail::gpu
