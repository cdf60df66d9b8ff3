#pragma once

#include <wigwag/buffer.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "communicator/call/address.h"
#include "communicator/p2p/message_offer.h"
#include "communicator/progress/completion.h"

namespace wigwag::detail::p2p {

// Messages match only within one of these.
enum class TagSpace : std::uint16_t {
  kUser,
  kSetUp,       // the library's own, which form subgroups
  kGpu,         // a user's message on GPU buffers, or the header of a large one: see gloo_cuda/p2p/
  kGpuPayload,  // the chunks behind such a header
  kGpuReply,    // from the receiver of such a message, to its sender
};

struct Tag {
  bool isSetUp() const { return space == TagSpace::kSetUp; }

  std::int64_t value = 0;
  TagSpace space = TagSpace::kUser;
  // For a receive: how long beyond the timeout it waits, so that its sender times out first.
  std::chrono::milliseconds extraTime{};
  std::int64_t inErrors = value;  // the tag of the user's message that this one is a part of
};

// Goes before each message, and alone makes up the replies of the protocol.
struct P2pHeader {
  enum class Kind : std::uint8_t {
    kEager,          // the payload follows
    kRequestToSend,  // the payload waits at the sender
    kDeferredEager,  // the small payload of an earlier kRequestToSend with this number follows
    kClearToSend,    // a receive has matched the kRequestToSend with this number
    kCredit,         // the sender may send `bytes` more eagerly
    kOffer,          // a kRequestToSend, followed by a `MessageOffer`
    kRead,           // the receiver has read the first `bytes` of the kOffer with this number
    kConfirm,        // the answer to that: the sender was still in its call
  };

  bool hasPayload() const { return kind == Kind::kEager || kind == Kind::kDeferredEager; }
  // How many bytes follow on the same lane.
  std::size_t attachedBytes() const {
    return hasPayload() ? bytes : kind == Kind::kOffer ? sizeof(MessageOffer) : 0;
  }

  Kind kind = Kind::kEager;
  DataType type = DataType::kUInt8;
  TagSpace space = TagSpace::kUser;
  std::uint32_t typeLabel = 0;
  std::uint64_t elementSize = 0;
  std::int64_t tag = 0;
  std::uint64_t bytes = 0;
  std::uint64_t number = 0;
};

// A message whose header has arrived, and that no receive has taken yet.
struct UnexpectedMessage : P2pHeader {
  int source = 0;
  std::vector<std::byte> payload{};  // or its offer
};

// A send or a receive.
struct P2pRequest : progress::Completion {
  using Completion::Completion;

  call::ConstAddress source() const {
    return {static_cast<const std::byte*>(outgoing.data()), array.get()};
  }
  // Only if it is not strided.
  std::span<const std::byte> sentBytes() const { return {source().pointer(), outgoing.bytes()}; }
  call::Address target() const { return {static_cast<std::byte*>(incoming.data()), array.get()}; }
  P2pHeader header(P2pHeader::Kind kind, std::uint64_t number) const {
    return {kind,      outgoing.type(),  tag.space, typeLabel, outgoing.elementSize(),
            tag.value, outgoing.bytes(), number};
  }
  // What an error calls it.
  std::string_view name() const {
    if (tag.isSetUp()) return "forming a group";
    return servesSend() ? "send" : "receive";
  }
  // Whether the user's call that it belongs to is a send.
  bool servesSend() const { return isSend != (tag.space == TagSpace::kGpuReply); }
  bool isMatched() const { return match.source >= 0; }

  Tag tag;
  std::uint32_t typeLabel = 0;  // CallLabel::type, as it was when this was posted
  ConstBuffer outgoing;
  Buffer incoming;
  std::unique_ptr<const StridedArray> array;  // if set, it stands for the buffer
  std::vector<int> peers;                     // the destination, or the sources in order
  bool takesAnySource = false;                // then `peers` holds every rank
  bool isSend = false;
  std::uint64_t postOrder = 0;  // from 1, once it has been among the PostedReceives
  Clock::time_point postedAt = Clock::now();
  Received match;      // of a receive
  MessageOffer offer;  // of a send, if it has made one
  bool hasEnded = false;
};

using P2pRequestPtr = std::shared_ptr<P2pRequest>;

}  // namespace wigwag::detail::p2p
