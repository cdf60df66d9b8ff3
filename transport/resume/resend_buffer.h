#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "core/memory_budget.h"
#include "core/mutex.h"
#include "transport/gather_cursor.h"

namespace wigwag::detail::resume {

struct Block {
  std::unique_ptr<std::byte[]> data;  // NOLINT(modernize-avoid-c-arrays): it is not cleared
  std::size_t size = 0;
  MemoryBudget::Grant grant;
};

// The memory in which all links of a rank keep bytes for resending. It takes at most a quarter of
// the memory limit, and only while it is in use, besides a thirty-second for the links' own blocks.
// Thread-safe.
class ResendPool {
 public:
  // `budget` must outlive the pool.
  ResendPool(MemoryBudget& budget, std::size_t memoryLimit);

  // Half of the pool, so that a peer that does not read leaves some for the others.
  std::size_t mostBlocksOfOneLink() const noexcept { return mostBlocks_ / 2; }

  // Sets the memory for the links' own blocks aside, unless that has been done.
  void reserve();
  // For a link to keep. Later links get smaller ones, and once the reserve is used up they draw on
  // the rest of the limit. With nothing left of that, a link still gets the smallest.
  Block takeOwn();

  // Nothing if the pool, the budget or the memory is used up.
  std::optional<Block> take(std::size_t wanted) noexcept;
  void giveBack(Block block) noexcept;

  // Frees the blocks that nobody has needed since the last call.
  void trim() noexcept;

 private:
  MemoryBudget& budget_;
  const std::size_t mostBlocks_;
  Mutex mutex_;
  MemoryBudget::Grant reserved_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<MemoryBudget> reserve_ WIGWAG_GUARDED_BY(mutex_);  // divides `reserved_`
  std::vector<Block> free_ WIGWAG_GUARDED_BY(mutex_);  // the last is the warmest in the cache
  std::size_t takenBytes_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::size_t fewestFree_ WIGWAG_GUARDED_BY(mutex_) = 0;
};

// The bytes of one direction that the peer has not acknowledged. It has one small block of its own,
// so that it works, though slowly, when the pool has none.
class ResendBuffer {
 public:
  explicit ResendBuffer(ResendPool& pool);
  ResendBuffer(const ResendBuffer&) = delete;
  ResendBuffer& operator=(const ResendBuffer&) = delete;
  ~ResendBuffer() { dropUpTo(end_); }

  // The position after the last byte.
  std::uint64_t end() const noexcept { return end_; }

  // Copies at most `limit` bytes from the front of `bytes`, and returns how many there was room
  // for.
  std::size_t append(transport::GatherCursor bytes, std::size_t limit);

  // The bytes from `position` to the end of their block.
  transport::Bytes at(std::uint64_t position) const noexcept;

  // A position beyond the end becomes the end.
  void dropUpTo(std::uint64_t position) noexcept;

 private:
  struct Part {
    Block block;
    std::uint64_t begin = 0;
    std::size_t used = 0;
    bool isOwn = false;
  };

  bool addBlock(std::size_t wanted);

  ResendPool& pool_;
  Block own_;  // empty while it is among the parts
  std::deque<Part> parts_;
  std::uint64_t end_ = 0;
};

}  // namespace wigwag::detail::resume
