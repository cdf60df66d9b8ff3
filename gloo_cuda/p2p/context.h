#pragma once

#include <wigwag/cuda/p2p.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "core/mutex.h"
#include "gloo_cuda/api/device_array.h"
#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu::p2p {

// All ranks have the same. The tests use smaller ones.
struct Sizes {
  // Below this, a header and a turn on the GPU cost more than the trip through the host.
  std::size_t leastLarge = 384 << 10;
  // Each chunk costs the receiver's stream a wait and a launch, on either route.
  std::size_t chunk = 8 << 20;
  std::size_t staging = CudaP2p::kStagingBytes;
};

struct PinnedMemory {
  devices::Memory onHost;
  std::byte* onDevice = nullptr;
};

// The memory of one message.
struct MessageMemory {
  PinnedMemory flags;
  PinnedMemory payload;  // none for a send that is staged
  devices::Memory staging;
};

// What the messages of one CudaP2p share. Receives keep it, so it knows nothing of the group.
class Context {
 public:
  Context(std::unique_ptr<devices::Device> ownDevice, const CudaFailureDomain& ownDomain,
          CudaP2p::PinnedAllocator allocatePinned, Sizes ownSizes);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  PinnedMemory allocate(std::size_t bytes) const;

  // These throw ArgumentError if a kernel could not use the array, or the stream.
  api::DeviceArray describe(const ConstArrayDescriptor& array, Access access, int rank) const;
  void requireUsable(devices::Stream stream) const;

  // The copy of all of `array`, with the other side left to the caller.
  protocol::MessageCopy copyOf(const api::DeviceArray& array) const;
  int blocksFor(std::size_t bytes) const;

  // Keeps `memory` until a stream has raised `flag`, which lies in it, to `value`.
  void keepUntil(std::shared_ptr<MessageMemory> memory, const Word& flag, Word value);
  void freeUnused();

  // For the thread that moves the messages on. `sleep` ends when the count of wakes is not `seen`.
  void wake();
  Word wakes() const { return wakes_; }
  void sleep(Word seen, Deadline deadline);

  const std::unique_ptr<devices::Device> device;
  const CudaFailureDomain domain;
  const Sizes sizes;

  // Held while a receive is enqueued. It also keeps the Reclaimer from freeing memory.
  Mutex launches;
  // Those that have been enqueued, and whose streams have not been released.
  std::atomic<int> awaitedReceives = 0;
  // Whether large receives are enqueued so that they can read a peer's StagingMemory. It becomes
  // true only while none is awaited.
  bool readsStaging WIGWAG_GUARDED_BY(launches) = false;

 private:
  struct Kept {
    std::shared_ptr<MessageMemory> memory;
    std::function<bool()> isUnused;
  };

  const CudaP2p::PinnedAllocator allocatePinned_;
  const runtime::Reclaimer::Registration registration_{launches,
                                                       [this] { return awaitedReceives == 0; }};
  Mutex mutex_;
  ConditionVariable woken_;
  std::atomic<Word> wakes_ = 0;  // written under the mutex
  std::vector<Kept> kept_ WIGWAG_GUARDED_BY(mutex_);
};

// Moves the elements for which `isTaken` holds to the result, to be freed outside the caller's
// lock.
template <class T, class Predicate>
std::vector<T> takeIf(std::vector<T>& from, Predicate isTaken) {
  const auto taken = std::partition(from.begin(), from.end(), std::not_fn(isTaken));
  std::vector<T> result(std::make_move_iterator(taken), std::make_move_iterator(from.end()));
  from.erase(taken, from.end());
  return result;
}

}  // namespace wigwag::detail::gpu::p2p
