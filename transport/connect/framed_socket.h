#pragma once

#include <wigwag/error.h>

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "transport/connect/poller.h"
#include "transport/connect/socket_stream.h"

namespace wigwag::detail::connect {

enum class FrameType : std::uint8_t {
  // The handshake, in order. One of the last three ends it.
  kHello = 1,
  kChallenge,
  kRequest,
  kAccepted,  // may carry a file
  kCrossed,   // the acceptor is dialling too, and its connection is the one to keep
  kRefused,   // with the reason

  // A control connection. These are numbered, and sent again if the connection breaks.
  kMessage,
  kWantLink,    // asks the side that dialled this connection to dial the data link
  kConnector,   // from a provider's connector to the same provider's on the other side
  kRelink,      // the data link is to be replaced
  kLinkClosed,  // the sender has closed the data link, after receiving this many bytes

  // These may be lost.
  kResume,        // the number of the next numbered frame, unless that is 0
  kHeartbeat,     // the sender's counts of numbered frames and heartbeats, if it is unused, and its
                  // time
  kLinkReceived,  // how many bytes it has received on the data link
  kDrain,         // asks the receiver to read the data link
  kReverseConnect,  // passed from rank to rank, to one that cannot be dialled
  kGoodbye,
  kGiveUp,  // the sender lives, but counts the receiver as lost; with the reason

  // An idle connection.
  kVoted,  // the count of numbered frames up to the sender's latest vote

  // With no handshake, from a program that wants the job's status. Each has an answer of
  // its own type.
  kStatusPing,
  kStatus,
};

struct FrameHeader {
  std::uint32_t type = 0;
  std::uint32_t length = 0;
  std::uint32_t payloadChecksum = 0;
  std::uint32_t checksum = 0;
};

struct Frame {
  FrameType type{};
  std::string payload;
  os::FileDescriptor file;
};

// A frame as it travels.
std::string encodeFrame(FrameType type, std::string_view payload);

// Frames with checksums over a stream. Nothing blocks.
class FramedSocket {
 public:
  FramedSocket(Poller& poller, std::unique_ptr<SocketStream> stream, bool isTcp);
  FramedSocket(const FramedSocket&) = delete;
  FramedSocket& operator=(const FramedSocket&) = delete;
  ~FramedSocket();

  bool isTcp() const noexcept { return isTcp_; }
  const os::FileDescriptor& socket() const noexcept { return stream_->socket(); }
  std::string binding() const { return stream_->binding(); }

  // `callback` must call `receive`, or the poller will spin. It may destroy the connection.
  void onReadable(std::function<void()> callback) { onReadable_ = std::move(callback); }

  // Queues what the socket has no room for. A failure shows in `receive`, after the last arrival.
  void send(FrameType type, std::string_view payload = {});

  // Sends an empty frame with `file`, when nothing is queued. Throws if a limit is in the way.
  void sendFile(FrameType type, const os::FileDescriptor& file);

  // The next frame, if all of it is there. It reads no further, so the socket can be handed on.
  // Throws StreamEnded, also for a damaged frame, or Error for a payload longer than `limit`.
  std::optional<Frame> receive(std::size_t limit, bool takesFile = false);

  // Whether the other side's kernel has accepted the connection.
  bool isConnected() const;
  // Whether this kernel has taken everything that was sent.
  bool isFlushed() const noexcept { return output_.empty(); }
  // For how long the other side's kernel has failed to answer.
  Clock::duration unansweredFor(Clock::time_point now) const noexcept;

  // Whether the destructor resets a TCP connection. The other side then sees an end of file only
  // if this process has ended.
  void setResetOnClose(bool resets) noexcept { resetsOnClose_ = resets; }

  // Stops all callbacks, and keeps the connection open.
  void mute() noexcept { watch_.reset(); }
  std::unique_ptr<SocketStream> release() noexcept;

 private:
  void flush();
  void watchForRoom() noexcept;
  // Whether `target` is full.
  bool fill(std::span<std::byte> target, bool takesFile);
  std::size_t readWithFile(std::span<std::byte> target);

  std::unique_ptr<SocketStream> stream_;
  bool isTcp_;
  bool resetsOnClose_ = false;
  std::function<void()> onReadable_;
  std::optional<Poller::Watch> watch_;

  // Frames are written one by one, so the stream never holds bytes of the next unknown to the
  // poller.
  std::list<std::string> output_;
  std::size_t flushed_ = 0;  // of the first
  std::optional<StreamEnded> sendError_;
  Clock::time_point owedSince_ = Clock::now();

  FrameHeader header_;
  bool hasHeader_ = false;
  std::size_t filled_ = 0;
  Frame arriving_;
};

}  // namespace wigwag::detail::connect
