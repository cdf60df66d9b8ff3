#pragma once

// The GPU side of a `wigwag.Communicator`: a `CudaCommunicator`, and one stream for all its calls.
// It is compiled into the package's copy of the library, so the binding needs no CUDA header.
//
// The first call connects the ranks' GPUs, which is a collective. Each call also starts *markers*:
// a barrier, or messages of one element, on the host communicator. They turn a peer's call on host
// arrays into a mismatch, where both ranks would otherwise wait until the timeout.

#include <wigwag/communicator.h>
#include <wigwag/export.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace wigwag::python {

// A call on the GPU. It has the methods of `Request`, but its destructor does not wait.
class GpuRequest {
 public:
  virtual ~GpuRequest() = default;
  virtual bool isDone() const noexcept = 0;
  virtual void wait() const = 0;
  virtual bool waitFor(std::chrono::milliseconds limit) const = 0;
  virtual void setTimeout(std::chrono::milliseconds timeout) const = 0;
  virtual Received received() const = 0;
};

struct Message {
  Buffer data;
  int peer;
  const ArrayDescriptor* array = nullptr;  // if set, the call's only message is this strided array
};

// Any thread may call.
class GpuGroup {
 public:
  using Started = std::unique_ptr<GpuRequest>;

  virtual ~GpuGroup() = default;

  virtual int device() const = 0;
  virtual std::uintptr_t stream() const = 0;

  virtual Started run(const CollectiveOp& op) = 0;
  virtual Started allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) = 0;
  virtual Started sendReceive(std::span<const Message> sends,
                              std::span<const Message> receives) = 0;

  virtual void setTimeout(std::chrono::milliseconds timeout) = 0;

  // Throws the error of the GPU calls, if one has failed.
  virtual void check() = 0;

  // Waits for the calls in flight, and then checks.
  virtual void finish() = 0;

  // `close` will then print no error.
  virtual void markErrorsReported() = 0;

  // Waits for the calls in flight, prints an error that was never thrown, and leaves the group. It
  // must come before the host communicator's end. Requests stay usable.
  virtual void close() noexcept = 0;
};

// No other rank takes part. Throws Error if this process cannot use `device`. Waits call
// `interruptCheck`, and abort `world` if it throws.
WIGWAG_API std::shared_ptr<GpuGroup> makeGpuGroup(Communicator& world, int device,
                                                  std::function<void()> interruptCheck);

}  // namespace wigwag::python
