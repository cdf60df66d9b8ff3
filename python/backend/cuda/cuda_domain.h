#pragma once

#include <c10/core/Device.h>
#include <wigwag/cuda/failure_domain.h>

#include <cstdint>

#include "python/backend/counter.h"

// The side of cuda_failures.h that the code which makes CUDA calls uses.
namespace wigwag::python::cuda {

// The failure domain of this process.
const CudaFailureDomain& cudaDomain();

// Whether a group of this process has connected a GPU, or made a CUDA call.
bool hasUsedCuda() noexcept;

// Before each CUDA call. Throws as `throwCudaFailure` does. In a backward pass, it arranges for
// `awaitCudaCalls` at the end of the pass.
void beginCudaCall(c10::Device device);

// Before each CUDA call that is made while `isUpdatingWeights`.
void prepareForUpdate(c10::Device device);

// How many CUDA calls this process has captured in graphs.
std::uint64_t capturedCalls() noexcept;

// A graph that may hold such calls has just been launched on the current stream.
void noteReplay(c10::Device device);

// This process is aborting a group that has CUDA calls in flight or in a graph. If they fail for
// that, reading their outputs still raises, but the end of the group or of the program does not.
void noteOwnAbort();

// For a receive that a stream waits for. The domain does not know of those.
Counter::Token countAwaitedReceive();

// Whether `throwCudaFailure` would throw.
bool isCudaFailureDue();

}  // namespace wigwag::python::cuda
