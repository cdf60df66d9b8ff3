#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/mutex.h"
#include "core/os/shared_memory.h"
#include "transport/verbs/memory_registry.h"

namespace wigwag::detail::verbs {

class RingBlock;

// The part of the memory limit that a group sets aside for the rings of its links. A rank links to
// few of its peers, so the pool is sized for those few, however large the group is. Memory is
// pinned as each link is made. Thread-safe.
class RingPool : public std::enable_shared_from_this<RingPool> {
 public:
  // For the two rings of one link.
  static constexpr std::size_t kLeastBlock = std::size_t{16} << 10;
  static constexpr std::size_t kMostBlock = std::size_t{1} << 20;
  // A link takes at most one part in this many of what is free, unless fewer peers are left.
  static constexpr std::size_t kPlannedLinks = 16;

  // Takes over `grant`, which must be at least kLeastBlock for each planned link. Throws
  // ResourceError, and then leaves it, if the rings' part of it could not be pinned now.
  RingPool(Devices devices, std::size_t peers, MemoryBudget::Grant& grant,
           const MemoryBudget& budget);

  // The part of the grant that is not for rings.
  std::size_t unused() const { return grant_.bytes() - bytes_; }

  // Blocks get smaller as the pool empties. After that each is the smallest, and is taken from the
  // rank's budget. Throws ResourceError.
  //
  // A link is replaced while it still has its block. The new block is as large, if the limits let
  // both be pinned, and is taken from the rank's budget until one of the two has gone.
  std::unique_ptr<RingBlock> takeBlock(std::uint64_t peer);

 private:
  friend class RingBlock;

  // What the blocks for one peer count towards.
  struct Share {
    std::size_t bytes = 0;                             // of one of them
    MemoryBudget::Grant grant{};                       // of those, if the pool was empty
    std::vector<MemoryBudget::Grant> furtherBlocks{};  // a grant for each of the others
  };

  std::unique_ptr<RingBlock> takeFurtherBlock(Share& share) WIGWAG_REQUIRES(mutex_);
  void giveBack(std::uint64_t peer);

  const Devices devices_;
  const std::size_t peers_;
  const std::size_t bytes_;
  MemoryBudget budget_;  // a copy draws on the same account
  MemoryBudget::Grant grant_;
  Mutex mutex_;
  std::size_t takenBytes_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::map<std::uint64_t, Share> shares_ WIGWAG_GUARDED_BY(mutex_);
};

// Pinned memory for one link. It has keys of its own, so no write for an earlier link can reach it.
// It is not pinned on devices that have failed, on which no later rail can be made.
class RingBlock {
 public:
  RingBlock(const Devices& devices, std::size_t bytes);
  ~RingBlock();

  std::span<std::byte> bytes() const { return {memory_.data(), memory_.size()}; }
  const Pin& pin() const { return pin_; }

 private:
  friend class RingPool;

  // Whose share it counts towards.
  std::shared_ptr<RingPool> pool_;
  std::uint64_t peer_ = 0;
  os::SharedMemory memory_;
  Pin pin_;
};

}  // namespace wigwag::detail::verbs
