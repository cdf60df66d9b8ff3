#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/export.h>

#include <chrono>
#include <cstdint>

namespace wigwag {

// A stream and a host thread signal each other through 64-bit flags that only grow, each with one
// writer. A flag lies in pinned memory, or in device memory if only streams use it; the host reads
// and writes it through `std::atomic_ref`. These calls only enqueue, on the current device, and
// all can be captured in a graph.
//
// The thread that is to release a wait must not call CUDA first: the call may block behind the
// wait.

/// A number in device memory. A kernel reads it when it runs, so each replay of a graph sees its
/// own.
struct CudaSequence {
  std::uint64_t* address = nullptr;
};

/// How a wait ends when its flag does not come. The stream then runs on.
struct CudaWaitLimits {
  /// Counted from when the wait starts on the device.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// If given, a flag that ends the wait once it is not 0.
  const std::uint64_t* abort = nullptr;
  /// If given, a flag that is set to 1 if the wait ends in either way, and otherwise left alone.
  std::uint64_t* failed = nullptr;
};

/// Sets `flag` once the stream's earlier work is done and visible to the host.
WIGWAG_API void writeFlag(std::uint64_t* flag, std::uint64_t value, cudaStream_t stream);
WIGWAG_API void writeFlag(std::uint64_t* flag, CudaSequence value, cudaStream_t stream);

/// Holds the stream until `flag` is at least `value`. Later work sees what the flag's writer wrote.
WIGWAG_API void waitFlag(const std::uint64_t* flag, std::uint64_t value, cudaStream_t stream,
                         const CudaWaitLimits& limits = {});
WIGWAG_API void waitFlag(const std::uint64_t* flag, CudaSequence value, cudaStream_t stream,
                         const CudaWaitLimits& limits = {});

/// Like those two, but the stream itself writes or waits, with no kernel. So a process needs no
/// turn on a GPU that it shares. The wait has no limit, and holds up the stream's hardware queue.
WIGWAG_API void streamWriteFlag(std::uint64_t* flag, std::uint64_t value, cudaStream_t stream);
WIGWAG_API void streamWaitFlag(const std::uint64_t* flag, std::uint64_t value, cudaStream_t stream);

/// Adds one to `sequence`.
WIGWAG_API void advanceSequence(CudaSequence sequence, cudaStream_t stream);

}  // namespace wigwag
