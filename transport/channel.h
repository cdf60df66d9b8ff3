#pragma once

#include <wigwag/error.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "core/clock.h"
#include "core/file_descriptor.h"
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
  kCallBack,  // passed from rank to rank, to one that cannot be dialled
  kGoodbye,
  kGiveUp,  // the sender lives, but counts the receiver as lost; with the reason
};

struct Frame {
  FrameType type{};
  std::string payload;
  FileDescriptor file;
};

class ChannelEnded : public Error {
 public:
  explicit ChannelEnded(int error);

  // An errno, or 0 for the end of the stream.
  int error() const noexcept { return error_; }

 private:
  int error_;
};

// Frames over a stream socket that is connected or connecting. Nothing blocks.
class Channel {
 public:
  Channel(Poller& poller, FileDescriptor socket, bool isTcp);

  bool isTcp() const noexcept { return isTcp_; }

  // `callback` must call `receive`, or the poller will spin. It may destroy the channel.
  void onReadable(std::function<void()> callback) { onReadable_ = std::move(callback); }

  // Queues what the socket has no room for. A failure shows in `receive`, after the last arrival.
  void send(FrameType type, std::string_view payload = {});

  // Sends an empty frame with `file`, when nothing is queued. Throws if a limit is in the way.
  void sendFile(FrameType type, const FileDescriptor& file);

  // The next frame, if all of it is there. It reads no further, so the socket can be handed on.
  // Throws ChannelEnded, or Error for a payload longer than `limit`, before allocating it.
  std::optional<Frame> receive(std::size_t limit, bool takesFile = false);

  // Whether this kernel has taken everything that was sent; it does not before it has connected.
  bool isFlushed() const noexcept { return output_.empty(); }
  // Whether the other side's kernel has.
  bool isDelivered() const noexcept;
  // For how long the other side's kernel has failed to answer.
  Clock::duration unansweredFor(Clock::time_point now) const noexcept;

  // Stops all callbacks, and keeps the connection open.
  void mute() noexcept { watch_.reset(); }
  FileDescriptor release() noexcept;

 private:
  struct Header {
    std::uint32_t type;
    std::uint32_t length;
  };

  void flush() noexcept;
  // Whether `target` is full.
  bool fill(char* target, std::size_t size, bool takesFile);
  long readWithFile(char* target, std::size_t size);

  FileDescriptor socket_;
  bool isTcp_;
  std::function<void()> onReadable_;
  std::optional<Poller::Watch> watch_;

  std::string output_;
  std::size_t flushed_ = 0;
  int sendError_ = 0;
  Clock::time_point owedSince_ = Clock::now();

  Header header_{};
  bool hasHeader_ = false;
  std::size_t filled_ = 0;
  Frame arriving_;
};

}  // namespace wigwag::detail
