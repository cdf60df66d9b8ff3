#include "python/backend/cuda/tagged_messages.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "python/backend/common.h"
#include "python/backend/cuda/cuda_domain.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/cuda/cuda_work.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::cuda {
namespace {

std::shared_ptr<std::byte> allocatePinned(std::size_t bytes) {
  const auto block = std::make_shared<at::Tensor>(at::empty(
      {static_cast<std::int64_t>(bytes)}, at::TensorOptions(at::kByte).pinned_memory(true)));
  return {block, static_cast<std::byte*>(block->data_ptr())};
}

ArrayDescriptor arrayOf(const P2pOp& op) {
  const Buffer row = op.buffer;
  const Dimension all{row.count(), static_cast<std::ptrdiff_t>(row.elementSize())};
  return op.array.value_or(ArrayDescriptor{row.data(), row.elementSize(), row.type(), 1, {all}});
}

}  // namespace

// The copy to the GPU is enqueued as late as possible, by whoever first needs the tensor. A stream
// that waited from the start would hold up the first launch of any kernel, and the peer may be
// waiting for that kernel's result.
class TaggedMessages::ReceiveWork final : public c10d::Work {
 public:
  ReceiveWork(int rank, Counter inFlight, TorchOp&& operation,
              std::shared_ptr<CudaP2p::Receive> receive)
      : Work(rank, operation.type),
        operation_(std::move(operation)),
        device_(operation_.staging.device()),
        inFlight_(std::move(inFlight)),
        tensorFree_(mark(currentStream(device_))),
        receive_(std::move(receive)) {}

  bool isMatched() const { return receive_->isMatched(); }
  bool isWaitedFor() const { return isWaitedFor_; }

  bool isCompleted() override {
    if (!isMatched()) return false;
    relyOn();
    return copyAside().isCompleted();
  }

  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override { return receive_->error(); }

  void synchronize() override {
    isWaitedFor_ = true;
    relyOn();
    copy([this] { return currentStream(device_); }).synchronize();
  }
  void blockCurrentStream() override { synchronize(); }

  bool wait(std::chrono::milliseconds timeout) override {
    const WaitLimit limit(timeout);
    if (!limit.isEndless() || operation_.messages.front().peer == kAnySource || isMatched()) {
      interpreter::throwingForTorch([&] { awaitOnHost(limit); });
    }
    synchronize();
    throwCudaFailure();
    return true;
  }

  int sourceRank() const override { return receive_->match().received().source; }
  FuturePtr getFutureResult() override { return resultOnceCompleted(*this); }

  FuturePtr getFuture() override {
    relyOn();
    return copyAside().getFuture();
  }

  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    return {operation_.results.begin(), operation_.results.end()};
  }

  // Once it is matched, in case nobody waits for it. Its sender may need the copy to be made.
  void copyUnasked() {
    if (!receive_->hasEnded()) relyOn();
    copyAside();
  }

 private:
  // The program may read the tensor from now on.
  void relyOn() {
    receive_->relyOn(
        [tokens = std::array{inFlight_.take(), countAwaitedReceive()}](const auto&) {});
  }

  // Until the message is matched, or with a limit until it is all here.
  void awaitOnHost(const WaitLimit& limit) {
    limit.wait(receive_->match());
    limit.waitUntil([this] { return isMatched(); });
    if (!limit.isEndless() && !receive_->hasEnded()) {
      copyUnasked();
      limit.waitUntil([this] { return receive_->hasEnded(); });
    }
    if (const std::exception_ptr error = receive_->error()) std::rethrow_exception(error);
  }

  CudaWork& copyAside() {
    return copy([this] { return isMatched() ? localWorkStream(device_) : receiveStream(device_); });
  }

  // Enqueues the wait for the message and its copy, the first time that it is called.
  CudaWork& copy(const std::function<c10::Stream()>& chooseStream) {
    using enum CudaP2p::Receive::Waiting;
    const MutexLock lock(copyMutex_);
    if (copy_) return *copy_;
    const c10::Stream stream = chooseStream();
    // Beside the program's stream, a stream's own wait could hold up what the peer waits for.
    const auto waiting = stream == currentStream(device_) || isMatched() ? kInStream : kInKernel;
    const c10::StreamGuard onStream(stream);
    WIGWAG_REQUIRE(!isCapturing(stream), "a receive from before a capture cannot end inside it");
    tensorFree_.block(stream);
    const Staging& staging = operation_.staging;
    keepFor(stream, staging.storages());
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    const at::Tensor word = staging.mayWriteWeights()
                                ? at::empty({}, at::TensorOptions(at::kLong).device(device_))
                                : at::Tensor();
    auto* const hasFailed = static_cast<std::uint64_t*>(word.defined() ? word.data_ptr() : nullptr);
    receive_->enqueue(handleOf(stream), waiting, hasFailed);
    staging.writeBackOnGpu([&] { return isRaised(hasFailed, device_); });
    copy_ = c10::make_intrusive<CudaWork>(rank_, operation_, stream);
    return *copy_;
  }

  const TorchOp operation_;
  const at::Device device_;
  const Counter inFlight_;
  const c10::Event tensorFree_;
  const std::shared_ptr<CudaP2p::Receive> receive_;
  std::atomic<bool> isWaitedFor_ = false;  // by a stream of the program's
  Mutex copyMutex_;
  c10::intrusive_ptr<CudaWork> copy_ WIGWAG_GUARDED_BY(copyMutex_);
};

