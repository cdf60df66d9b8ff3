#include "python/library/stream_capture.h"

#include <wigwag/cuda/runtime.h>

#include <string>

namespace wigwag::python {

bool isStreamCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (const cudaError_t error = cudaStreamIsCapturing(stream, &status)) {
    throw CudaError(std::string("cudaStreamIsCapturing: ") + cudaGetErrorString(error));
  }
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace wigwag::python
