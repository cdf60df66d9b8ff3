#include "transport/verbs/ring_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace wigwag::detail::verbs {

RingPool::RingPool(Devices devices, std::size_t peers, MemoryBudget::Grant& grant,
                   const MemoryBudget& budget)
    : devices_(std::move(devices)),
      peers_(peers),
      bytes_(std::clamp(grant.bytes() / 4 * 3 / kLeastBlock * kLeastBlock,
                        std::min(peers, kPlannedLinks) * kLeastBlock, peers * kMostBlock)),
      budget_(budget) {
  const RingBlock trial(devices_, bytes_);
  grant_ = std::move(grant);
}

std::unique_ptr<RingBlock> RingPool::takeBlock(std::uint64_t peer) {
  const MutexLock lock(mutex_);
  const std::size_t free = bytes_ - takenBytes_;
  std::unique_ptr<RingBlock> block;
  if (const auto share = shares_.find(peer); share != shares_.end()) {
    block = takeFurtherBlock(share->second);
  } else if (free >= kLeastBlock) {
    const std::size_t unlinked = peers_ - std::min(shares_.size(), peers_ - 1);
    const std::size_t bytes = std::clamp(std::bit_floor(free / std::min(unlinked, kPlannedLinks)),
                                         kLeastBlock, kMostBlock);
    block = std::make_unique<RingBlock>(devices_, bytes);
    shares_[peer].bytes = bytes;
    takenBytes_ += bytes;
  } else {
    MemoryBudget::Grant grant = budget_.grant(kLeastBlock, kLeastBlock, 1);
    block = std::make_unique<RingBlock>(devices_, kLeastBlock);
    shares_[peer] = {kLeastBlock, std::move(grant)};
  }
  block->pool_ = shared_from_this();
  block->peer_ = peer;
  return block;
}

// A broken link keeps its block until it is replaced, so a small ring is better than an error.
std::unique_ptr<RingBlock> RingPool::takeFurtherBlock(Share& share) {
  MemoryBudget::Grant grant = budget_.grant(share.bytes, 0, 2);
  std::unique_ptr<RingBlock> block;
  try {
    block = std::make_unique<RingBlock>(devices_, std::max(grant.bytes(), kLeastBlock));
  } catch (const ResourceError&) {
    grant.shrinkTo(kLeastBlock);
    block = std::make_unique<RingBlock>(devices_, kLeastBlock);
  }
  share.furtherBlocks.push_back(std::move(grant));
  return block;
}

// Whichever block has gone, the smallest grant is the one that the others do not need.
void RingPool::giveBack(std::uint64_t peer) {
  const MutexLock lock(mutex_);
  auto& [bytes, grant, grants] = shares_.at(peer);
  if (grants.empty()) {
    takenBytes_ -= bytes - grant.bytes();
    shares_.erase(peer);
  } else {
    grants.erase(std::ranges::min_element(grants, {}, &MemoryBudget::Grant::bytes));
  }
}

// Its order is strict, since an answer's details may be overwritten by the next answer's.
RingBlock::RingBlock(const Devices& devices, std::size_t bytes)
    : memory_(os::SharedMemory::createFile(bytes)),
      pin_(devices, workingDevices(devices), this->bytes(), Access::kOrderedWrite) {}

RingBlock::~RingBlock() {
  if (pool_) pool_->giveBack(peer_);
}

}  // namespace wigwag::detail::verbs
