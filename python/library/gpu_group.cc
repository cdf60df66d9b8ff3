#include "python/library/gpu_group.h"

#include <fmt/core.h>
#include <unistd.h>
#include <wigwag/cuda/communicator.h>
#include <wigwag/cuda/platform.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <complex>
#include <optional>
#include <utility>
#include <vector>

#include "core/call_labels.h"
#include "core/mutex.h"
#include "core/wait.h"
#include "python/library/exit_status.h"
#include "python/library/stream_capture.h"
#include "python/library/text.h"

namespace wigwag::python {
namespace {

using detail::Mutex;
using detail::MutexLock;
using Markers = std::vector<Request>;

template <class Action>
std::exception_ptr errorOf(const Action& action) noexcept try {
  action();
  return nullptr;
} catch (...) {
  return std::current_exception();
}

// Also true if the CUDA context has failed, since nothing runs then.
bool hasPassed(const CudaEvent& event) noexcept {
  bool isDone = true;
  errorOf([&] { isDone = event.isDone(); });
  return isDone;
}

// One element of the message's type, since the GPU compares only the numbers of bytes.
Buffer markerOf(const Message& message, std::complex<double>& storage) {
  const Buffer data = message.data;
  return {&storage, 1, data.type(), std::min(data.elementSize(), sizeof(storage))};
}

// Only typed pointers can make a list for `CudaCommunicator`. False if none of `Types` fits.
template <class... Types>
bool allreduceList(CudaCommunicator& gpu, std::span<const Buffer> replicas, const Reduction& op,
                   cudaStream_t stream) {
  const auto tryAs = [&]<class T>() {
    if (std::ranges::count(replicas, kDataTypeOf<T>, &Buffer::type) != std::ssize(replicas))
      return false;
    std::vector<CudaDevicePointer<T>> list;
    list.reserve(replicas.size());
    for (const Buffer one : replicas)
      list.push_back(
          CudaDevicePointer<T>::create(static_cast<T*>(one.data()), one.count(), stream));
    gpu.allreduce(list, op);
    return true;
  };
  return (tryAs.template operator()<Types>() || ...);
}

class CudaArrayGroup final : public GpuGroup, public std::enable_shared_from_this<CudaArrayGroup> {
 public:
  CudaArrayGroup(Communicator& world, int device, std::function<void()> interruptCheck)
      : world_(world), interruptCheck_(std::move(interruptCheck)), stream_(device) {}

  int device() const override { return stream_.getDeviceID(); }
  std::uintptr_t stream() const override { return reinterpret_cast<std::uintptr_t>(*stream_); }

  Started run(const CollectiveOp& op) override {
    return start({}, {}, [&](CudaCommunicator& gpu) { gpu.run(op, *stream_); });
  }
  Started allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) override;
  Started sendReceive(std::span<const Message> sends, std::span<const Message> receives) override;

  void setTimeout(std::chrono::milliseconds timeout) override {
    if (CudaCommunicator* const gpu = connected()) gpu->setTimeout(timeout);
  }
  void check() override { raise(failure()); }
  void finish() override;
  void markErrorsReported() override { isReported_ = true; }
  void close() noexcept override;

 private:
  class Call;

  [[noreturn]] void refuse(const std::string& complaint) const {
    throw ArgumentError(fmt::format("a GPU call on rank {}: {}", world_.globalRank(), complaint));
  }
  CudaCommunicator* connected() {
    const MutexLock lock(mutex_);
    return gpu_ ? &*gpu_ : nullptr;
  }

  // A call with no messages is a collective.
  Started start(std::span<const Message> sends, std::span<const Message> receives,
                const std::function<void(CudaCommunicator&)>& enqueue);
  Markers startMarkers(std::span<const Message> sends, std::span<const Message> receives);
  CudaCommunicator& connect();

  // False at the deadline. An interrupt is thrown only once the aborted calls have ended.
  bool await(const std::function<bool()>& isDone, detail::Deadline deadline);
  void drain();

  // Null unless the GPU calls have failed.
  std::exception_ptr failure();
  // The error of a call that has ended at `end`. The first answer for a call that succeeded stands.
  std::exception_ptr outcomeOf(std::uint64_t number, const CudaEvent& end);
  void raise(const std::exception_ptr& error);

  const pid_t owner_ = getpid();
  Communicator& world_;  // only until `close`
  const std::function<void()> interruptCheck_;
  const CudaStream stream_;
  std::complex<double> markerOut_;  // the widest type
  std::complex<double> markerIn_;

