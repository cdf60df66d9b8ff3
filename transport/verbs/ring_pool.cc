#include "transport/verbs/ring_pool.h"

#include <algorithm>
#include <bit>

namespace wigwag::detail::verbs {

RingPool::RingPool(const Devices& devices, std::size_t links, std::size_t bytes)
    : memory_(SharedMemory::createFile(std::clamp(bytes / 4 * 3 / kLeastBlock * kLeastBlock,
                                                  links * kLeastBlock, links * kMostBlock))),
      pin_(devices, {memory_.data(), memory_.size()}, true),
      unused_(bytes - memory_.size()),
      free_(memory_.data(), memory_.size()),
      linksLeft_(links) {}

std::span<std::byte> RingPool::takeBlock() {
  const std::size_t evenShare = free_.size() / linksLeft_;
  const std::size_t spare = free_.size() - --linksLeft_ * kLeastBlock;
  const auto block =
      free_.first(std::min(std::bit_floor(std::max(evenShare, spare / 8)), kMostBlock));
  free_ = free_.subspan(block.size());
  return block;
}

}  // namespace wigwag::detail::verbs
