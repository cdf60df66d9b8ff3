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

std::unique_ptr<RingBlock> RingPool::takeBlock() {
  const MutexLock lock(mutex_);
  const std::size_t free = bytes_ - takenBytes_;
  if (free < kLeastBlock) {
    MemoryBudget::Grant grant = budget_.grant(kLeastBlock, kLeastBlock, 1);
    auto block = std::make_unique<RingBlock>(devices_, kLeastBlock);
    block->grant_ = std::move(grant);
    return block;
  }
  const std::size_t unlinked = peers_ - std::min(takenBlocks_, peers_ - 1);
  const std::size_t bytes =
      std::clamp(std::bit_floor(free / std::min(unlinked, kPlannedLinks)), kLeastBlock, kMostBlock);
  auto block = std::make_unique<RingBlock>(devices_, bytes);
  block->pool_ = shared_from_this();
  takenBytes_ += bytes;
  ++takenBlocks_;
  return block;
}

// Its order is strict, since an answer's details may be overwritten by the next answer's.
RingBlock::RingBlock(const Devices& devices, std::size_t bytes)
    : memory_(os::SharedMemory::createFile(bytes)),
      pin_(devices, workingDevices(devices), this->bytes(), Access::kOrderedWrite) {}

RingBlock::~RingBlock() {
  if (!pool_) return;
  const MutexLock lock(pool_->mutex_);
  pool_->takenBytes_ -= memory_.size();
  --pool_->takenBlocks_;
}

}  // namespace wigwag::detail::verbs
