#include "gloo_cuda/p2p/context.h"

#include <fmt/core.h>

#include <cstring>
#include <utility>

namespace wigwag::detail::gpu::p2p {

Context::Context(std::unique_ptr<devices::Device> ownDevice, const CudaFailureDomain& ownDomain,
                 CudaP2p::PinnedAllocator allocatePinned, Sizes ownSizes)
    : device(std::move(ownDevice)),
      domain(ownDomain),
      sizes(ownSizes),
      allocatePinned_(std::move(allocatePinned)) {}

Context::~Context() {
  freeUnused();
  for (Kept& kept : kept_) runtime::Reclaimer::adopt(std::move(kept.memory), kept.isUnused);
}

PinnedMemory Context::allocate(std::size_t bytes) const {
  if (bytes == 0) return {};
  const devices::Memory memory = allocatePinned_(bytes);
  return {memory, device->viewOf(memory.get())};
}

api::DeviceArray Context::describe(const ConstArrayDescriptor& array, Access access,
                                   int rank) const {
  const std::string_view what = access == Access::kRead ? "send" : "receive";
  api::DeviceArray described(array, access, what, rank, {});
  for (const std::byte* end : described.ends()) {
    if (device->reach(end) == devices::Device::Reach::kDirect) continue;
    throw ArgumentError(fmt::format(
        "{} on rank {}: the array is neither on this rank's GPU nor in pinned memory", what, rank));
  }
  return described;
}

void Context::requireUsable(devices::Stream stream) const {
  if (device->inspect(stream).capture != 0)
    throw ArgumentError("a message that is matched by its tag cannot be captured");
}

protocol::MessageCopy Context::copyOf(const api::DeviceArray& array) const {
  protocol::MessageCopy copy{.array = static_cast<std::byte*>(array.view().data()),
                             .bytes = array.view().bytes(),
                             .chunkBytes = sizes.chunk};
  std::memcpy(&copy.layout, array.layout().data(), array.layout().size_bytes());
  return copy;
}

int Context::blocksFor(std::size_t bytes) const {
  constexpr std::size_t kLeastBlockBytes = 16 << 10;
  const std::size_t most = std::size_t{2} * device->info().multiprocessors;
  return static_cast<int>(std::clamp<std::size_t>(bytes / kLeastBlockBytes, 1, most));
}

void Context::keepUntil(std::shared_ptr<MessageMemory> memory, const Word& flag, Word value) {
  const MutexLock lock(mutex_);
  kept_.push_back({std::move(memory), [&flag, value] { return loadWord(flag) == value; }});
}

void Context::freeUnused() {
  MutexLock lock(mutex_);
  const auto unused = takeIf(kept_, [](const Kept& kept) { return kept.isUnused(); });
  lock.unlock();
}

void Context::wake() {
  const MutexLock lock(mutex_);
  ++wakes_;
  woken_.notifyOne();
}

void Context::sleep(Word seen, Deadline deadline) {
  MutexLock lock(mutex_);
  while (wakes_ == seen && woken_.waitUntil(lock, deadline)) {
  }
}

}  // namespace wigwag::detail::gpu::p2p
