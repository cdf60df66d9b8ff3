#include "python/backend/cuda/cuda_p2p.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <wigwag/cuda/communicator.h>
#include <wigwag/cuda/flags.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "python/backend/common.h"
#include "python/backend/cuda/cuda_domain.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/cuda/cuda_payload.h"
#include "python/backend/cuda/cuda_work.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::cuda {
namespace {

// torch's tags have 32 bits. CUDA messages leave later than they are sent, so sharing tags with CPU
// messages would let those overtake them.
constexpr std::int64_t kCudaTags = 10'000'000'000;

// Moves the elements that `hasEnded` to the result, for the caller to free outside its lock.
template <class T, class Predicate>
std::vector<T> takeIf(std::vector<T>& from, Predicate hasEnded) {
  const auto kept = std::partition(from.begin(), from.end(), std::not_fn(hasEnded));
  std::vector<T> taken(std::make_move_iterator(kept), std::make_move_iterator(from.end()));
  from.erase(kept, from.end());
  return taken;
}

}  // namespace

// A flag and one message, in one block of torch's pinned pool. The pool reuses the block only after
// the copy from it, which is also after the stream's wait for the flag.
struct CudaP2p::PinnedMessage {
  static constexpr std::int64_t kFlagBytes = 64;

  PinnedMessage(const P2pOp& op, ConstBuffer onDevice, RecordedCall call)
      : block(at::empty({kFlagBytes + static_cast<std::int64_t>(onDevice.bytes())},
                        at::TensorOptions(at::kByte).pinned_memory(true))),
        flag(static_cast<std::uint64_t*>(block.data_ptr())),
        hasFailed(flag + 1),
        message(block.data_ptr<std::uint8_t>() + kFlagBytes, onDevice.count(), onDevice.type()),
        peer(op.peer),
        tag(kCudaTags + op.tag),
        label(op.label),
        recorded(call) {
    *flag = *hasFailed = 0;
  }

  ~PinnedMessage() {
    request = Request();
    raiseFlag();  // in case a stream waits for a receive that was just withdrawn
  }

  at::Tensor bytes() const { return block.slice(0, kFlagBytes); }

  // Release and acquire: these pair with the stream's wait and write.
  void raiseFlag() const { std::atomic_ref(*flag).store(1, std::memory_order_release); }
  bool isRaised() const { return std::atomic_ref(*flag).load(std::memory_order_acquire) != 0; }

  // From now on the program counts on this message, so its failure is one of the current epoch.
  // False if that was so before.
  bool joinEpoch(std::vector<Counter::Token> untilEnded) {
    const MutexLock lock(mutex_);
    if (epoch_) return false;
    epoch_ = cudaDomain().epoch();
    if (!outcome_) untilEnded_ = std::move(untilEnded);
    if (outcome_ && *outcome_) cudaDomain().fail(*epoch_, *outcome_);
    return true;
  }

  // The stream may have filled a send with the output of a failed call.
  bool hasEpochFailed() {
    const MutexLock lock(mutex_);
    return cudaDomain().failedEpochs() > *epoch_;
  }

  void end(const std::exception_ptr& error) {
    if (!error) recorded.complete();
    const MutexLock lock(mutex_);
    outcome_ = error;
    if (error && epoch_) cudaDomain().fail(*epoch_, error);
    untilEnded_.clear();
  }

  const at::Tensor block;
  std::uint64_t* const flag;
  std::uint64_t* const hasFailed;  // a receive sets it before the flag
  const Buffer message;
  const int peer;
  const std::int64_t tag;
  const CallLabel label;
  const RecordedCall recorded;
  Request request;
  std::atomic<bool> posted = false;  // whether a send's `request` is set

 private:
  Mutex mutex_;
  std::optional<CudaFailureDomain::Epoch> epoch_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<std::exception_ptr> outcome_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<Counter::Token> untilEnded_ WIGWAG_GUARDED_BY(mutex_);
};

// The copy to the GPU is enqueued as late as possible, by whoever first needs the tensor. A stream
// that waited from the start would hold up the first launch of any kernel, and the peer may be
// waiting for that kernel's result.
class CudaP2p::ReceiveWork final : public c10d::Work {
 public:
  ReceiveWork(host::HostBackend& host, Counter inFlight, TorchOp&& operation)
      : Work(host.communicator().rank(), operation.type),
        operation_(std::move(operation)),
        device_(operation_.staging.device()),
        timeout_(host.timeout()),
        inFlight_(std::move(inFlight)),
        payload_(operation_.messages.front(), device_),
        tensorFree_(mark(currentStream(device_))),
        pinned_(std::make_shared<PinnedMessage>(operation_.messages.front(), payload_.shape(),
                                                operation_.recorded)) {
    const ScopedCallLabel label(pinned_->label);
    pinned_->request =
        host.communicator().receiveAsync(pinned_->message, pinned_->peer, pinned_->tag);
    // As the library does, a failure leaves NaN in floats, and zeros in what may serve as indices.
    const at::ScalarType dtype = operation_.results.front().scalar_type();
    const int filler = at::isIntegralType(dtype, /*includeBool=*/true) ? 0 : 0xff;
    pinned_->request.onDone([pinned = pinned_.get(), filler](const std::exception_ptr& error) {
      if (error) std::memset(pinned->message.data(), filler, pinned->message.bytes());
      *pinned->hasFailed = error ? 1 : 0;
      pinned->end(error);
      pinned->raiseFlag();
    });
  }

