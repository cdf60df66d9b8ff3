#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "algorithms/schedule/geometry.h"
#include "communicator/progress/progress.h"
#include "core/os/caches.h"
#include "core/os/shared_memory.h"
#include "transport/doorbell.h"

namespace wigwag::detail::engines {

// The shared memory through which the ranks of one host run collectives. They go through numbered
// steps: in each, a rank fills its slot, publishes it by setting its flag, waits for all the others
// to do so, and reads their slots.
//
// A rank has two slots and uses them in turn. Once it has seen everyone publish step k, all have
// finished reading step k - 1, so the slot of step k + 1 is free with no further signal.
//
// Two ranks have one slot each, and swap them at every step. Each then writes cache lines that it
// has just read, which is a quarter faster. So a rank never reads its own slot once it is
// published. Steps that use no slot do not count towards these turns.
class ShmBuffer {
 public:
  // A payload this small travels in the flag's own cache line.
  static constexpr std::size_t kInlineBytes = 48;
  // A step that uses no slot may pass this much, in that line and the next.
  static constexpr std::size_t kMessageBytes = 112;

  static std::size_t bytesFor(int size, std::size_t slotBytes);
  // The part of those bytes for `rank` to reserve: its slots, which the kernel then puts on that
  // rank's NUMA node. Rank 0's part also has the flags.
  static schedule::Extent partOf(int rank, int size, std::size_t slotBytes);

  // `memory` holds zeros. `slotBytes` is a multiple of 128.
  ShmBuffer(os::SharedMemory memory, int rank, int size, std::size_t slotBytes,
            const transport::Doorbell& doorbell, os::CacheSizes own = {});

  std::size_t slotBytes() const noexcept { return slotBytes_; }

  // L1 and L2 are those of the rank that came first. A host may have cores of several kinds, and
  // all ranks must cut a call alike.
  os::CacheSizes caches() const noexcept { return caches_; }
  // Whether buffers of this rank's, and as large ones of each other rank's, overflow the L3.
  bool outgrowsCaches(std::size_t bytes) const noexcept { return bytes >= caches_.thirdShare; }

  // This rank's slot for the step that it publishes next. All ranks pass the same `bytes`, the most
  // that any of them puts there.
  std::byte* ownSlot(std::size_t bytes) const noexcept {
    return bytes <= kInlineBytes ? ownMessage() : slot(rank_, turn_ + 1);
  }
  std::byte* ownMessage() const noexcept { return flag(rank_, step_ + 1).payload; }

  // All ranks pass the same `usesSlots`.
  void publish(std::uint64_t stamp, bool usesSlots = false) noexcept {
    turn_ += usesSlots ? 1 : 0;
    stamp_ = stamp;
    Flag& own = flag(rank_, ++step_);
    own.stamp = stamp;
    // Release: pairs with the acquire in `poll`, after which the other rank reads the slot.
    own.step.store(step_, std::memory_order_release);
    awaited_ = 0;
    if (header_->sleepers.load(std::memory_order_relaxed) != 0) ringSleepers();
  }

  enum class Arrival : std::uint8_t { kPending, kComplete, kMismatch };

  // Whether all ranks have published this step, and for the same call.
  Arrival poll() noexcept {
    for (; awaited_ < size_; ++awaited_) {
      if (awaited_ == rank_) continue;
      const Flag& theirs = flag(awaited_, step_);
      if (theirs.step.load(std::memory_order_acquire) != step_) {
        // So that the flags behind this one do not cost a miss each, one after another.
        for (int rank = awaited_ + 1; rank < size_; ++rank) __builtin_prefetch(&flag(rank, step_));
        return Arrival::kPending;
      }
      if (theirs.stamp != stamp_) return Arrival::kMismatch;
    }
    return Arrival::kComplete;
  }

  // The rank at which `poll` stopped.
  int firstAwaited() const noexcept { return awaited_; }
  std::vector<int> awaited() const;
  bool hasPublished(int rank) const noexcept;

