#include "python/backend/cuda/cuda_backend.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <wigwag/cuda/communicator.h>

#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "python/backend/common.h"
#include "python/backend/cuda/cuda_domain.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/cuda/cuda_timeouts.h"
#include "python/backend/cuda/cuda_work.h"
#include "python/backend/cuda/tagged_messages.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::cuda {
namespace {

void enqueueMessages(CudaCommunicator& group, const std::vector<P2pOp>& messages,
                     cudaStream_t stream) {
  std::vector<CudaSend> sends;
  std::vector<CudaReceive> receives;
  for (const P2pOp& op : messages) {
    // A GPU message compares only bytes and labels.
    const ScopedCallLabel label({.type = static_cast<std::uint32_t>(op.dtype)});
    if (op.array) {  // and so the only one
      return op.isSend ? group.sendArray(*op.array, op.peer, stream)
                       : group.receiveArray(*op.array, op.peer, stream);
    }
    if (op.isSend) {
      sends.push_back({op.buffer, op.peer});
    } else {
      receives.push_back({op.buffer, op.peer});
    }
  }
  group.sendReceive(sends, receives, stream);
}

// Those that follow each other with one label go together.
void enqueueCollectives(CudaCommunicator& group, std::span<const OwnedCollectiveOp> ops,
                        cudaStream_t stream) {
  c10::SmallVector<CollectiveOp, 1> together;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    together.push_back(static_cast<const CollectiveOp&>(ops[i]));
    if (i + 1 < ops.size() && ops[i + 1].label == ops[i].label) continue;
    const ScopedCallLabel label(ops[i].label);
    group.runTogether(together, stream);
    together.clear();
  }
}

// Collectives go to a CudaCommunicator. So do messages that are being captured, and those that NCCL
// carries. Other messages go to TaggedMessages, which keeps no order with the group's other
// calls, and needs no set-up by the ranks that take no part.
class StreamBackend final : public CudaBackend {
 public:
  explicit StreamBackend(host::HostBackend& host) : host_(host) {}

  void connect(at::Device device) override { connectionOn(device); }

  void bind(at::Device device) override { sendsOverNccl_ = connectionOn(device)->group.usesNccl(); }

  std::optional<at::Device> ncclDevice() override {
    return sendsOverNccl_ ? std::optional(connection()->side.device()) : std::nullopt;
  }

  std::optional<c10::Stream> asyncStream() override {
    const auto connected = connection();
    return connected ? std::optional(connected->side) : std::nullopt;
  }

  WorkPtr run(TorchOp&& operation) override try {
    const at::TensorList held = operation.staging.held();
    RECORD_FUNCTION(operation.name, std::vector<c10::IValue>(held.begin(), held.end()));
    const at::Device device = operation.staging.device();
    const c10::DeviceGuard onDevice(device);
    if (isUpdatingWeights) prepareForUpdate(device);
    beginCudaCall(device);
    check();
    operation.carryOriginOfCallback();
    if (!operation.isMessage()) return enqueue(operation);
    const P2pOp& op = operation.messages.front();
    if (isCapturing(currentStream(device))) {
      WIGWAG_REQUIRE(op.tag == 0 && op.peer != kAnySource,
                     "a message in a CUDA graph must have tag 0 and name its peer");
    } else if (op.tag != 0 || !sendsOverNccl_) {
      return tagged().run(std::move(operation));
    }
    WIGWAG_REQUIRE(op.peer != kAnySource,
                   "NCCL carries this group's CUDA messages with tag 0, and cannot receive from "
                   "any source. Give the message another tag, on both sides");
    return addToBatch(operation) ? nullptr : enqueueInOrder(operation);
  } catch (const Error&) {
    host_.recordIfInCallback(std::current_exception());
    throw;
  }

  void startBatch() override {
    const MutexLock lock(mutex_);
    batch_ = Batch();
  }

  WorkPtr endBatch() override try {
    const std::optional<Batch> batch = takeBatch();
    if (!batch || batch->merged.messages.empty()) return nullptr;
    const c10::DeviceGuard onDevice(batch->merged.staging.device());
    WorkPtr work = enqueueInOrder(batch->merged);
    for (const RecordedCall& call : batch->recorded) call.completeWith(mark(connection()->side));
    return work;
  } catch (const Error&) {
    host_.recordIfInCallback(std::current_exception());
    throw;
  }

