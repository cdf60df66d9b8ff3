#include "transport/resume/resend_buffer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "transport/resume/frame.h"

namespace wigwag::detail::resume {
namespace {

constexpr std::size_t kLargestOwnBlock = kMostCopiedBytes / 2;
constexpr std::size_t kSmallestBlock = std::size_t{4} << 10;
constexpr std::size_t kReserveDivisor = 32;
// An own block takes at most this fraction of what is left of the reserve.
constexpr std::size_t kOwnBlockDivisor = 4;
constexpr std::size_t kPoolDivisor = 4;
// More than any network holds in flight.
constexpr std::size_t kLargestPool = std::size_t{1} << 30;

Block allocate(std::size_t size, MemoryBudget::Grant grant) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  return {std::make_unique_for_overwrite<std::byte[]>(size), size, std::move(grant)};
}

}  // namespace

ResendPool::ResendPool(MemoryBudget& budget, std::size_t memoryLimit)
    : budget_(budget),
      mostBlocks_(std::min(memoryLimit / kPoolDivisor, kLargestPool) / kMostCopiedBytes) {
  free_.reserve(mostBlocks_);
}

void ResendPool::reserve() {
  const MutexLock lock(mutex_);
  if (reserve_) return;
  const std::size_t wanted = std::max(budget_.limit() / kReserveDivisor, kLargestOwnBlock);
  reserved_ = budget_.grant(wanted, 0, kPoolDivisor);
  reserve_.emplace(reserved_.bytes());
}

Block ResendPool::takeOwn() {
  const MutexLock lock(mutex_);
  MemoryBudget::Grant grant;
  if (reserve_) grant = reserve_->grant(kLargestOwnBlock, 0, kOwnBlockDivisor);
  if (grant.bytes() < kSmallestBlock) grant = budget_.grant(kSmallestBlock, 0, 1);
  const std::size_t size = std::max(grant.bytes(), kSmallestBlock);
  return allocate(size, std::move(grant));
}

// With half of the pool taken, blocks are no larger than needed, so that many links get one.
std::optional<Block> ResendPool::take(std::size_t wanted) noexcept try {
  const MutexLock lock(mutex_);
  const std::size_t mostBytes = mostBlocks_ * kMostCopiedBytes;
  const std::size_t size = takenBytes_ < mostBytes / 2
                               ? kMostCopiedBytes
                               : std::clamp(wanted, kSmallestBlock, kMostCopiedBytes);
  if (takenBytes_ + size > mostBytes) return std::nullopt;
  Block block;
  if (!free_.empty()) {
    block = std::move(free_.back());
    free_.pop_back();
    fewestFree_ = std::min(fewestFree_, free_.size());
  }
  if (block.size != size) {
    block = {};
    block = allocate(size, budget_.grant(size, size, 1));
  }
  takenBytes_ += size;
  return block;
} catch (const std::exception&) {
  return std::nullopt;
}

void ResendPool::giveBack(Block block) noexcept {
  const MutexLock lock(mutex_);
  takenBytes_ -= block.size;
  if (block.size == kMostCopiedBytes) free_.push_back(std::move(block));
}

void ResendPool::trim() noexcept {
  const MutexLock lock(mutex_);
  free_.erase(free_.begin(), free_.begin() + static_cast<std::ptrdiff_t>(fewestFree_));
  fewestFree_ = free_.size();
}

ResendBuffer::ResendBuffer(ResendPool& pool) : pool_(pool), own_(pool.takeOwn()) {}

std::size_t ResendBuffer::append(transport::GatherCursor bytes, std::size_t limit) {
  limit = std::min(limit, bytes.size());
  std::size_t left = limit;
  while (left > 0) {
    const bool isFull = parts_.empty() || parts_.back().used == parts_.back().block.size;
    if (isFull && !addBlock(left)) break;
    Part& last = parts_.back();
    const std::size_t copied = bytes.copyFront(
        {last.block.data.get() + last.used, std::min(left, last.block.size - last.used)});
    bytes.skip(copied);
    last.used += copied;
    end_ += copied;
    left -= copied;
  }
  return limit - left;
}

bool ResendBuffer::addBlock(std::size_t wanted) {
  Part& part = parts_.emplace_back();
  part.begin = end_;
  const bool isOwnEnough = own_.data && wanted <= own_.size;
  const bool mayTake = !isOwnEnough && parts_.size() <= pool_.mostBlocksOfOneLink();
  std::optional<Block> block = mayTake ? pool_.take(wanted) : std::nullopt;
  part.isOwn = !block;
  part.block = std::move(block ? *block : own_);
  if (part.block.data) return true;
  parts_.pop_back();
  return false;
}

transport::Bytes ResendBuffer::at(std::uint64_t position) const noexcept {
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, position, {}, &Part::begin));
  return transport::Bytes(part.block.data.get(), part.used).subspan(position - part.begin);
}

void ResendBuffer::dropUpTo(std::uint64_t position) noexcept {
  end_ = std::max(end_, position);
  while (!parts_.empty() && parts_.front().begin + parts_.front().used <= position) {
    Block& block = parts_.front().block;
    if (parts_.front().isOwn) {
      own_ = std::move(block);
    } else {
      pool_.giveBack(std::move(block));
    }
    parts_.pop_front();
  }
}

}  // namespace wigwag::detail::resume
