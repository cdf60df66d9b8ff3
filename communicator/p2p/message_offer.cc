#include "communicator/p2p/message_offer.h"

#include <algorithm>

namespace wigwag::detail::p2p {

MessageOffer MessageOffer::make(const os::PeerProcess& self, std::span<const std::byte> message) {
  const MessageOffer offer{self, reinterpret_cast<std::uintptr_t>(message.data()),
                           locateShared(message.data(), message.size())};
  if (!offer.shared) os::touchPages(message.first(std::min(message.size(), kWindowBytes)));
  return offer;
}

void MessageOffer::prepareToConfirm(std::span<const std::byte> message,
                                    std::size_t bytesRead) const {
  if (shared) return checkStillShared(shared, message.data(), message.size());
  const std::span<const std::byte> ahead =
      message.subspan(std::min(message.size(), bytesRead + kWindowBytes - kSliceBytes));
  os::touchPages(ahead.first(std::min(ahead.size(), kSliceBytes)));
}

}  // namespace wigwag::detail::p2p