  void dropBatch() override { takeBatch(); }

  void finishCollectives(std::chrono::milliseconds timeout) override {
    const auto connected = connection();
    if (!connected) return;
    if (timeout.count() > 0 && !areStreamsIdle()) {
      const c10::DeviceGuard onDevice(connected->side.device());
      for (const c10::Stream stream : {connected->side, currentStream(connected->side.device())}) {
        connected->timeouts.limit(timeout, stream);
      }
    }
    try {
      interpreter::waitUntil([this] { return areStreamsIdle(); });
    } catch (...) {
      abort("interrupted while it waited for the GPU");
      throw;
    }
  }

  std::exception_ptr errorOfCallsInFlight() override {
    try {
      if (hasCallsInFlight()) check();
      return nullptr;
    } catch (const Error&) {
      return std::current_exception();
    }
  }

  bool isIdle() override {
    TaggedMessages* const started = startedTagged_;
    return areStreamsIdle() && (started == nullptr || started->isIdle());
  }

  bool mayBeWaitedFor() override { return connection() || startedTagged_ != nullptr; }

  void drain() override {
    finishCollectives(c10d::kUnsetTimeout);
    if (TaggedMessages* const started = startedTagged_) started->drain();
  }

  void check() override {
    if (const auto connected = connection()) connected->group.check();
    host_.check();
  }

  void abort(std::string_view reason) override {
    if (hasCallsInFlight()) noteOwnAbort();
    if (const auto connected = connection()) connected->group.abort(reason);
    host_.abort(reason);
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    if (const auto connected = connection()) connected->timeouts.setUsual(timeout);
  }

 private:
  struct Connection {
    Connection(host::HostBackend& host, at::Device device)
        : group(host.communicator(), cudaDomain()),
          timeouts(group, host.timeout()),
          side(sideStream(device)) {}

    CudaCommunicator group;
    CudaTimeouts timeouts;
    const c10::Stream side;                   // where asynchronous operations run
    std::atomic<bool> isWritingBack = false;  // one of those may be, and no later call has waited
  };

  struct Batch {
    TorchOp merged{"wigwag:send_recv", c10d::OpType::SEND};
    std::vector<RecordedCall> recorded;
    std::thread::id thread = std::this_thread::get_id();
  };

  std::optional<Batch> takeBatch() {
    const MutexLock lock(mutex_);
    return std::exchange(batch_, std::nullopt);
  }

  std::shared_ptr<Connection> connection() {
    const MutexLock lock(mutex_);
    return connection_;
  }

  std::shared_ptr<Connection> connectionOn(at::Device device) {
    const MutexLock oneAtATime(connecting_);
    std::shared_ptr<Connection> connected = connection();
    if (!connected) {
      const c10::DeviceGuard onDevice(device);
      WIGWAG_REQUIRE(!isCapturing(currentStream(device)),
                     "a group's first CUDA call allocates memory, so it cannot be captured. Run a "
                     "collective first, or pass device_id= to init_process_group");
      connected = std::make_shared<Connection>(host_, device);
      const MutexLock lock(mutex_);
      connection_ = connected;
    }
    WIGWAG_REQUIRE(connected->side.device() == device, "this rank of the group works on ",
                   connected->side.device(), ", but got a tensor on ", device,
                   ". Use one group for each GPU of a process");
    return connected;
  }

  TaggedMessages& tagged() {
    std::call_once(taggedOnce_, [this] { startedTagged_ = &tagged_.emplace(host_); });
    return *startedTagged_;
  }

  bool addToBatch(const TorchOp& operation) {
    const MutexLock lock(mutex_);
    if (!batch_ || batch_->thread != std::this_thread::get_id()) return false;
    TorchOp& merged = batch_->merged;
    merged.staging.merge(operation.staging);
    P2pOp& op = merged.messages.emplace_back(operation.messages.front());
    // Messages that move together must be plain buffers.
    if (std::exchange(op.array, std::nullopt))
      op.stageBuffer(merged.staging, operation.results.front());
    merged.results.append(operation.results);
    if (operation.recorded.slot) batch_->recorded.push_back(operation.recorded);
    return true;
  }

