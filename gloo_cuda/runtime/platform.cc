#include "gloo_cuda/runtime/platform.h"

#include <fmt/core.h>
#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/runtime.h>

#include <utility>

#include "core/os/dynamic_library.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu::runtime {
namespace {

template <class Allocate>
void acquire(const std::string& what, Allocate allocate) {
  Reclaimer::sweep();
  const CaptureModeGuard relaxed;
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

cudaPointerAttributes attributesOf(const void* address) {
  cudaPointerAttributes attributes{};
  require(cudaPointerGetAttributes(&attributes, address), "look an address up");
  return attributes;
}

void* deviceAddressOf(const void* data, std::size_t alignment) {
  if (data == nullptr || reinterpret_cast<std::uintptr_t>(data) % alignment != 0) return nullptr;
  const cudaPointerAttributes attributes = attributesOf(data);
  return attributes.type != cudaMemoryTypeUnregistered ? attributes.devicePointer : nullptr;
}

void* driverFunction(const char* name) {
  static const auto* const driver = new os::DynamicLibrary({"libcuda.so.1"});
  void* const function = driver->find<void>(name);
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

void* allocateManaged(std::size_t bytes) {
  void* address = nullptr;
  acquire(fmt::format("allocate {} bytes of managed memory", bytes),
          [&] { return cudaMallocManaged(&address, bytes); });
  return address;
}

void registerPinned(void* host, std::size_t bytes) {
  acquire(fmt::format("pin {} bytes of host memory", bytes), [&] {
    return cudaHostRegister(host, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  });
}

std::shared_ptr<std::byte> pin(const std::shared_ptr<std::byte>& host, std::size_t bytes) {
  registerPinned(host.get(), bytes);
  const std::shared_ptr<void> registration(
      host.get(), [host, device = currentDevice()](void* address) {
        release(Allocation::kRegistered, address, device, host);
      });
  return {registration, deviceView(host.get())};
}

void* openShared(const cudaIpcMemHandle_t& handle) {
  void* address = nullptr;
  acquire("map another process's GPU memory",
          [&] { return cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess); });
  return address;
}

void release(Allocation kind, void* address, int device, std::shared_ptr<void> keptTillThen) {
  Reclaimer::free([kind, address, device, kept = std::move(keptTillThen)] {
    cleanUpOn(device, [&] {
      const CaptureModeGuard relaxed;
      const std::lock_guard lock(CudaShared::getMutex());
      return releaseNow(kind, address);
    });
  });
}

void* allocateOnStream(std::size_t bytes, cudaStream_t stream) {
  void* address = nullptr;
  const std::lock_guard lock(CudaShared::getMutex());
  require(cudaMallocAsync(&address, bytes, stream),
          fmt::format("allocate {} bytes of GPU memory on a stream", bytes));
  return address;
}

void releaseOnStream(void* address, int device, cudaStream_t stream) noexcept {
  cleanUpOn(device, [&] { return cudaFreeAsync(address, stream); });
}

CudaKernel loadKernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  require(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  return findKernel(kernel);
}

CudaKernel findKernel(const void* kernel) {
  CudaKernel loaded{.device = currentDevice()};
  require(cudaGetFuncBySymbol(&loaded.function, kernel), "load a kernel");
  return loaded;
}

}  // namespace wigwag::detail::gpu::runtime

void wigwag::detail::checkCuda(cudaError_t status, const char* what) {
  gpu::runtime::require(status, what);
}