  const PinnedMessage& pinned() const { return *pinned_; }
  bool isWaitedFor() const { return isWaitedFor_; }

  bool isCompleted() override {
    if (!pinned_->isRaised()) return false;
    relyOn();
    return copyAside().isCompleted();
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    try {
      if (pinned_->isRaised()) pinned_->request.wait();
      return nullptr;
    } catch (const Error&) {
      return std::current_exception();
    }
  }

  void synchronize() override {
    isWaitedFor_ = true;
    relyOn();
    copy([this] { return currentStream(device_); }).synchronize();
  }
  void blockCurrentStream() override { synchronize(); }

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout != kNoTimeout || pinned_->peer == kAnySource || pinned_->isRaised()) {
      interpreter::throwingForTorch([&] { WaitLimit(timeout).wait(pinned_->request); });
    }
    synchronize();
    throwCudaFailure();
    return true;
  }

  int sourceRank() const override { return pinned_->request.received().source; }
  FuturePtr getFutureResult() override { return resultOnceCompleted(*this); }

  FuturePtr getFuture() override {
    relyOn();
    return copyAside().getFuture();
  }

  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    return {operation_.results.begin(), operation_.results.end()};
  }

  CudaWork& copyAside() {
    return copy(
        [this] { return pinned_->isRaised() ? localWorkStream(device_) : receiveStream(device_); });
  }

 private:
  // The program may read the tensor from now on. The library cannot see a stream wait, so the
  // timeout starts here.
  void relyOn() {
    if (pinned_->joinEpoch({inFlight_.take(), countAwaitedReceive()})) {
      pinned_->request.setTimeout(timeout_);
    }
  }

  // A kernel that waits uses up this process's turn on a shared GPU. But beside the program's
  // stream it must be one, since a stream's own wait could hold up what the peer waits for.
  void awaitMessage(c10::Stream stream, c10::Stream callers) const {
    if (pinned_->isRaised()) return;
    const std::uint64_t* const flag = deviceView(pinned_->flag);
    if (stream == callers) return streamWaitFlag(flag, 1, handleOf(stream));
    waitFlag(flag, 1, handleOf(stream), {.timeout = timing::kTorchStreamReceiveTimeout});
  }

  // Enqueues the wait for the message and its copy, the first time that it is called.
  CudaWork& copy(const std::function<c10::Stream()>& chooseStream) {
    const MutexLock lock(copyMutex_);
    if (copy_) return *copy_;
    const c10::Stream callers = currentStream(device_);
    const c10::Stream stream = chooseStream();
    const c10::StreamGuard onStream(stream);
    WIGWAG_REQUIRE(!isCapturing(stream), "a receive from before a capture cannot end inside it");
    tensorFree_.block(stream);
    keepFor(stream, operation_.staging.storages());
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    // Only a copy keeps the pool from reusing the block, and its flag, while the stream waits.
    const at::Tensor byte = pinned_->message.bytes() == 0
                                ? at::empty({1}, at::TensorOptions(at::kByte).device(device_))
                                : at::Tensor();
    at::Tensor hasFailed;  // read before the copy, after which the pool may reuse the block
    payload_.copyFrom(pinned_->bytes(), [&] {
      awaitMessage(stream, callers);
      if (operation_.staging.mayWriteWeights())
        hasFailed = isRaised(deviceView(pinned_->hasFailed), device_);
    });
    if (byte.defined()) byte.copy_(pinned_->block.slice(0, 0, 1), /*non_blocking=*/true);
    if (hasFailed.defined()) {
      operation_.staging.writeBackUnless(hasFailed);
    } else {
      operation_.staging.writeBack();
    }
    copy_ = c10::make_intrusive<CudaWork>(rank_, operation_, stream);
    return *copy_;
  }

  const TorchOp operation_;
  const at::Device device_;
  const std::chrono::milliseconds timeout_;
  const Counter inFlight_;
  const CudaPayload payload_;
  const c10::Event tensorFree_;
  const std::shared_ptr<PinnedMessage> pinned_;
  std::atomic<bool> isWaitedFor_ = false;  // by a stream of the program's
  Mutex copyMutex_;
  c10::intrusive_ptr<CudaWork> copy_ WIGWAG_GUARDED_BY(copyMutex_);
};

