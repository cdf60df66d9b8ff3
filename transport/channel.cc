#include "transport/channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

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

ChannelEnded::ChannelEnded(int error)
    : Error(error == 0 ? "closed by the other side" : std::generic_category().message(error)),
      error_(error) {}

Channel::Channel(Poller& poller, FileDescriptor socket, bool isTcp)
    : socket_(std::move(socket)), isTcp_(isTcp) {
  if (isTcp_) tuneConnection(socket_);
  watch_.emplace(poller, socket_.get(), [this] {
    flush();
    const std::function<void()> callback = onReadable_;
    callback();
  });
}

void Channel::send(FrameType type, std::string_view payload) {
  if (sendError_ != 0) return;
  if (isTcp_ && !acknowledgementOwed(socket_)) owedSince_ = Clock::now();
  const Header header{static_cast<std::uint32_t>(type), static_cast<std::uint32_t>(payload.size())};
  // Room for both first, so that running out of memory leaves no half of a frame.
  output_.reserve(output_.size() + sizeof header + payload.size());
  output_.append(reinterpret_cast<const char*>(&header), sizeof header).append(payload);
  flush();
}

void Channel::sendFile(FrameType type, const FileDescriptor& file) {
  Header header{static_cast<std::uint32_t>(type), 0};
  FileMessage message(&header, sizeof header);
  message.attach(file.get());
  if (sendmsg(socket_.get(), message.get(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return;
  if (errno != EPIPE && errno != ECONNRESET) throwSystemError("cannot pass on shared memory");
}

void Channel::flush() noexcept {
  if (output_.empty()) return;
  const ssize_t sent = ::send(socket_.get(), &output_[flushed_], output_.size() - flushed_,
                              MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) {
    flushed_ += static_cast<std::size_t>(sent);
  } else if (errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM) {
    sendError_ = errno;  // the socket reports an error only once
    flushed_ = output_.size();
  }
  if (flushed_ >= output_.size() / 2) output_.erase(0, std::exchange(flushed_, 0));
  if (output_.empty() && output_.capacity() > 4096) output_.shrink_to_fit();
  if (watch_) watch_->wantRoom(!output_.empty());
}

std::optional<Frame> Channel::receive(std::size_t limit, bool takesFile) {
  if (!hasHeader_) {
    if (!fill(reinterpret_cast<char*>(&header_), sizeof header_, takesFile)) return std::nullopt;
    if (header_.type < static_cast<std::uint32_t>(FrameType::kHello) ||
        header_.type > static_cast<std::uint32_t>(FrameType::kGiveUp) || header_.length > limit) {
      throw Error("it speaks another protocol");
    }
    arriving_.type = static_cast<FrameType>(header_.type);
    arriving_.payload.resize(header_.length);
    hasHeader_ = true;
  }
  if (!fill(arriving_.payload.data(), header_.length, false)) return std::nullopt;
  hasHeader_ = false;
  return std::exchange(arriving_, {});
}

bool Channel::fill(char* target, std::size_t size, bool takesFile) {
  while (filled_ < size) {
    const long got = takesFile && !isTcp_
                         ? readWithFile(target + filled_, size - filled_)
                         : recv(socket_.get(), target + filled_, size - filled_, MSG_DONTWAIT);
    if (got == 0) throw ChannelEnded(sendError_);
    if (got < 0) {
      if (errno == EAGAIN || errno == EINTR) return false;
      throw ChannelEnded(sendError_ != 0 ? sendError_ : errno);
    }
    filled_ += static_cast<std::size_t>(got);
  }
  filled_ = 0;
  return true;
}

long Channel::readWithFile(char* target, std::size_t size) {
  FileMessage message(target, size);
  long got = 0;
  FileDescriptor file = FileDescriptor::tryOpen([&] {
    got = recvmsg(socket_.get(), message.get(), MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    return got > 0 ? message.attached() : -1;
  });
  if (file) {
    arriving_.file = std::move(file);
  } else if (got > 0 && (message.get()->msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throwSystemError("cannot take over shared memory");
  }
  return got;
}

bool Channel::isDelivered() const noexcept {
  return isFlushed() && (!isTcp_ || unacknowledgedBytes(socket_) == 0);
}

Clock::duration Channel::unansweredFor(Clock::time_point now) const noexcept {
  const auto sinceLastAnswer = isTcp_ ? acknowledgementOwed(socket_) : std::nullopt;
  if (!sinceLastAnswer) return {};
  return std::min<Clock::duration>(*sinceLastAnswer, now - owedSince_);
}

FileDescriptor Channel::release() noexcept {
  mute();
  return std::move(socket_);
}

}  // namespace wigwag::detail
