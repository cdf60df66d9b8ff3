#include "gloo_cuda/p2p/p2p.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "core/os/system.h"
#include "core/wait.h"
#include "gloo_cuda/devices/cuda_device.h"
#include "gloo_cuda/p2p/incoming_message.h"
#include "gloo_cuda/p2p/outgoing_message.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag::detail::gpu::p2p {
namespace {

class P2p final : public CudaP2p {
 public:
  P2p(Communicator& world, std::shared_ptr<Context> context)
      : context_(std::move(context)),
        peers_(communicator::Group::of(world), *context_),
        endpoint_{communicator::Group::of(world), *context_, peers_},
        thread_(os::startThread("wigwag-p2p", [this] { serve(); })) {}

  ~P2p() override {
    isStopping_ = true;
    context_->wake();
    thread_.join();
    freeEnded();
    for (const auto& message : receives_) message->close();
    for (const auto& message : sends_) message->close();
  }

  void send(const ConstArrayDescriptor& data, int destination, std::int64_t tag,
            cudaStream_t stream, OnEnd onEnd) override {
    const api::DeviceArray array = prepare(data, Access::kRead);
    endpoint_.group.tagMatcher().checkPeer("send", destination);
    endpoint_.group.health().check("send");
    context_->requireUsable(stream);
    auto message = std::make_shared<OutgoingMessage>(endpoint_, array, destination, tag, stream,
                                                     std::move(onEnd));
    const MutexLock lock(mutex_);
    newSends_.push_back(message.get());
    sends_.push_back(std::move(message));
    context_->wake();
  }

  std::shared_ptr<Receive> receive(const ArrayDescriptor& data, int source,
                                   std::int64_t tag) override {
    auto message = std::make_shared<IncomingMessage>(context_, endpoint_.group,
                                                     prepare(data, Access::kWrite), source, tag);
    const MutexLock lock(mutex_);
    receives_.push_back(message);
    if (!message->isLarge()) return message;
    newReceives_.push_back(message.get());
    context_->wake();
    return message;
  }

  std::size_t bytesOfSends() override {
    freeEnded();
    const MutexLock lock(mutex_);
    std::size_t bytes = 0;
    for (const auto& message : sends_) bytes += message->bytes();
    return bytes;
  }

  std::size_t bytesOfReceives() override {
    freeEnded();
    const MutexLock lock(mutex_);
    std::size_t bytes = 0;
    for (const auto& message : receives_) bytes += message->pinnedBytes();
    return bytes;
  }

  bool isIdle() override { return hasNone(&IncomingMessage::isUnfinished); }

  bool pollUntilIdle() override {
    if (hasNone(&IncomingMessage::isUnderWay)) return true;
    if (context_->device->isLost()) endpoint_.group.health().abort("its CUDA context has failed");
    const MutexLock lock(mutex_);
    for (const auto& message : sends_) {
      if (message->markAwaited()) context_->wake();
    }
    return false;
  }

 private:
  api::DeviceArray prepare(const ConstArrayDescriptor& data, Access access) {
    freeEnded();
    peers_.mapOthers();
    return context_->describe(data, access, endpoint_.group.roster().globalRank());
  }

  // No send, and no such receive.
  bool hasNone(bool (IncomingMessage::*isBusy)() const) {
    freeEnded();
    const MutexLock lock(mutex_);
    return sends_.empty() && std::ranges::none_of(receives_, isBusy);
  }

  void freeEnded() {
    context_->freeUnused();
    const auto isOver = [](const auto& message) { return message->isOver.load(); };
    MutexLock lock(mutex_);
    const auto sent = takeIf(sends_, isOver);
    const auto received = takeIf(receives_, isOver);
    lock.unlock();
  }

  void serve() noexcept {
    Backoff backoff(Oversubscription::kNone);
    Clock::time_point lastWake;
    for (Word seen = 0; !isStopping_;) {
      if (const Word wakes = context_->wakes(); std::exchange(seen, wakes) != wakes) {
        takeNew();
        backoff.reset();
        lastWake = Clock::now();
      }
      const bool awaitsStream = advance();
      if (!(unpacked_.empty() && moving_.empty()) && backoff.pause()) continue;
      const Clock::time_point now = Clock::now();
      if (!isStopping_)
        context_->sleep(
            seen, awaitsStream ? now + timing::kMemoryPoll.after(now - lastWake) : Deadline::max());
    }
  }

  void takeNew() {
    const MutexLock lock(mutex_);
    unpacked_.insert(unpacked_.end(), newSends_.begin(), newSends_.end());
    moving_.insert(moving_.end(), newReceives_.begin(), newReceives_.end());
    newSends_.clear();
    newReceives_.clear();
  }

  // A channel's sends are posted in the order of their calls. Gives whether any message awaits its
  // stream.
  bool advance() {
    const bool hasFailed = endpoint_.group.health().hasFailed();
    std::set<std::pair<int, std::int64_t>> held;
    std::erase_if(unpacked_, [&](OutgoingMessage* message) {
      const bool isDue = hasFailed || (message->isPacked() && !held.contains(message->channel()));
      isDue ? moving_.push_back(message) : static_cast<void>(held.insert(message->channel()));
      return isDue;
    });
    bool awaitsStream = !unpacked_.empty();
    std::erase_if(moving_, [&](Message* message) {
      const Awaited awaited = message->advance(endpoint_);
      awaitsStream = awaitsStream || awaited == Awaited::kStream;
      if (awaited == Awaited::kNothing) message->isOver = true;
      return awaited == Awaited::kNothing;
    });
    return awaitsStream;
  }

  const std::shared_ptr<Context> context_;
  Peers peers_;
  const Endpoint endpoint_;

  Mutex mutex_;
  std::vector<std::shared_ptr<OutgoingMessage>> sends_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<IncomingMessage>> receives_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<OutgoingMessage*> newSends_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<Message*> newReceives_ WIGWAG_GUARDED_BY(mutex_);

  // The thread's own.
  std::vector<OutgoingMessage*> unpacked_;
  std::vector<Message*> moving_;

  std::atomic<bool> isStopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<CudaP2p> makeP2p(Communicator& world, std::unique_ptr<devices::Device> device,
                                 const CudaFailureDomain& domain,
                                 CudaP2p::PinnedAllocator allocatePinned, Sizes sizes) {
  if (!allocatePinned) throw ArgumentError("CudaP2p::create needs an allocator of pinned memory");
  return std::make_unique<P2p>(world, std::make_shared<Context>(std::move(device), domain,
                                                                std::move(allocatePinned), sizes));
}

}  // namespace wigwag::detail::gpu::p2p

std::unique_ptr<wigwag::CudaP2p> wigwag::CudaP2p::create(Communicator& world,
                                                         const CudaFailureDomain& domain,
                                                         PinnedAllocator allocatePinned) {
  using namespace detail::gpu;
  return p2p::makeP2p(world, devices::makeCudaDevice(runtime::currentDevice()), domain,
                      std::move(allocatePinned));
}
