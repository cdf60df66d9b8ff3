#include "gloo_cuda/runtime/module.h"

#include <fmt/core.h>

#include <array>
#include <bit>

#include "gloo_cuda/runtime/driver.h"

namespace wigwag {
namespace detail::gpu::runtime {

LoadedModule::LoadedModule(const Image& image, int device) : device_(device) {
  const CudaDeviceGuard onDevice(device);
  const CaptureModeGuard relaxed;
  std::array<char, 8192> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), std::bit_cast<void*>(log.size() - 1)};
  const std::lock_guard lock(CudaShared::getMutex());
  const CUresult status = WIGWAG_DRIVER(cuModuleLoadDataEx)(
      &module_, image.bytes.c_str(), options.size(), options.data(), values.data());
  if (status == CUDA_ERROR_INVALID_PTX || status == CUDA_ERROR_INVALID_IMAGE ||
      (status != CUDA_SUCCESS && log[0] != '\0')) {
    throw CudaCompileError(fmt::format("the driver refused the code ({}):\n{}",
                                       cudaGetErrorString(static_cast<cudaError_t>(status)),
                                       log.data()));
  }
  require(status, "load compiled code");
}

// The driver loads a kernel here, and so never at its first launch.
CudaKernel LoadedModule::kernel(const std::string& name) {
  const MutexLock lock(mutex_);
  if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
  const CudaDeviceGuard onDevice(device_);
  CudaKernel kernel{.device = device_};
  const CUresult status =
      WIGWAG_DRIVER(cuModuleGetFunction)(&kernel.function, module_, name.c_str());
  if (status == CUDA_ERROR_NOT_FOUND || name.empty()) {
    throw ArgumentError(fmt::format(R"(the module has no kernel "{}". Is it extern "C"?)", name));
  }
  require(status, "load a kernel");
  return kernels_[name] = kernel;
}

Buffer LoadedModule::variable(const std::string& name) const {
  const CudaDeviceGuard onDevice(device_);
  CUdeviceptr address = 0;
  std::size_t bytes = 0;
  const CUresult status = WIGWAG_DRIVER(cuModuleGetGlobal)(&address, &bytes, module_, name.c_str());
  if (status == CUDA_ERROR_NOT_FOUND || name.empty()) {
    throw ArgumentError(fmt::format(R"(the module has no variable "{}")", name));
  }
  require(status, "look a variable up");
  return {std::bit_cast<void*>(address), bytes, DataType::kUInt8};
}

}  // namespace detail::gpu::runtime

CudaKernel CudaModule::kernel(const std::string& name) const { return loaded_->kernel(name); }
Buffer CudaModule::variable(const std::string& name) const { return loaded_->variable(name); }

}  // namespace wigwag
