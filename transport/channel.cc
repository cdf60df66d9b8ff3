#include "transport/channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/socket.h"
#include "transport/tcp/tcp_socket.h"

namespace wigwag::detail {
namespace {

// A message of one piece, with room for exactly one descriptor.
class FileMessage {
 public:
  FileMessage(void* data, std::size_t size) : piece_{data, size} {
    message_.msg_iov = &piece_;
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
  iovec piece_;
  msghdr message_{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
};

}  // namespace

Channel::Channel(Poller& poller, std::unique_ptr<Conduit> conduit, bool isTcp)
    : conduit_(std::move(conduit)), isTcp_(isTcp) {
  if (isTcp_) tuneConnection(socket());
  watch_.emplace(poller, socket().get(), [this] {
    flush();
    const std::function<void()> callback = onReadable_;
    callback();
  });
}

void Channel::send(FrameType type, std::string_view payload) {
  if (sendError_) return;
  if (isTcp_ && !acknowledgementOwed(socket())) owedSince_ = Clock::now();
  const Header header{static_cast<std::uint32_t>(type), static_cast<std::uint32_t>(payload.size())};
  output_.push_back(
      std::string(reinterpret_cast<const char*>(&header), sizeof header).append(payload));
  flush();
}

void Channel::sendFile(FrameType type, const FileDescriptor& file) {
  Header header{static_cast<std::uint32_t>(type), 0};
  FileMessage message(&header, sizeof header);
  message.attach(file.get());
  if (sendmsg(socket().get(), message.get(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return;
  if (errno != EPIPE && errno != ECONNRESET) throwSystemError("cannot pass on shared memory");
}

void Channel::flush() {
  try {
    while (!output_.empty()) {
      const Bytes rest = std::as_bytes(std::span(output_.front())).subspan(flushed_);
      flushed_ += conduit_->write({&rest, 1});
      if (flushed_ < output_.front().size()) break;
      output_.pop_front();
      flushed_ = 0;
    }
  } catch (const ConduitEnded& end) {
    sendError_ = end;  // the socket reports an error only once
    output_.clear();
  }
  watchForRoom();
}

void Channel::watchForRoom() noexcept {
  if (watch_) watch_->wantRoom(conduit_->wantsRoom(!output_.empty()));
}

std::optional<Frame> Channel::receive(std::size_t limit, bool takesFile) {
  if (!hasHeader_) {
    if (!fill(std::as_writable_bytes(std::span(&header_, 1)), takesFile)) return std::nullopt;
    if (header_.type < static_cast<std::uint32_t>(FrameType::kHello) ||
        header_.type > static_cast<std::uint32_t>(FrameType::kGiveUp) || header_.length > limit) {
      throw Error("it speaks another protocol");
    }
    arriving_.type = static_cast<FrameType>(header_.type);
    arriving_.payload.resize(header_.length);
    hasHeader_ = true;
  }
  if (!fill(std::as_writable_bytes(std::span(arriving_.payload)), false)) return std::nullopt;
  hasHeader_ = false;
  return std::exchange(arriving_, {});
}

bool Channel::fill(std::span<std::byte> target, bool takesFile) {
  try {
    while (filled_ < target.size()) {
      const auto rest = target.subspan(filled_);
      const std::size_t got = takesFile && !isTcp_ ? readWithFile(rest) : conduit_->read(rest);
      watchForRoom();  // reading moves a TLS handshake on
      if (got == 0) return false;
      filled_ += got;
    }
  } catch (const ConduitEnded& end) {
    if (sendError_ && end.error() != EPROTO) throw ConduitEnded(*sendError_);
    throw;
  }
  filled_ = 0;
  return true;
}

std::size_t Channel::readWithFile(std::span<std::byte> target) {
  FileMessage message(target.data(), target.size());
  long got = 0;
  FileDescriptor file = FileDescriptor::tryOpen([&] {
    got = recvmsg(socket().get(), message.get(), MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    return got > 0 ? message.attached() : -1;
  });
  if (file) {
    arriving_.file = std::move(file);
  } else if (got > 0 && (message.get()->msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throwSystemError("cannot take over shared memory");
  }
  if (got > 0) return static_cast<std::size_t>(got);
  if (got == 0 || (errno != EAGAIN && errno != EINTR)) throw ConduitEnded(got == 0 ? 0 : errno);
  return 0;
}

bool Channel::isConnected() const {
  return !isTcp_ || remoteAddress(socket()).family() != AF_UNSPEC;
}

bool Channel::isDelivered() const noexcept {
  return isFlushed() && (!isTcp_ || unacknowledgedBytes(socket()) == 0);
}

Clock::duration Channel::unansweredFor(Clock::time_point now) const noexcept {
  const auto sinceLastAnswer = isTcp_ ? acknowledgementOwed(socket()) : std::nullopt;
  if (!sinceLastAnswer) return {};
  return std::min<Clock::duration>(*sinceLastAnswer, now - owedSince_);
}

std::unique_ptr<Conduit> Channel::release() noexcept {
  mute();
  return std::move(conduit_);
}

}  // namespace wigwag::detail