CudaP2p::CudaP2p(host::HostBackend& host) : host_(host) {
  // Loads the kernels now: CUDA cannot load one while a stream waits.
  CudaPayload::loadKernels(at::kCUDA);
  const PinnedMessage pinned(P2pOp{}, ConstBuffer(), {});
  const CudaStream stream;
  writeFlag(deviceView(pinned.flag), 1, *stream);
  waitFlag(deviceView(pinned.flag), 1, *stream);
  stream.synchronize();
  poster_ = std::jthread([this] { postSends(); });
}

CudaP2p::~CudaP2p() {
  const MutexLock lock(mutex_);
  isStopping_ = true;
  wake_.notifyOne();
}

WorkPtr CudaP2p::run(TorchOp&& operation) {
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  makeRoom();
  const P2pOp op = operation.messages.front();
  WorkPtr work;
  starter_.startInOrder(host_.communicator(), {&op, 1}, [&] {
    work = op.isSend ? send(operation) : receive(std::move(operation));
  });
  return work;
}

WorkPtr CudaP2p::send(const TorchOp& operation) {
  const P2pOp& op = operation.messages.front();
  const at::Device device = operation.staging.device();
  const c10::Stream stream = currentStream(device);
  const CudaPayload payload(op, device);
  const auto pinned = std::make_shared<PinnedMessage>(op, payload.shape(), operation.recorded);
  pinned->joinEpoch({inFlight_.take()});
  operation.staging.load();
  payload.copyTo(pinned->bytes());
  streamWriteFlag(deviceView(pinned->flag), 1, handleOf(stream));
  {
    const MutexLock lock(mutex_);
    unposted_.push_back(pinned);
    sends_.push_back(pinned);
  }
  wake_.notifyOne();
  return c10::make_intrusive<CudaWork>(host_.communicator().rank(), operation, stream);
}

WorkPtr CudaP2p::receive(TorchOp&& operation) {
  auto work = c10::make_intrusive<ReceiveWork>(host_, inFlight_, std::move(operation));
  const MutexLock lock(mutex_);
  receives_.push_back(work);
  return work;
}

// Hands each message to the host communicator once its stream has filled it. A peer's stream may be
// waiting for this thread, so it never calls CUDA, not even by freeing a message.
void CudaP2p::postSends() {
  pthread_setname_np(pthread_self(), "wigwag-sends");
  MutexLock lock(mutex_);
  for (;;) {
    while (unposted_.empty() && !isStopping_) wake_.wait(lock);
    if (isStopping_) return;
    PinnedMessage& pinned = *unposted_.front();  // `sends_` keeps it until it is posted
    unposted_.pop_front();
    lock.unlock();
    try {
      detail::waitUntil([&] { return pinned.isRaised() || isStopping_; });
      if (isStopping_) return;
      post(pinned);
    } catch (const std::exception& error) {
      host_.abort(error.what());
      pinned.end(std::current_exception());
    }
    pinned.posted = true;
    lock.lock();
  }
}

void CudaP2p::post(PinnedMessage& pinned) {
  if (pinned.hasEpochFailed()) {
    throw AbortError(
        "a send on the GPU came after a failed call, and may have had that one's output as its "
        "input");
  }
  const ScopedCallLabel label(pinned.label);
  pinned.request = host_.communicator().sendAsync(pinned.message, pinned.peer, pinned.tag);
  pinned.request.setTimeout(host_.timeout());
  pinned.request.onDone([&pinned](const std::exception_ptr& error) { pinned.end(error); });
}

// Returns the bytes of the messages that are still in flight.
std::size_t CudaP2p::freeEnded() {
  MutexLock lock(mutex_);
  const auto sent = takeIf(sends_, [](const std::shared_ptr<PinnedMessage>& pinned) {
    return pinned->posted && pinned->request.isDone();
  });
  const auto received = takeIf(receives_, [](const c10::intrusive_ptr<ReceiveWork>& work) {
    return work->pinned().isRaised();
  });
  std::size_t bytes = 0;
  for (const auto& pinned : sends_) bytes += pinned->message.bytes();
  for (const auto& work : receives_) bytes += work->pinned().message.bytes();
  lock.unlock();
  for (const auto& work : received) work->copyAside();  // in case nobody waits for it
  return bytes;
}

// Above the limit of pinned memory, waits for some to come back. If none does, the limit grows.
void CudaP2p::makeRoom() {
  const std::size_t before = freeEnded();
  if (before <= pinnedLimit_) return;
  const auto hasRoom = [&] { return before <= pinnedLimit_ || freeEnded() < before; };
  if (!interpreter::waitUntil(hasRoom, Clock::now() + timing::kTorchPinnedMemoryWait))
    pinnedLimit_ = 2 * before;
}

bool CudaP2p::isIdle() {
  freeEnded();
  const MutexLock lock(mutex_);
  return sends_.empty() &&
         std::ranges::none_of(receives_, [](const auto& work) { return work->isWaitedFor(); });
}

void CudaP2p::drain() {
  interpreter::waitUntil([this] { return isIdle(); });
}

}  // namespace wigwag::python::cuda
