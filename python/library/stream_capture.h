#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/export.h>

namespace wigwag::python {

// These are the torch backend's only calls of the CUDA runtime. They are compiled into the
// package's copy of the library, so that the backend can be built where there is no CUDA Toolkit.
// They throw CudaError.

// Whether `stream` is being captured into a graph.
WIGWAG_API bool isStreamCapturing(cudaStream_t stream);

// Has a thread of CUDA's run `function` when `stream` gets there. It must not call CUDA or block.
WIGWAG_API void enqueueHostFunction(cudaStream_t stream, void (*function)(void*), void* argument);

}  // namespace wigwag::python