  Mutex starting_;  // keeps the markers in the order of the stream; may be held while waiting
  std::atomic<std::uint64_t> started_ = 0;
  std::atomic<bool> isReported_ = false;

  Mutex mutex_;
  std::optional<CudaCommunicator> gpu_ WIGWAG_GUARDED_BY(mutex_);
  std::exception_ptr failure_ WIGWAG_GUARDED_BY(mutex_);
  std::uint64_t succeeded_ WIGWAG_GUARDED_BY(mutex_) = 0;  // all calls up to this number have
  Markers abandoned_ WIGWAG_GUARDED_BY(mutex_);  // of failed calls, which peers may never match
};

class CudaArrayGroup::Call final : public GpuRequest {
 public:
  explicit Call(std::shared_ptr<CudaArrayGroup> owner)
      : group(std::move(owner)), end(group->device()) {}

  ~Call() override {
    const MutexLock lock(group->mutex_);
    for (Request& marker : markers) {
      if (!marker.isDone()) group->abandoned_.push_back(std::move(marker));
    }
  }

  bool isDone() const noexcept override {
    return hasPassed(end) && (std::ranges::all_of(markers, &Request::isDone) || group->failure());
  }

  void wait() const override { waitUntil(detail::Deadline::max()); }
  bool waitFor(std::chrono::milliseconds limit) const override {
    return waitUntil(detail::deadlineAfter(limit));
  }

  void setTimeout(std::chrono::milliseconds timeout) const override {
    for (const Request& marker : markers) marker.setTimeout(timeout);
  }

  Received received() const override {
    wait();
    return message;
  }

  const std::shared_ptr<CudaArrayGroup> group;
  CudaEvent end;
  std::uint64_t number = 0;
  Markers markers;
  Received message;

