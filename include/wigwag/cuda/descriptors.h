#pragma once

// Array descriptors where kernels can read them.

#include <cuda_runtime_api.h>
#include <wigwag/array.h>
#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/module.h>
#include <wigwag/export.h>

#include <new>

namespace wigwag {

/// Owns a descriptor in managed memory, which the host and kernels use at one address.
class CudaManagedDescriptor {
 public:
  explicit CudaManagedDescriptor(const ArrayDescriptor& value = {}) {
    new (memory_.data()) ArrayDescriptor(value);
  }

  ArrayDescriptor* get() const noexcept { return static_cast<ArrayDescriptor*>(memory_.data()); }
  ArrayDescriptor& operator*() const noexcept { return *get(); }
  ArrayDescriptor* operator->() const noexcept { return get(); }

 private:
  CudaManagedBuffer memory_{sizeof(ArrayDescriptor)};
};

/// Takes the value of `host` now, and writes it to `deviceCopy` in the order of `stream`. It can be
/// captured. Throws `ArgumentError` if the current device cannot write there.
WIGWAG_API void syncDescriptor(ArrayDescriptor* deviceCopy, const ArrayDescriptor& host,
                               cudaStream_t stream);

/// The same for a `__device__ ArrayDescriptor` variable of your program.
// Inline, because only the program's own copy of the CUDA runtime knows its variables.
inline void syncDescriptorToSymbol(const ArrayDescriptor& symbol, const ArrayDescriptor& host,
                                   cudaStream_t stream) {
  void* address = nullptr;
  if (cudaGetSymbolAddress(&address, static_cast<const void*>(&symbol)) != cudaSuccess) {
    detail::checkCuda(cudaGetLastError(), "find the descriptor's __device__ variable");
  }
  syncDescriptor(static_cast<ArrayDescriptor*>(address), host, stream);
}

}  // namespace wigwag
