#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/shared_buffers.h"

namespace wigwag::detail::p2p {

// Where a large message lies, so that a receiver on the same host can read it with a single copy.
//
// The receiver reads a slice at a time and reports each. The sender confirms each report, and ends
// its send once it has confirmed the last. Only that confirmation ends the receive: it proves that
// the sender was alive and in its call all the while, so that its pid and its buffer were its own.
// Up to its last report, the receiver may ask for the whole payload over the link instead.
struct MessageOffer {
  static constexpr std::size_t kSliceBytes = std::size_t{1} << 20;
  // How far the receiver may read beyond what is confirmed. The sender has touched those pages.
  static constexpr std::size_t kWindowBytes = 2 * kSliceBytes;

  static MessageOffer make(const os::PeerProcess& self, std::span<const std::byte> message);

  // For the sender, before it confirms that `bytesRead` were read. Throws if it must not.
  void prepareToConfirm(std::span<const std::byte> message, std::size_t bytesRead) const;

  os::PeerProcess process;
  std::uintptr_t address = 0;
  SharedLocation shared;
};

}  // namespace wigwag::detail::p2p
