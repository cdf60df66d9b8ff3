#include "python/backend/cuda/cuda_work.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>
#include <wigwag/cuda/communicator.h>

#include <map>
#include <thread>
#include <utility>

#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"
#include "python/library/stream_capture.h"

namespace wigwag::python::cuda {
namespace {

// torch's pool gives its 32 streams in turn.
c10::Stream drawStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device,
                                                                        /*isHighPriority=*/true);
}

}  // namespace

c10::Stream currentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device);
}

c10::Stream sideStream(at::Device device) {
  const c10::Stream reserved = localWorkStream(device);
  const c10::Stream drawn = drawStream(device);
  return drawn == reserved ? drawStream(device) : drawn;
}

c10::Stream localWorkStream(at::Device device) {
  struct Reserved {
    Mutex mutex;
    std::map<c10::DeviceIndex, c10::Stream> streams WIGWAG_GUARDED_BY(mutex);
  };
  auto& reserved = processLocal<Reserved>();
  const MutexLock lock(reserved.mutex);
  if (!reserved.streams.contains(device.index()))
    reserved.streams.emplace(device.index(), drawStream(device));
  return reserved.streams.at(device.index());
}

// Each priority has a pool. `drawStream` takes -3, and programs take 0 or -1.
c10::Stream receiveStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(device, /*priority=*/-2);
}

cudaStream_t handleOf(c10::Stream stream) {
  return static_cast<cudaStream_t>(stream.native_handle());
}

bool isCapturing(c10::Stream stream) { return isStreamCapturing(handleOf(stream)); }

c10::Event mark(c10::Stream stream) {
  c10::Event event(at::kCUDA);
  event.record(stream);
  return event;
}

void keepFor(c10::Stream stream, c10::ArrayRef<c10::Storage> memory) {
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  for (const c10::Storage& storage : memory) cuda.recordDataPtrOnStream(storage.data_ptr(), stream);
}

at::Tensor isRaised(const std::uint64_t* flag, at::Device device) {
  return at::for_blob(const_cast<std::uint64_t*>(flag), {})
      .options(at::TensorOptions(at::kLong).device(device))
      .target_device(device)
      .make_tensor()
      .ne(0);
}

FuturePtr resultOnceCompleted(c10d::Work& work) {
  auto result = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  std::thread([result, polled = WorkPtr::reclaim_copy(&work)]() mutable {
    const interpreter::WaitScope waiting;
    try {
      detail::waitUntil([&] { return interpreter::hasExitBegun() || polled->isCompleted(); });
      interpreter::runCallbacks(/*beganBeforeExit=*/true, [result, ended = std::move(polled)] {
        result->markCompleted(workResultOf(ended->exception()));
      });
    } catch (...) {
      result->setErrorIfNeeded(std::current_exception());
    }
  }).detach();
  return result;
}

CudaWork::CudaWork(int rank, const TorchOp& operation, c10::Stream stream,
                   std::function<void()> check, std::function<void()> yield)
    : Work(rank, operation.type),
      stream_(stream),
      device_(stream.device()),
      done_(mark(stream)),
      future_(makeFuture(device_)),
      check_(std::move(check)),
      yield_(std::move(yield)),
      sequence_(operation.sequence) {
  const c10::StreamGuard onStream(stream);  // the future marks the stream that it completes under
  future_->markCompleted(
      std::vector<at::Tensor>(operation.results.begin(), operation.results.end()));
}

CudaWork::~CudaWork() { keepFor(stream_, kept_); }

// In a capture, torch's cudaMallocAsync allocator cannot free what `keepFor` was given.
void CudaWork::keepUntilWaitedFor(c10::ArrayRef<c10::Storage> memory, c10::Stream origin) {
  const MutexLock lock(mutex_);
  kept_.assign(memory.begin(), memory.end());
  if (!isCapturing(origin)) origin_ = origin;
}

bool CudaWork::isCompleted() {
  if (!done_.query()) return false;
  awaitCudaCallsIfUpdating();
  return true;
}

std::exception_ptr CudaWork::exception() const {
  try {
    check_();
    return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  }
}

void CudaWork::synchronize() {
  if (yield_) yield_();
  const c10::Stream stream = currentStream(device_);
  done_.block(stream);
  MutexLock lock(mutex_);
  const auto kept = std::exchange(kept_, {});
  if (origin_.value_or(stream) != stream) keepFor(stream_, kept);
  lock.unlock();
  Work::synchronize();
  awaitCudaCallsIfUpdating();
}

std::vector<at::Tensor> CudaWork::result() {
  wait(kNoTimeout);
  return future_->value().toTensorVector();
}

// A wait for a future is torch's own, and always for an event. DDP waits so at the end of the
// backward pass, which is therefore where the stream must yield first.
FuturePtr CudaWork::getFuture() {
  if (yield_ && interpreter::isInBackward()) {
    torch::autograd::Engine::get_default_engine().queue_callback(yield_);
  }
  return future_;
}

bool CudaWork::wait(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout) WaitLimit(timeout).waitUntil([this] { return done_.query(); });
  synchronize();
  throwCudaFailure();
  interpreter::throwingForTorch(check_);
  return true;
}

}  // namespace wigwag::python::cuda
