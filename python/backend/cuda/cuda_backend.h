#pragma once

// Calls on CUDA tensors, which are only enqueued. A `CudaBackend` gives one group's collectives to
// a `CudaCommunicator`, and its messages to that or to `TaggedMessages`, and returns a `CudaWork`.
// cuda_failures.h says how a failure becomes an exception. In a build without CUDA, no_cuda.cc
// stands for all of this.
//
// Calls are enqueued on the caller's thread. `CudaTimeouts` has a thread once a call has its own
// timeout, and each `get_future_result` has one while it is pending.

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>

#include "python/backend/c10d/device_backend.h"
#include "python/backend/host/host_backend.h"

namespace wigwag::python::cuda {

// It touches CUDA only when it is first used.
class CudaBackend : public DeviceBackend {
 public:
  // Sets up the group's GPU collectives on `device`, unless that is done. All ranks must call it.
  virtual void connect(at::Device device) = 0;

  // The same, for a group that the program has bound to `device`. If that takes the NCCL path, its
  // messages with tag 0 go there too, and `ncclDevice` gives the device.
  virtual void bind(at::Device device) = 0;
  virtual std::optional<at::Device> ncclDevice() = 0;

  // Where asynchronous collectives run, once the group has connected its GPU.
  virtual std::optional<c10::Stream> asyncStream() = 0;

  // Blocks until the GPU has run the collectives so far. A `timeout` that is positive is that of
  // the call which waits for them.
  virtual void finishCollectives(std::chrono::milliseconds timeout) = 0;

  // The group's error, if it has failed and has calls that have not ended. Otherwise null.
  virtual std::exception_ptr errorOfCallsInFlight() = 0;

  // The messages between these two that go to the `CudaCommunicator` are enqueued as one. The
  // result is null if there were none.
  virtual void startBatch() = 0;
  virtual WorkPtr endBatch() = 0;
  virtual void dropBatch() = 0;
};

// Whether this thread's current stream is being captured. It does not start CUDA.
bool isCapturingGraph();

// Null in a build without CUDA. `host` must outlive the result.
std::unique_ptr<CudaBackend> makeCudaBackend(host::HostBackend& host);

// Adds the library's flag primitives, over tensors and torch's current stream. wigwag/_flags.py
// checks their arguments.
void bindFlags(pybind11::module_& module);

}  // namespace wigwag::python::cuda
