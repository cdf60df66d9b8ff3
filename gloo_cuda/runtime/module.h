#pragma once

#include <wigwag/cuda/module.h>

#include <map>
#include <string>

#include "core/mutex.h"
#include "gloo_cuda/runtime/compilers.h"

struct CUmod_st;

namespace wigwag::detail::gpu::runtime {

// An image on one device. It is never unloaded: that would wait for every kernel, and a graph may
// still hold one of its own. Thread-safe.
class LoadedModule {
 public:
  LoadedModule(const Image& image, int device);

  CudaKernel kernel(const std::string& name);
  Buffer variable(const std::string& name) const;

 private:
  const int device_;
  CUmod_st* module_ = nullptr;
  Mutex mutex_;
  std::map<std::string, CudaKernel> kernels_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::gpu::runtime
