#include "transport/connect/framed_socket.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/crypto/checksum.h"
#include "core/os/socket.h"
#include "core/wire.h"
#include "transport/connect/tcp_socket.h"

namespace wigwag::detail::connect {
namespace {

// A message of one buffer, with room for exactly one descriptor.
class FileMessage {
 public:
  FileMessage(void* data, std::size_t size) : buffer_{data, size} {
    message_.msg_iov = &buffer_;
    message_.msg_iovlen = 1;
    message_.msg_control = control_.data();
    message_.msg_controllen = CMSG_LEN(sizeof(int));
  }
  FileMessage(const FileMessage&) = delete;
  FileMessage& operator=(const FileMessage&) = delete;

  msghdr* get() { return &message_; }

  void attach(int descriptor) {
    cmsghdr* rights = CMSG_FIRSTHDR(&message_);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }

  int attached() {
    int descriptor = -1;
    cmsghdr* rights = CMSG_FIRSTHDR(&message_);
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == CMSG_LEN(sizeof(int))) {
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    }
    return descriptor;
  }

 private:
  iovec buffer_;
  msghdr message_{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
};

std::uint32_t checksumOfText(std::string_view text) {
  return crypto::checksumOf(std::as_bytes(std::span(text)));
}

}  // namespace

std::string encodeFrame(FrameType type, std::string_view payload) {
  FrameHeader header{static_cast<std::uint32_t>(type), static_cast<std::uint32_t>(payload.size()),
                     checksumOfText(payload)};
  header.checksum = crypto::checksumOfHeader(header);
  return std::string(WireWriter().put(header).bytes()).append(payload);
}

FramedSocket::FramedSocket(Poller& poller, std::unique_ptr<SocketStream> stream, bool isTcp)
    : stream_(std::move(stream)), isTcp_(isTcp) {
  if (isTcp_) tuneConnection(socket());
  watch_.emplace(poller, socket().get(), [this] {
    flush();
    const std::function<void()> callback = onReadable_;
    callback();
  });
}

FramedSocket::~FramedSocket() {
  if (stream_ && isTcp_ && resetsOnClose_) resetOnClose(socket());
}

void FramedSocket::send(FrameType type, std::string_view payload) {
  if (sendError_) return;
  if (isTcp_ && !acknowledgementOwed(socket())) owedSince_ = Clock::now();
  output_.push_back(encodeFrame(type, payload));
  flush();
}

void FramedSocket::sendFile(FrameType type, const os::FileDescriptor& file) {
  std::string frame = encodeFrame(type, {});
  FileMessage message(frame.data(), frame.size());
  message.attach(file.get());
  if (sendmsg(socket().get(), message.get(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return;
  if (errno != EPIPE && errno != ECONNRESET) os::throwSystemError("cannot pass on shared memory");
}

void FramedSocket::flush() {
  try {
    while (!output_.empty()) {
      const transport::Bytes rest = std::as_bytes(std::span(output_.front())).subspan(flushed_);
      flushed_ += stream_->write({&rest, 1});
      if (flushed_ < output_.front().size()) break;
      output_.pop_front();
      flushed_ = 0;
    }
  } catch (const StreamEnded& end) {
    sendError_ = end;  // the socket reports an error only once
    output_.clear();
  }
  watchForRoom();
}

void FramedSocket::watchForRoom() noexcept {
  if (watch_) watch_->wantRoom(stream_->wantsRoom(!output_.empty()));
}

std::optional<Frame> FramedSocket::receive(std::size_t limit, bool takesFile) {
  if (!hasHeader_) {
    if (!fill(std::as_writable_bytes(std::span(&header_, 1)), takesFile)) return std::nullopt;
    if (header_.checksum != crypto::checksumOfHeader(header_))
      throw StreamEnded(EBADMSG, "it speaks another protocol, or a frame failed its checksum");
    if (header_.type < static_cast<std::uint32_t>(FrameType::kHello) ||
        header_.type > static_cast<std::uint32_t>(FrameType::kStatus) || header_.length > limit) {
      throw Error("it speaks another protocol");
    }
    arriving_.type = static_cast<FrameType>(header_.type);
    arriving_.payload.resize(header_.length);
    hasHeader_ = true;
  }
  if (!fill(std::as_writable_bytes(std::span(arriving_.payload)), false)) return std::nullopt;
  if (header_.payloadChecksum != checksumOfText(arriving_.payload))
    throw StreamEnded(EBADMSG, "a frame failed its checksum");
  hasHeader_ = false;
  return std::exchange(arriving_, {});
}

bool FramedSocket::fill(std::span<std::byte> target, bool takesFile) {
  try {
    while (filled_ < target.size()) {
      const auto rest = target.subspan(filled_);
      const std::size_t got = takesFile && !isTcp_ ? readWithFile(rest) : stream_->read(rest);
      watchForRoom();  // reading moves a TLS handshake on
      if (got == 0) return false;
      filled_ += got;
    }
  } catch (const StreamEnded& end) {
    if (sendError_ && end.error() != EPROTO) throw StreamEnded(*sendError_);
    throw;
  }
  filled_ = 0;
  return true;
}

std::size_t FramedSocket::readWithFile(std::span<std::byte> target) {
  FileMessage message(target.data(), target.size());
  long got = 0;
  os::FileDescriptor file = os::FileDescriptor::tryOpen([&] {
    got = recvmsg(socket().get(), message.get(), MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    return got > 0 ? message.attached() : -1;
  });
  if (file) {
    arriving_.file = std::move(file);
  } else if (got > 0 && (message.get()->msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    os::throwSystemError("cannot take over shared memory");
  }
  if (got > 0) return static_cast<std::size_t>(got);
  if (got == 0 || (errno != EAGAIN && errno != EINTR)) throw StreamEnded(got == 0 ? 0 : errno);
  return 0;
}

bool FramedSocket::isConnected() const {
  return !isTcp_ || os::remoteAddress(socket()).family() != AF_UNSPEC;
}

Clock::duration FramedSocket::unansweredFor(Clock::time_point now) const noexcept {
  const auto sinceLastAnswer = isTcp_ ? acknowledgementOwed(socket()) : std::nullopt;
  if (!sinceLastAnswer) return {};
  return std::min<Clock::duration>(*sinceLastAnswer, now - owedSince_);
}

std::unique_ptr<SocketStream> FramedSocket::release() noexcept {
  mute();
  return std::move(stream_);
}

}  // namespace wigwag::detail::connect
