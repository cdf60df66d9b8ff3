#pragma once

#include <wigwag/error.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/clock.h"
#include "core/file_descriptor.h"
#include "transport/conduit.h"
#include "transport/poller.h"

namespace wigwag::detail {

enum class FrameType : std::uint8_t {
  // The handshake, in order. One of the last three ends it.
  kHello = 1,
  kChallenge,
  kRequest,
  kAccepted,  // may carry a file
  kCrossed,   // the acceptor is dialling too, and its connection is the one to keep
  kRefused,   // with the reason

  // A control connection.
  kMessage,
  kHeartbeat,
  kWantLink,  // asks the side that dialled this connection to dial the data link
  kWantStripes,
  kHasStripe,  // with its index
  kCallBack,   // passed from rank to rank, to one that cannot be dialled
  kRdma,       // from one side's negotiation of an RDMA link to the other's
  kGoodbye,
  kGiveUp,  // the sender lives, but counts the receiver as lost; with the reason
};

struct Frame {
  FrameType type{};
  std::string payload;
  FileDescriptor file;
};

// Frames over a conduit. Nothing blocks.
class Channel {
 public:
  Channel(Poller& poller, std::unique_ptr<Conduit> conduit, bool isTcp);

  bool isTcp() const noexcept { return isTcp_; }
  const FileDescriptor& socket() const noexcept { return conduit_->socket(); }
  std::string binding() const { return conduit_->binding(); }

  // `callback` must call `receive`, or the poller will spin. It may destroy the channel.
  void onReadable(std::function<void()> callback) { onReadable_ = std::move(callback); }

  // Queues what the socket has no room for. A failure shows in `receive`, after the last arrival.
  void send(FrameType type, std::string_view payload = {});

  // Sends an empty frame with `file`, when nothing is queued. Throws if a limit is in the way.
  void sendFile(FrameType type, const FileDescriptor& file);

  // The next frame, if all of it is there. It reads no further, so the socket can be handed on.
  // Throws ConduitEnded, or Error for a payload longer than `limit`, before allocating it.
  std::optional<Frame> receive(std::size_t limit, bool takesFile = false);

  // Whether the other side's kernel has taken the call.
  bool isConnected() const;
  // Whether this kernel has taken everything that was sent.
  bool isFlushed() const noexcept { return output_.empty(); }
  // Whether the other side's kernel has.
  bool isDelivered() const noexcept;
  // For how long the other side's kernel has failed to answer.
  Clock::duration unansweredFor(Clock::time_point now) const noexcept;

  // Stops all callbacks, and keeps the connection open.
  void mute() noexcept { watch_.reset(); }
  std::unique_ptr<Conduit> release() noexcept;

 private:
  struct Header {
    std::uint32_t type;
    std::uint32_t length;
  };

  void flush();
  void watchForRoom() noexcept;
  // Whether `target` is full.
  bool fill(std::span<std::byte> target, bool takesFile);
  std::size_t readWithFile(std::span<std::byte> target);

  std::unique_ptr<Conduit> conduit_;
  bool isTcp_;
  std::function<void()> onReadable_;
  std::optional<Poller::Watch> watch_;

  // Frames are written one by one, so the conduit never holds bytes of the next unknown to the
  // poller.
  std::list<std::string> output_;
  std::size_t flushed_ = 0;  // of the first
  std::optional<ConduitEnded> sendError_;
  Clock::time_point owedSince_ = Clock::now();

  Header header_{};
  bool hasHeader_ = false;
  std::size_t filled_ = 0;
  Frame arriving_;
};

}  // namespace wigwag::detail
