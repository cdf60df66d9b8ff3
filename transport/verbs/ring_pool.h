#pragma once

#include <cstddef>
#include <span>

#include "core/shared_memory.h"
#include "transport/verbs/pins.h"

namespace wigwag::detail::verbs {

// Pinned memory for the rings of some links. It is pinned when their group forms, while all ranks
// can still agree to do without, and shared out as the links are made.
class RingPool {
 public:
  // For the two rings of one link.
  static constexpr std::size_t kLeastBlock = std::size_t{16} << 10;
  static constexpr std::size_t kMostBlock = std::size_t{1} << 20;

  // Takes most of `bytes`, which must be at least kLeastBlock for each link. Throws ResourceError.
  RingPool(const Devices& devices, std::size_t links, std::size_t bytes);

  const Pin& pin() const { return pin_; }
  // The part of `bytes` that it left.
  std::size_t unused() const { return unused_; }

  // Once for each link, and by one thread at a time. Most peers are never linked to, so the first
  // links get more than an even share.
  std::span<std::byte> takeBlock();

 private:
  SharedMemory memory_;
  Pin pin_;
  std::size_t unused_;
  std::span<std::byte> free_;
  std::size_t linksLeft_;
};

}  // namespace wigwag::detail::verbs