TaggedMessages::TaggedMessages(host::HostBackend& host)
    : host_(host), p2p_(CudaP2p::create(host.communicator(), cudaDomain(), allocatePinned)) {}

TaggedMessages::~TaggedMessages() = default;

WorkPtr TaggedMessages::run(TorchOp&& operation) {
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  copyMatched();
  makeRoom(operation);
  const P2pOp op = operation.messages.front();
  const ScopedCallLabel label(op.label);
  WorkPtr work;
  starter_.startInOrder(host_.communicator(), {&op, 1}, [&] {
    work = op.isSend ? send(operation) : receive(std::move(operation));
  });
  return work;
}

WorkPtr TaggedMessages::send(const TorchOp& operation) {
  const P2pOp& op = operation.messages.front();
  const c10::Stream stream = currentStream(operation.staging.device());
  operation.staging.load();
  p2p_->send(arrayOf(op), op.peer, op.tag, handleOf(stream),
             [token = inFlight_.take(), recorded = operation.recorded](const auto& error) {
               if (!error) recorded.complete();
             });
  return c10::make_intrusive<CudaWork>(host_.communicator().rank(), operation, stream);
}

WorkPtr TaggedMessages::receive(TorchOp&& operation) {
  const P2pOp& op = operation.messages.front();
  const std::shared_ptr<CudaP2p::Receive> posted = p2p_->receive(arrayOf(op), op.peer, op.tag);
  if (operation.recorded.slot) {
    posted->match().onDone([recorded = operation.recorded](const std::exception_ptr& error) {
      if (!error) recorded.complete();
    });
  }
  auto work = c10::make_intrusive<ReceiveWork>(host_.communicator().rank(), inFlight_,
                                               std::move(operation), posted);
  const MutexLock lock(mutex_);
  unmatched_.push_back(work);
  return work;
}

void TaggedMessages::copyMatched() {
  MutexLock lock(mutex_);
  const auto taken = std::ranges::partition(unmatched_, std::not_fn(&ReceiveWork::isMatched));
  const std::vector matched(taken.begin(), taken.end());
  unmatched_.erase(taken.begin(), taken.end());
  lock.unlock();
  for (const auto& work : matched) work->copyUnasked();
}

// Above the limit of memory in flight, waits for some to come back. If none does, the limit grows.
void TaggedMessages::makeRoom(const TorchOp& operation) {
  const bool isSend = !operation.isReceive();
  std::atomic<std::size_t>& limit = isSend ? sendLimit_ : receiveLimit_;
  const std::size_t needed = isSend ? operation.staging.held().front().nbytes() : 0;
  const auto inFlight = [&] { return isSend ? p2p_->bytesOfSends() : p2p_->bytesOfReceives(); };
  for (std::size_t before = inFlight(); before > 0 && before + needed > limit;
       before = inFlight()) {
    const auto hasFallen = [&] {
      copyMatched();
      return inFlight() < before;
    };
    if (!interpreter::waitUntil(hasFallen, Clock::now() + timing::kTorchMessageMemoryWait))
      limit = 2 * (before + needed);
  }
}

bool TaggedMessages::isIdle() {
  copyMatched();
  MutexLock lock(mutex_);
  if (std::ranges::any_of(unmatched_, &ReceiveWork::isWaitedFor)) return false;
  lock.unlock();
  return p2p_->isIdle();
}

void TaggedMessages::drain() {
  interpreter::waitUntil([this] {
    const bool hasNoneLeft = isIdle();
    return p2p_->pollUntilIdle() && hasNoneLeft;
  });
}

}  // namespace wigwag::python::cuda
