#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/buffer.h>
#include <wigwag/cuda/runtime.h>
#include <wigwag/error.h>
#include <wigwag/export.h>
#include <wigwag/reduction.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

namespace wigwag::detail::gpu::runtime {
class LoadedModule;
}

namespace wigwag {

namespace detail {

// Throws CudaError, as "cannot <what>: <why>".
WIGWAG_API void checkCuda(cudaError_t status, const char* what);
}  // namespace detail

/// Source code was refused. The message ends with the compiler's log.
class WIGWAG_API CudaCompileError : public CudaError {
 public:
  using CudaError::CudaError;
};

enum class CudaLanguage : std::uint8_t {
  kCuda,    ///< CUDA C++20, through NVRTC
  kNvvmIr,  ///< text or bitcode, through libnvvm
  kPtx,     ///< through the driver
};

struct CudaSource {
  std::string text;
  CudaLanguage language = CudaLanguage::kCuda;
  /// For NVRTC or libnvvm, such as "-DWIDTH=4".
  std::vector<std::string> options = {};
};

/// A kernel that is loaded on one device, ready for `CudaPlatform::launch`. It owns nothing.
struct CudaKernel {
  /// Loads a `__global__` function of your program on the current device.
  // Inline, because only the program's own copy of the CUDA runtime knows its kernels.
  template <class... Parameters>
  static CudaKernel of(void (*kernel)(Parameters...)) {
    CudaKernel loaded;
    detail::checkCuda(cudaGetDevice(&loaded.device), "find the current GPU");
    detail::checkCuda(cudaGetFuncBySymbol(&loaded.function, reinterpret_cast<const void*>(kernel)),
                      "load a kernel");
    return loaded;
  }

  cudaFunction_t function = nullptr;
  int device = -1;
};

/// Code that `CudaPlatform::compile` has loaded on one device. It stays until the process ends, so
/// a graph that uses it needs no owner.
class WIGWAG_API CudaModule {
 public:
  explicit CudaModule(detail::gpu::runtime::LoadedModule& loaded) noexcept : loaded_(&loaded) {}

  // In CUDA C++, declare what you look up `extern "C"`. An unknown name is an `ArgumentError`.

  CudaKernel kernel(const std::string& name) const;

  /// The bytes of a `__device__` variable.
  Buffer variable(const std::string& name) const;

 private:
  detail::gpu::runtime::LoadedModule* loaded_;
};

/// A reduction of your own for `CudaCommunicator`, compiled and loaded on the current device now.
///
/// `source` is CUDA C++ that defines `__device__ T combine(const T&, const T&)`, for a trivially
/// copyable T of `elementSize` bytes. The ranks' elements are combined in rank order. A rank with
/// host buffers passes the same function as a `Reduction::custom`.
WIGWAG_API Reduction compileReduction(const std::string& source, std::size_t elementSize);

template <class T>
  requires std::is_trivially_copyable_v<T>
Reduction compileReduction(const std::string& source) {
  return compileReduction(source, sizeof(T));
}

}  // namespace wigwag
