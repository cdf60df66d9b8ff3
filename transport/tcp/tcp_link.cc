#include "transport/tcp/tcp_link.h"

#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "transport/tcp/tcp_socket.h"

namespace wigwag::detail {
namespace {

// Small enough to be still in cache when it is reduced. Its pages are touched only as needed.
constexpr std::size_t kStagingBytes = std::size_t{128} << 10;
// Up to about here, copying a payload a second time is cheaper than a second system call.
constexpr std::size_t kReadAheadBytes = std::size_t{20} << 10;
constexpr std::size_t kMaxPieces = 64;

bool wouldBlock() { return errno == EAGAIN || errno == EINTR; }

class TcpLink final : public Link {
 public:
  explicit TcpLink(FileDescriptor socket)
      : socket_(std::move(socket)), staging_(std::make_unique_for_overwrite<Staging>()) {
    tuneForData(socket_);
  }

  std::size_t send(std::span<const Bytes> pieces) override {
    std::size_t sent = 0;
    while (!pieces.empty()) {
      const auto batch = pieces.first(std::min(pieces.size(), kMaxPieces));
      pieces = pieces.subspan(batch.size());
      std::array<iovec, kMaxPieces> vectors;  // NOLINT(*-member-init): only the front is used
      msghdr message{};
      message.msg_iov = vectors.data();
      std::size_t offered = 0;
      for (const Bytes piece : batch) {
        vectors[message.msg_iovlen++] = {const_cast<std::byte*>(piece.data()), piece.size()};
        offered += piece.size();
      }
      const ssize_t taken = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (taken < 0) {
        if (wouldBlock() || sent > 0) break;
        throwClosed();
      }
      sent += static_cast<std::size_t>(taken);
      if (static_cast<std::size_t>(taken) < offered) break;
    }
    return sent;
  }

  Bytes peek(std::size_t wanted) override {
    if (staged_.empty()) {
      const std::size_t limit = std::clamp(wanted, kReadAheadBytes, kStagingBytes);
      staged_ = {staging_->bytes.data(), read({staging_->bytes.data(), limit})};
    }
    return staged_;
  }

  void consume(std::size_t bytes) override { staged_ = staged_.subspan(bytes); }

  std::size_t receive(std::span<std::byte> target) override {
    if (target.empty()) return 0;
    if (staged_.empty() && target.size() >= kReadAheadBytes) return read(target);
    const std::size_t bytes = std::min(target.size(), peek(target.size()).size());
    std::memcpy(target.data(), staged_.data(), bytes);
    consume(bytes);
    return bytes;
  }

  std::optional<pollfd> armForSleep(bool forRoom) override {
    if (!staged_.empty()) return std::nullopt;
    return pollfd{socket_.get(), static_cast<short>(forRoom ? POLLIN | POLLOUT : POLLIN), 0};
  }

  void disarm() noexcept override {}

  void close(Deadline deadline) noexcept override {
    staged_ = {};
    shutdown(socket_.get(), SHUT_WR);
    awaitAcknowledgement(socket_, deadline);
  }

 private:
  struct alignas(64) Staging {
    std::array<std::byte, kStagingBytes> bytes;
  };

  [[noreturn]] static void throwClosed() {
    if (errno == ENOMEM || errno == ENOBUFS) throwSystemError("cannot use a TCP link");
    throw LinkClosed("the TCP link has ended: " + std::generic_category().message(errno));
  }

  std::size_t read(std::span<std::byte> target) {
    const ssize_t got = recv(socket_.get(), target.data(), target.size(), MSG_DONTWAIT);
    if (got > 0) return static_cast<std::size_t>(got);
    if (got == 0) throw LinkClosed("the TCP link has ended");
    if (!wouldBlock()) throwClosed();
    return 0;
  }

  FileDescriptor socket_;
  std::unique_ptr<Staging> staging_;
  Bytes staged_;
};

}  // namespace

std::unique_ptr<Link> makeTcpLink(FileDescriptor socket) {
  return std::make_unique<TcpLink>(std::move(socket));
}

}  // namespace wigwag::detail
