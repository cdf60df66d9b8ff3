#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "communicator/mux/multiplexer.h"
#include "communicator/p2p/message_reader.h"
#include "communicator/p2p/p2p_request.h"

namespace wigwag::detail::p2p {

// Carries a group's tagged messages to and from one peer; it does not match them.
//
// A small message is eager: its payload follows its header at once, as long as the receiver holds
// less than a fixed credit of this sender's. Without credit, the payload is deferred until there is
// some again or a receive asks for it. A large message takes a rendezvous: its payload waits for
// kClearToSend, and then goes straight into the receive's buffer, on a lane of its own. On one
// host, the receiver may instead read it where it lies, as message_offer.h describes.
class P2pEndpoint {
 public:
  // Keeping a message takes memory even if it is empty.
  static constexpr std::size_t creditFor(std::size_t bytes) { return bytes + 128; }
  static constexpr bool isSmall(std::size_t bytes) { return bytes <= kEagerLimit; }
  static constexpr bool canBeEager(std::size_t bytes, std::size_t creditInUse) {
    return isSmall(bytes) && creditInUse + creditFor(bytes) <= kEagerCredit;
  }

  // What a poll brought about.
  struct Events {
    std::vector<UnexpectedMessage> arrived;
    std::vector<P2pRequestPtr> finished;
    std::size_t deferredSent = 0;
    bool moved = false;
    bool hasPayloadMoved = false;  // of a large message
  };

  // `reader` is null unless the peer is on this host.
  P2pEndpoint(int peer, std::unique_ptr<mux::Lane> headers, std::unique_ptr<mux::Lane> payloads,
              std::unique_ptr<MessageReader> reader);

  void send(P2pRequestPtr request);

  // Asks for the payload of `message`, into the buffer of `receive`.
  void fetch(const UnexpectedMessage& message, P2pRequestPtr receive);
  // The receive, if any, that has asked for the payload which this kDeferredEager brings.
  P2pRequestPtr takeReceiveOf(const UnexpectedMessage& deferred);
  // An eager payload has been delivered, so the sender may send as much again.
  void returnCredit(const UnexpectedMessage& message);

  // Throws if the stream is corrupt or memory runs out.
  void poll(Events& events);
  void arm(progress::SleepPlan& plan);
  void disarm() noexcept;

  std::uint64_t messagesReceived() const { return messagesReceived_; }
  Clock::time_point lastMoved() const { return lastMoved_; }
  // Nothing more will arrive.
  bool cannotFinish() const { return cannotFinish_; }
  std::string whyEnded() const { return headers_->whyEnded(); }

  std::vector<P2pRequestPtr> requests() const;
  // One of those, or null.
  P2pRequestPtr anyRequest() const;
  bool hasRequests() const { return requestCount_ > 0; }
  // Whether a payload that was asked for, or is being flushed, is under way. The receiver may be
  // done first.
  bool hasPayloadInFlight() const {
    return hasLargePayloads() || !awaitingDeferred_.empty() || isFlushingHeaders_ ||
           (reader_ && reader_->anyRequest());
  }

 private:
  static constexpr std::size_t kEagerLimit = std::size_t{16} << 10;
  static constexpr std::size_t kEagerCredit = std::size_t{256} << 10;

  // A transfer, with what must live as long as it does.
  struct PendingTransfer {
    mux::Transfer transfer;
    P2pHeader header;
    P2pRequestPtr request;
  };

  bool hasLargePayloads() const { return !incomingPayloads_.empty() || !outgoingPayloads_.empty(); }
  void announce(P2pHeader::Kind kind, std::uint64_t number, P2pRequestPtr request);
  void sendWaitingPayload(std::uint64_t number, Events& events);
  void askForPayload(std::uint64_t number, std::size_t bytes, P2pRequestPtr receive);
  void readOfferedSlice(Events& events);
  void confirmRead(const P2pHeader& read, Events& events);
  void takeConfirmation(const P2pHeader& confirmation, Events& events);
  // `request` ends once the header is flushed.
  void sendHeader(const P2pHeader& header, P2pRequestPtr request = nullptr);
  static void sendPayload(mux::Lane& lane, std::deque<PendingTransfer>& transfers,
                          P2pRequestPtr request);
  void expect(void* target, std::size_t bytes);
  void takeArrival(Events& events);
  void retire(std::deque<PendingTransfer>& transfers, std::size_t left, Events& events);
  mux::LaneState pollLane(mux::Lane& lane, Events& events);

  const int peer_;
  const std::unique_ptr<MessageReader> reader_;
  std::deque<PendingTransfer> outgoingHeaders_;  // and eager payloads
  std::deque<PendingTransfer> outgoingPayloads_;
  std::deque<PendingTransfer> incomingPayloads_;
  std::map<std::uint64_t, P2pRequestPtr> awaitingClear_;     // sends, by number
  std::set<std::uint64_t> awaitingCredit_;                   // the small ones among them
  std::map<std::uint64_t, P2pRequestPtr> awaitingDeferred_;  // receives
  mux::Transfer arrival_;  // always posted: a header, or what is attached to it
  P2pHeader arrivedHeader_;
  std::optional<UnexpectedMessage> arriving_;  // while what is attached to it is being read
  std::size_t requestCount_ = 0;
  std::size_t creditInUse_ = 0;
  std::size_t creditToReturn_ = 0;
  std::uint64_t messagesSent_ = 0;
  std::uint64_t messagesReceived_ = 0;
  Clock::time_point lastMoved_;
  bool cannotFinish_ = false;
  bool isFlushingHeaders_ = false;
  std::unique_ptr<mux::Lane> headers_;  // last, so that they let go of the transfers above first
  std::unique_ptr<mux::Lane> payloads_;
};

}  // namespace wigwag::detail::p2p
