#include "gloo_cuda/runtime/platform.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <wigwag/cuda/runtime.h>

#include <utility>

#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu {
namespace {

// Lets this thread allocate and free without spoiling a capture that is under way.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

template <class Allocate>
void acquire(const std::string& what, Allocate allocate) {
  Reclaimer::sweep();
  const BesideCaptures relaxed;
  const std::lock_guard lock(CudaShared::getMutex());
  require(allocate(), what);
}

cudaError_t releaseNow(Allocation kind, void* address) {
  switch (kind) {
    case Allocation::kOnDevice:
      return cudaFree(address);
    case Allocation::kPinned:
      return cudaFreeHost(address);
    case Allocation::kRegistered:
      return cudaHostUnregister(address);
    case Allocation::kShared:
      break;
  }
  return cudaIpcCloseMemHandle(address);
}

}  // namespace

void require(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // it is reported here, and not again by the next launch
  const std::string message = fmt::format("cannot {}: {}", what, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw ResourceError(message);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice) {
    throw CudaError(fmt::format("{}. This needs a GPU, and a driver for CUDA {} or later.", message,
                                CUDART_VERSION / 1000));
  }
  throw CudaError(message);
}

int currentDevice() {
  int device = 0;
  require(cudaGetDevice(&device), "find the current GPU");
  return device;
}

void* driverFunction(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) throw CudaError(fmt::format("the CUDA driver has no {}", name));
  return function;
}

void* allocateOnDevice(std::size_t bytes) {
  void* address = nullptr;
  acquire(fmt::format("allocate {} bytes of GPU memory", bytes),
          [&] { return cudaMalloc(&address, bytes); });
  return address;
}

void* allocatePinned(std::size_t bytes) {
  void* address = nullptr;
  acquire(fmt::format("allocate {} bytes of pinned memory", bytes), [&] {
    return cudaHostAlloc(&address, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  });
  return address;
}

void registerPinned(void* host, std::size_t bytes) {
  acquire(fmt::format("pin {} bytes of host memory", bytes), [&] {
    return cudaHostRegister(host, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  });
}

void* openShared(const cudaIpcMemHandle_t& handle) {
  void* address = nullptr;
  acquire("map another process's GPU memory",
          [&] { return cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess); });
  return address;
}

void release(Allocation kind, void* address, int device, std::shared_ptr<void> keptTillThen) {
  Reclaimer::free([kind, address, device, kept = std::move(keptTillThen)] {
    try {
      const CudaDeviceGuard onDevice(device);
      const BesideCaptures relaxed;
      const std::lock_guard lock(CudaShared::getMutex());
      require(releaseNow(kind, address), "free memory");
    } catch (const Error&) {
      // The context is broken or gone, and its memory with it.
    }
  });
}

void loadKernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  require(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
}

void launchKernel(const void* kernel, const void* argument, int blocks, int threads,
                  cudaStream_t stream) {
  void* arguments[] = {const_cast<void*>(argument)};
  require(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, 0, stream),
          "launch a kernel");
}

}  // namespace wigwag::detail::gpu
