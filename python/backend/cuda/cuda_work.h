#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <optional>

#include "python/backend/c10d/work.h"
#include "python/backend/common.h"

namespace wigwag::python::cuda {

// Streams are reached through torch's device-neutral interface, so the module needs no CUDA library
// of torch's, and still serves CPU tensors under a torch without CUDA.
c10::Stream currentStream(at::Device device);
c10::Stream sideStream(at::Device device);
// Never a side stream, so that work which needs no peer does not queue behind a collective.
c10::Stream localWorkStream(at::Device device);
// For a receive to wait on. It is from another of torch's pools, so it holds up neither of those.
c10::Stream receiveStream(at::Device device);
cudaStream_t handleOf(c10::Stream stream);
bool isCapturing(c10::Stream stream);

// An event that marks what has been enqueued on `stream` so far.
c10::Event mark(c10::Stream stream);

// Keeps torch's allocator from reusing `memory` until `stream` is done with it.
void keepFor(c10::Stream stream, c10::ArrayRef<c10::Storage> memory);

// Enqueues the test whether the word at this device address is not 0, and returns its result.
at::Tensor isRaised(const std::uint64_t* flag, at::Device device);

// The future for `getFutureResult`. A CUDA work's own future is complete from the start, so a
// thread polls the work.
FuturePtr resultOnceCompleted(c10d::Work& work);

// An operation that has been enqueued. Waiting for it orders streams, and blocks the host only if
// it is given a timeout.
class CudaWork final : public c10d::Work {
 public:
  // `operation` is the latest thing on `stream`. `check` throws the error of its communicator.
  // Where processes take turns on a GPU, `yield` holds the current stream until the operation has
  // run, and unlike a wait for an event lets the peers have the GPU meanwhile.
  CudaWork(
      int rank, const TorchOp& operation, c10::Stream stream, std::function<void()> check = [] {},
      std::function<void()> yield = {});

  ~CudaWork() override;

  // Holds the memory until `origin`, the stream of the call, has waited for this work. Unlike
  // `keepFor`, which serves where it never does, that lets the allocator use the memory again at
  // once.
  void keepUntilWaitedFor(c10::ArrayRef<c10::Storage> memory, c10::Stream origin);

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  void synchronize() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void blockCurrentStream() override { synchronize(); }
  std::vector<at::Tensor> result() override;
  FuturePtr getFuture() override;
  FuturePtr getFutureResult() override { return resultOnceCompleted(*this); }
  std::uint64_t getSequencenumber() const override { return sequence_; }

 private:
  const c10::Stream stream_;
  const at::Device device_;
  const c10::Event done_;
  const FuturePtr future_;
  const std::function<void()> check_;
  const std::function<void()> yield_;
  const std::uint64_t sequence_;
  Mutex mutex_;
  c10::SmallVector<c10::Storage, 2> kept_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<c10::Stream> origin_
      WIGWAG_GUARDED_BY(mutex_);  // nothing if any stream's wait will do
};

}  // namespace wigwag::python::cuda
