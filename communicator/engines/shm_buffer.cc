#include "communicator/engines/shm_buffer.h"

#include <algorithm>
#include <utility>

#include "core/timing.h"

namespace wigwag::detail::engines {

std::size_t ShmBuffer::doorbellBytes(int size) {
  return schedule::roundUp(size * sizeof(std::uint64_t), alignof(Flag));
}

std::size_t ShmBuffer::slotsOffset(int size) {
  return sizeof(Header) + doorbellBytes(size) + 2 * static_cast<std::size_t>(size) * sizeof(Flag);
}

std::size_t ShmBuffer::bytesFor(int size, std::size_t slotBytes) {
  const schedule::Extent last = partOf(size - 1, size, slotBytes);
  return last.offset + last.bytes;
}

schedule::Extent ShmBuffer::partOf(int rank, int size, std::size_t slotBytes) {
  const std::size_t bytes = (size == 2 ? 1 : 2) * slotBytes;
  if (rank == 0) return {0, slotsOffset(size) + bytes};
  return {slotsOffset(size) + static_cast<std::size_t>(rank) * bytes, bytes};
}

ShmBuffer::ShmBuffer(os::SharedMemory memory, int rank, int size, std::size_t slotBytes,
                     const transport::Doorbell& doorbell, os::CacheSizes own)
    : memory_(std::move(memory)),
      rank_(rank),
      size_(size),
      slotBytes_(slotBytes),
      doorbell_(doorbell),
      header_(reinterpret_cast<Header*>(memory_.data())),
      doorbells_(reinterpret_cast<std::atomic<std::uint64_t>*>(header_ + 1)),
      flags_(reinterpret_cast<Flag*>(memory_.data() + sizeof(Header) + doorbellBytes(size))),
      slots_(memory_.data() + slotsOffset(size)) {
  std::uint64_t none = 0;
  header_->caches.compare_exchange_strong(none, std::uint64_t{own.first} << 32 | own.second);
  const std::uint64_t agreed = header_->caches.load();
  caches_ = {static_cast<std::uint32_t>(agreed >> 32), static_cast<std::uint32_t>(agreed),
             own.thirdShare};
}

bool ShmBuffer::hasPublished(int rank) const noexcept {
  return flag(rank, step_).step.load() == step_;
}

std::vector<int> ShmBuffer::awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!hasPublished(rank)) ranks.push_back(rank);
  }
  return ranks;
}

// `publish` has no fence between its store and its look at the sleepers, so a rank that publishes
// at the very moment that this one arms may miss it, and be missed. Closing that gap takes either
// the fence, which every call would pay for, or membarrier(2) here, which under gVisor blocks for
// many milliseconds. So this rank looks at the flags again instead. It stays armed between its
// sleeps, so that the gap opens once in a step, just before the shortest of them.
void ShmBuffer::arm(progress::SleepPlan& plan) noexcept {
  const Clock::time_point now = Clock::now();
  // Each time, since a late ring for the step before takes the address away.
  doorbells_[rank_].store(doorbell_.address(), std::memory_order_relaxed);
  // Pairs with the read-modify-write in `ringSleepers`: either that rank sees the address, or
  // `poll` sees its flag. On Arm a load that only acquires may pass even a sequentially consistent
  // store.
  header_->sleepers.fetch_add(armedAt_ ? 0 : 1);
  if (!armedAt_) armedAt_ = now;
  if (poll() != Arrival::kPending) return plan.stayAwake();
  plan.wakeBy(now + std::clamp(now - *armedAt_, timing::kShmFirstRecheck, timing::kShmLastRecheck));
}

// Only the last rank to arrive rings, since nobody can go on before. The read-modify-write orders
// this rank's flag before its look at the others', so of two that arrive together one sees both.
void ShmBuffer::ringSleepers() noexcept {
  header_->sleepers.fetch_add(0);
  for (int rank = 0; rank < size_; ++rank) {
    if (!hasPublished(rank)) return;
  }
  for (int rank = 0; rank < size_; ++rank) {
    if (doorbells_[rank].load() == 0) continue;
    if (const std::uint64_t address = doorbells_[rank].exchange(0)) doorbell_.ring(address);
  }
}

}  // namespace wigwag::detail::engines
