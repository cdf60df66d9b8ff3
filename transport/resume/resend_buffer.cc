#include "transport/resume/resend_buffer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "transport/resume/frame.h"

namespace wigwag::detail::resume {
namespace {

constexpr std::size_t kOwnBlockBytes = kMostCopiedBytes / 2;
constexpr std::size_t kPoolDivisor = 4;
// More than any network holds in flight.
constexpr std::size_t kLargestPool = std::size_t{1} << 30;

Block allocate(std::size_t size, MemoryBudget::Grant grant = {}) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  return {std::make_unique_for_overwrite<std::byte[]>(size), size, std::move(grant)};
}

}  // namespace

ResendPool::ResendPool(MemoryBudget& budget, std::size_t memoryLimit)
    : budget_(budget),
      mostBlocks_(std::min(memoryLimit / kPoolDivisor, kLargestPool) / kMostCopiedBytes) {
  free_.reserve(mostBlocks_);
}

std::optional<Block> ResendPool::take() noexcept try {
  const MutexLock lock(mutex_);
  if (taken_ == mostBlocks_) return std::nullopt;
  if (free_.empty()) {
    free_.push_back(
        allocate(kMostCopiedBytes, budget_.grant(kMostCopiedBytes, kMostCopiedBytes, 1)));
  }
  Block block = std::move(free_.back());
  free_.pop_back();
  ++taken_;
  fewestFree_ = std::min(fewestFree_, free_.size());
  return block;
} catch (const std::exception&) {
  return std::nullopt;
}

void ResendPool::giveBack(Block block) noexcept {
  const MutexLock lock(mutex_);
  --taken_;
  free_.push_back(std::move(block));
}

void ResendPool::trim() noexcept {
  const MutexLock lock(mutex_);
  free_.erase(free_.begin(), free_.begin() + static_cast<std::ptrdiff_t>(fewestFree_));
  fewestFree_ = free_.size();
}

ResendBuffer::ResendBuffer(ResendPool& pool) : pool_(pool), own_(allocate(kOwnBlockBytes)) {}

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
  const bool isOwnEnough = own_.data && wanted <= kOwnBlockBytes;
  const bool mayTake = !isOwnEnough && parts_.size() <= pool_.mostBlocksOfOneLink();
  std::optional<Block> block = mayTake ? pool_.take() : std::nullopt;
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
    if (block.size == kOwnBlockBytes) {
      own_ = std::move(block);
    } else {
      pool_.giveBack(std::move(block));
    }
    parts_.pop_front();
  }
}

}  // namespace wigwag::detail::resume
