#include "gloo_cuda/p2p/staging_memory.h"

namespace wigwag::detail::gpu::p2p {

std::shared_ptr<StagingMemory> StagingMemory::of(devices::Device& device, std::size_t bytes) {
  static struct {
    Mutex mutex;
    std::map<Word, std::weak_ptr<StagingMemory>> byContext WIGWAG_GUARDED_BY(mutex);
  } all;
  const MutexLock lock(all.mutex);
  std::weak_ptr<StagingMemory>& known = all.byContext[device.info().context];
  std::shared_ptr<StagingMemory> staging = known.lock();
  if (!staging || staging->isRetired_)
    known = staging = std::make_shared<StagingMemory>(device, bytes);
  return staging;
}

StagingMemory::StagingMemory(devices::Device& device, std::size_t bytes)
    : bytes_(bytes),
      memory_(device.allocateUninitialised(bytes)),
      handle_(device.exportMemory(memory_)) {}

std::optional<std::size_t> StagingMemory::take(std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  const MutexLock lock(mutex_);
  std::size_t gap = 0;
  for (const auto& [start, end] : taken_) {
    if (gap + bytes <= start) break;
    gap = schedule::roundUp(end, kAlignment);
  }
  if (gap + bytes > bytes_) return std::nullopt;
  taken_.emplace(gap, gap + bytes);
  return gap;
}

void StagingMemory::giveBack(std::size_t offset) {
  const MutexLock lock(mutex_);
  taken_.erase(offset);
}

}  // namespace wigwag::detail::gpu::p2p