 private:
  // A marker's error comes first, since it names the call.
  bool waitUntil(detail::Deadline deadline) const {
    if (!group->await([this] { return isDone(); }, deadline)) return false;
    for (const Request& marker : markers) {
      if (marker.isDone()) group->raise(errorOf([&] { marker.wait(); }));
    }
    group->raise(group->outcomeOf(number, end));
    return true;
  }
};

GpuGroup::Started CudaArrayGroup::allreduceReplicas(std::span<const Buffer> replicas,
                                                    const Reduction& op) {
  return start({}, {}, [&](CudaCommunicator& gpu) {
    if (!allreduceList<bool, std::int8_t, std::uint8_t, std::int16_t, std::uint16_t, std::int32_t,
                       std::uint32_t, std::int64_t, std::uint64_t, Float8E4M3, Float8E5M2, Float16,
                       BFloat16, float, double, std::complex<float>, std::complex<double>>(
            gpu, replicas, op, *stream_)) {
      refuse("the replicas must all have one type, which can be reduced");
    }
  });
}

GpuGroup::Started CudaArrayGroup::sendReceive(std::span<const Message> sends,
                                              std::span<const Message> receives) {
  std::vector<CudaSend> out;
  std::vector<CudaReceive> in;
  const auto peerOf = [this](const Message& message) {
    if (message.peer < 0 || message.peer >= world_.size()) {
      refuse(
          fmt::format("the peer is {}, but must be from 0 to {}", message.peer, world_.size() - 1));
    }
    return message.peer;
  };
  for (const Message& message : sends) out.push_back({message.data, peerOf(message)});
  for (const Message& message : receives) in.push_back({message.data, peerOf(message)});
  return start(sends, receives, [&](CudaCommunicator& gpu) {
    if (!sends.empty() && sends[0].array != nullptr)
      return gpu.sendArray(*sends[0].array, sends[0].peer, *stream_);
    if (!receives.empty() && receives[0].array != nullptr)
      return gpu.receiveArray(*receives[0].array, receives[0].peer, *stream_);
    gpu.sendReceive(out, in, *stream_);
  });
}

// Markers follow the launch, so that a call which is refused leaves none. Only those of a first
// message go ahead, since a peer that waits for a host message would never come to `connect`.
GpuGroup::Started CudaArrayGroup::start(std::span<const Message> sends,
                                        std::span<const Message> receives,
                                        const std::function<void(CudaCommunicator&)>& enqueue) {
  const CudaDeviceGuard onDevice(device());
  if (isStreamCapturing(*stream_))
    refuse("it cannot be captured in a CUDA graph, since its error could not be raised");
  const MutexLock lock(starting_);
  check();
  auto call = std::make_unique<Call>(shared_from_this());
  if (!receives.empty()) call->message = {receives[0].peer, receives[0].data.count()};
  CudaCommunicator* gpu = connected();
  if (gpu == nullptr && sends.size() + receives.size() > 0)
    call->markers = startMarkers(sends, receives);
  try {
    enqueue(gpu != nullptr ? *gpu : connect());
    call->number = ++started_;
    call->end.record(*stream_);
    if (call->markers.empty()) call->markers = startMarkers(sends, receives);
  } catch (const std::exception& error) {
    const bool isRefusal = dynamic_cast<const ArgumentError*>(&error) != nullptr;
    if (isRefusal && call->markers.empty()) throw;
    // The arrays are about to be given back, so what was launched must end.
    if (!failure()) world_.abort(error.what());
    errorOf([this] { world_.check(); });
    errorOf([this] { drain(); });
    markErrorsReported();
    throw;
  }
  return call;
}

Markers CudaArrayGroup::startMarkers(std::span<const Message> sends,
                                     std::span<const Message> receives) {
  const ScopedCallLabel label(detail::kGpuCallLabel);
  Markers markers;
  for (const Message& message : receives)
    markers.push_back(world_.receiveAsync(markerOf(message, markerIn_), message.peer));
  for (const Message& message : sends)
    markers.push_back(world_.sendAsync(markerOf(message, markerOut_), message.peer));
  if (markers.empty()) markers.push_back(world_.barrierAsync());
  return markers;
}

CudaCommunicator& CudaArrayGroup::connect() {
  startMarkers({}, {}).front().wait();
  CudaCommunicator gpu(world_);
  const MutexLock lock(mutex_);
  return gpu_.emplace(std::move(gpu));
}

bool CudaArrayGroup::await(const std::function<bool()>& isDone, detail::Deadline deadline) {
  try {
    return detail::waitUntil(isDone, deadline, interruptCheck_);
  } catch (...) {
    if (const MutexLock lock(mutex_); gpu_) world_.abort("it was interrupted");
    markErrorsReported();
    detail::waitUntil(isDone);
    throw;
  }
}

// Afterwards, all calls so far have either succeeded for good or set `failure_`.
void CudaArrayGroup::drain() {
  const std::uint64_t last = started_;
  CudaEvent end(device());
  end.record(*stream_);
  await([&] { return hasPassed(end); }, detail::Deadline::max());
  outcomeOf(last, end);
}

void CudaArrayGroup::finish() {
  drain();
  check();
}

void CudaArrayGroup::close() noexcept {
  if (owner_ != getpid() || connected() == nullptr) return;
  errorOf([this] { drain(); });
  failure();
  MutexLock lock(mutex_);
  const std::optional<CudaCommunicator> leaving = std::exchange(gpu_, std::nullopt);
  const std::exception_ptr error = succeeded_ < started_ && !isReported_ ? failure_ : nullptr;
  lock.unlock();
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::exception& unseen) {
    logWarning(fmt::format("a GPU call failed, and its error was never raised: {}", unseen.what()));
    failAtExit();
  }
}

std::exception_ptr CudaArrayGroup::failure() {
  const MutexLock lock(mutex_);
  if (!gpu_ || failure_) return failure_;
  const CudaCommunicator& gpu = *gpu_;
  failure_ = errorOf([&] { gpu.check(); });
  return failure_;
}

std::exception_ptr CudaArrayGroup::outcomeOf(std::uint64_t number, const CudaEvent& end) {
  const std::exception_ptr lostContext = errorOf([&] { end.isDone(); });
  failure();
  const MutexLock lock(mutex_);
  if (number <= succeeded_) return nullptr;
  if (!failure_) failure_ = lostContext;
  if (!failure_) succeeded_ = number;
  return failure_;
}

// The failure may be the host communicator's, which would print it at its end unless it is asked.
void CudaArrayGroup::raise(const std::exception_ptr& error) {
  if (!error) return;
  markErrorsReported();
  if (const MutexLock lock(mutex_); gpu_) errorOf([this] { world_.check(); });
  std::rethrow_exception(error);
}

}  // namespace

std::shared_ptr<GpuGroup> makeGpuGroup(Communicator& world, int device,
                                       std::function<void()> interruptCheck) {
  if (cudaDeviceCount() == 0) throw CudaError(CudaPlatform::get().whyNoDevices());
  return std::make_shared<CudaArrayGroup>(world, device, std::move(interruptCheck));
}

}  // namespace wigwag::python
