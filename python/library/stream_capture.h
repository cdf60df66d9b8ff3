#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/export.h>

namespace wigwag::python {

// Whether `stream` is being captured into a graph. Throws CudaError. This is the torch backend's
// only call of the CUDA runtime. It is compiled into the package's copy of the library, so that the
// backend can be built where there is no CUDA Toolkit.
WIGWAG_API bool isStreamCapturing(cudaStream_t stream);

}  // namespace wigwag::python
