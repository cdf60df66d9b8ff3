#pragma once

// NVRTC and libnvvm, loaded when they are first needed. Neither needs a GPU.

#include <wigwag/cuda/module.h>

#include <string>

namespace wigwag::detail::gpu::runtime {

// What the driver can load.
struct Image {
  std::string bytes;
  bool isPtx = true;
};

// `architecture` is 90 for compute capability 9.0. Throws CudaCompileError, or CudaError if the
// compiler is not installed.
Image compileImage(const CudaSource& source, int architecture);

}  // namespace wigwag::detail::gpu::runtime
