#pragma once

#include <wigwag/call_label.h>
#include <wigwag/request.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <utility>

#include "communicator/p2p/tag_matcher.h"
#include "gloo_cuda/p2p/peers.h"

namespace wigwag::detail::gpu::p2p {

using detail::p2p::MessageShape;
using detail::p2p::Tag;
using detail::p2p::TagSpace;

// What the host matches in place of a large message.
struct Header {
  static constexpr Word kNotStaged = ~Word{0};

  MessageShape shape;
  std::size_t bytes = 0;
  std::int64_t number = 0;  // unique in the sender's process; the tag of the chunks and replies
  Word offsetInStaging = kNotStaged;
  RankInfo sender;
};

// What the thread that moves a message on needs besides.
struct Endpoint {
  communicator::Group& group;
  Context& context;
  Peers& peers;
};

// One message of the host's communicator, whose end wakes that thread.
class HostMessage {
 public:
  void send(const Endpoint& endpoint, ConstBuffer data, int peer, Tag tag) {
    detail::p2p::TagMatcher& matcher = endpoint.group.tagMatcher();
    start(endpoint, matcher.start(matcher.send(data, peer, tag)));
  }
  void receive(const Endpoint& endpoint, Buffer data, int peer, Tag tag) {
    detail::p2p::TagMatcher& matcher = endpoint.group.tagMatcher();
    start(endpoint, matcher.start(matcher.receive(data, std::array{peer}, tag)));
  }

  void startTimeout(const Endpoint& endpoint) const {
    request_.setTimeout(endpoint.group.health().timeout());
  }

  bool isPending() const { return isPending_; }
  // Only if it is not pending.
  const std::exception_ptr& error() const { return error_; }

  // Withdraws it, or waits for its end.
  void close() { request_ = Request(); }

 private:
  void start(const Endpoint& endpoint, Request request) {
    request_ = std::move(request);
    isPending_ = true;
    request_.onDone([this, &context = endpoint.context](const std::exception_ptr& error) {
      error_ = error;
      isPending_ = false;
      context.wake();
    });
  }

  std::atomic<bool> isPending_ = false;
  std::exception_ptr error_;
  Request request_;  // last, since its destructor waits for the callback
};

// What a message needs before `advance` can take it further.
enum class Awaited : std::uint8_t {
  kWake,     // from a HostMessage, or from a caller
  kStream,   // which cannot wake a thread
  kNothing,  // it is over
};

class Message {
 public:
  virtual ~Message() = default;

  // Does all that can be done now. Never calls CUDA.
  virtual Awaited advance(const Endpoint& endpoint) noexcept = 0;

  // Set when the thread has no more use for the message.
  std::atomic<bool> isOver = false;
};

}  // namespace wigwag::detail::gpu::p2p