  // The library orders a group's calls across streams, but knows nothing of the copies around them.
  static void orderCopies(Connection& connected, const TorchOp& operation, c10::Stream callers) {
    if (operation.async) {
      if (operation.staging.hasWriteBacks()) connected.isWritingBack = true;
    } else if ((connected.isWritingBack.exchange(false) || operation.staging.hasLoads()) &&
               isCapturing(connected.side) == isCapturing(callers)) {
      mark(connected.side).block(callers);
    }
  }

  WorkPtr enqueueInOrder(const TorchOp& operation) {
    WorkPtr work;
    messages_.startInOrder(host_.communicator(), operation.messages,
                           [&] { work = enqueue(operation); });
    return work;
  }

  WorkPtr enqueue(const TorchOp& operation) {
    const at::Device device = operation.staging.device();
    const std::shared_ptr<Connection> connected = connectionOn(device);
    const c10::Stream callers = currentStream(device);
    const c10::Stream stream = operation.async ? connected->side : callers;
    if (operation.async) mark(callers).block(stream);
    orderCopies(*connected, operation, callers);
    const c10::StreamGuard onStream(stream);
    const CudaFailureDomain::Epoch epoch = cudaDomain().epoch();
    try {
      operation.staging.load();
      operation.isMessage()
          ? enqueueMessages(connected->group, operation.messages, handleOf(stream))
          : enqueueCollectives(connected->group, operation.collectives, handleOf(stream));
    } catch (...) {
      if (operation.async && !isCapturing(stream)) keepFor(stream, operation.staging.storages());
      throw;
    }
    if (operation.hasOwnTimeout() && !isCapturing(stream)) {
      connected->timeouts.limit(operation.timeout, stream);
    }
    operation.staging.writeBackOnGpu(
        [&] { return isRaised(cudaDomain().failureFlag(epoch), device); });
    if (operation.recorded.slot && !isCapturing(stream))
      operation.recorded.completeWith(mark(stream));
    if (!operation.async) {
      awaitCudaCallsIfUpdating();
      return nullptr;
    }
    const auto check = [weak = std::weak_ptr(connected)] {
      if (const auto alive = weak.lock()) alive->group.check();
    };
    auto work = c10::make_intrusive<CudaWork>(connected->group.rank(), operation, stream, check,
                                              yieldToCallsSoFar(connected));
    work->keepUntilWaitedFor(operation.staging.storages(), callers);
    return work;
  }

  static std::function<void()> yieldToCallsSoFar(const std::shared_ptr<Connection>& connected) {
    if (!connected->group.isTimeSliced() || isCapturing(connected->side)) return {};
    return [weak = std::weak_ptr(connected), ticket = connected->group.ticket()] {
      const auto alive = weak.lock();
      if (!alive) return;
      const c10::DeviceGuard onDevice(alive->side.device());
      const c10::Stream stream = currentStream(alive->side.device());
      if (!isCapturing(stream)) alive->group.await(ticket, handleOf(stream));
    };
  }

  // Never calls CUDA.
  bool hasCallsInFlight() {
    const auto connected = connection();
    const TaggedMessages* const started = startedTagged_;
    return (connected && !connected->group.isIdle()) ||
           (started != nullptr && started->hasMessagesInFlight());
  }

  bool areStreamsIdle() {
    const auto connected = connection();
    return !connected ||
           (connected->side.query() && currentStream(connected->side.device()).query());
  }

  host::HostBackend& host_;
  host::MessageStarter messages_;
  // Guards the making of `connection_`, which waits for the peers, so `abort` must not need it.
  Mutex connecting_;
  Mutex mutex_;
  std::shared_ptr<Connection> connection_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<Batch> batch_ WIGWAG_GUARDED_BY(mutex_);
  std::atomic<bool> sendsOverNccl_ = false;
  std::once_flag taggedOnce_;
  std::optional<TaggedMessages> tagged_;
  std::atomic<TaggedMessages*> startedTagged_ = nullptr;
};

}  // namespace

bool isCapturingGraph() {
  if (!hasUsedCuda()) return false;
  const c10::DeviceIndex device = at::detail::getCUDAHooks().getCurrentDevice();
  return at::detail::getCUDAHooks().hasPrimaryContext(device) &&
         isCapturing(currentStream({at::kCUDA, device}));
}

std::unique_ptr<CudaBackend> makeCudaBackend(host::HostBackend& host) {
  return std::make_unique<StreamBackend>(host);
}

}  // namespace wigwag::python::cuda
