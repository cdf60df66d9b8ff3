#pragma once

#include <wigwag/cuda/module.h>

#include <map>
#include <mutex>
#include <string>

#include "gloo_cuda/runtime/compilers.h"

struct CUmod_st;

namespace wigwag::detail {

// An image on one device. It is never unloaded: that would wait for every kernel, and a graph may
// still hold one of its own. Thread-safe.
class LoadedModule {
 public:
  LoadedModule(const gpu::Image& image, int device);

  CudaKernel kernel(const std::string& name);
  Buffer variable(const std::string& name) const;

 private:
  const int device_;
  CUmod_st* module_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, CudaKernel> kernels_;
};

}  // namespace wigwag::detail