  // Another rank's slot for the step that is complete.
  const std::byte* peerSlot(int rank, std::size_t bytes) const noexcept {
    return bytes <= kInlineBytes ? peerMessage(rank) : slot(rank, turn_);
  }
  const std::byte* peerMessage(int rank) const noexcept { return flag(rank, step_).payload; }

  // Whether the peer's slot is also the one that this rank fills next.
  bool swapsSlots(std::size_t bytes) const noexcept { return size_ == 2 && bytes > kInlineBytes; }

  // Starts to fetch `range` of the slot of a rank that has published.
  void prefetchPeerSlot(int rank, std::size_t bytes, schedule::Extent range) const noexcept {
    const std::byte* start = peerSlot(rank, bytes) + range.offset;
    if (size_ == 2) return os::prefetchToWrite(start, range.bytes);  // this rank fills it next
    os::prefetchToRead(start, range.bytes);
  }

  // Starts to take this rank's next slot out of the caches of those who read it last. Otherwise the
  // next flag would have to wait for that.
  void prefetchOwnSlot(std::size_t bytes) const noexcept {
    if (size_ > 2) os::prefetchToWrite(ownSlot(bytes), bytes);
  }

  // Whether any rank has called the second before an earlier step. Between two steps, all ranks
  // get the same answer: that rank's flag orders its note before their later looks.
  bool hasSeenSharedBuffer() const noexcept {
    const std::uint64_t since = header_->sharedSince.load(std::memory_order_relaxed);
    return since != 0 && since <= step_;
  }
  void noteSharedBuffer() noexcept {
    std::uint64_t none = 0;
    header_->sharedSince.compare_exchange_strong(none, step_ + 1, std::memory_order_relaxed);
  }

  // Asks the last rank that publishes this step to ring this one's doorbell. Call it before each
  // sleep, and `disarm` once the step is over.
  void arm(progress::SleepPlan& plan) noexcept;
  void disarm() noexcept {
    if (!armedAt_) return;
    armedAt_.reset();
    doorbells_[rank_].store(0);
    header_->sleepers.fetch_sub(1);
  }

 private:
  // Processors fetch cache lines in pairs, so what different ranks write lies 128 bytes apart.
  struct alignas(128) Flag {
    std::atomic<std::uint64_t> step;
    std::uint64_t stamp;
    std::byte payload[kMessageBytes];
  };

  struct alignas(128) Header {
    std::atomic<std::uint32_t> sleepers;
    std::atomic<std::uint64_t> caches;       // L1 and L2, or 0 until the first rank has come
    std::atomic<std::uint64_t> sharedSince;  // a step, or 0
  };

  static std::size_t doorbellBytes(int size);
  static std::size_t slotsOffset(int size);

  Flag& flag(int rank, std::uint64_t step) const noexcept {
    return flags_[2 * static_cast<std::size_t>(rank) + step % 2];
  }

  std::byte* slot(int rank, std::uint64_t turn) const noexcept {
    const auto owner = static_cast<std::size_t>(rank);
    return slots_ + (size_ == 2 ? (owner + turn) % 2 : 2 * owner + turn % 2) * slotBytes_;
  }

  void ringSleepers() noexcept;

  os::SharedMemory memory_;
  int rank_;
  int size_;
  std::size_t slotBytes_;
  const transport::Doorbell& doorbell_;
  Header* header_;
  std::atomic<std::uint64_t>* doorbells_;  // by rank: its address while it sleeps, otherwise 0
  Flag* flags_;
  std::byte* slots_;
  os::CacheSizes caches_;

  std::uint64_t step_ = 0;
  std::uint64_t turn_ = 0;  // how many steps have used slots
  std::uint64_t stamp_ = 0;
  int awaited_ = 0;
  std::optional<Clock::time_point> armedAt_;
};

}  // namespace wigwag::detail::engines
