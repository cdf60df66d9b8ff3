#include "transport/connect/socket_stream.h"

#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "transport/gather_cursor.h"

namespace wigwag::detail::connect {
namespace {

constexpr std::size_t kMaxBuffers = 64;
// Up to about here, joining the buffers costs less than having the kernel walk a list of them.
constexpr std::size_t kMostJoinedBytes = 2048;
constexpr int kSendFlags = MSG_DONTWAIT | MSG_NOSIGNAL;

std::size_t bytesMoved(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM) return 0;
  throw StreamEnded(errno);
}

}  // namespace

StreamEnded::StreamEnded(int error)
    : StreamEnded(error, error == 0 ? "closed by the other side"
                                    : std::generic_category().message(error)) {}

std::size_t SocketStream::write(std::span<const transport::Bytes> buffers) {
  if (const transport::GatherCursor all(buffers); all.size() <= kMostJoinedBytes) {
    std::array<std::byte, kMostJoinedBytes> joined;  // the front is used
    const std::size_t bytes = all.copyFront(joined);
    return bytes == 0 ? 0 : bytesMoved(send(socket_.get(), joined.data(), bytes, kSendFlags));
  }
  std::size_t sent = 0;
  while (!buffers.empty()) {
    const auto batch = buffers.first(std::min(buffers.size(), kMaxBuffers));
    buffers = buffers.subspan(batch.size());
    std::array<iovec, kMaxBuffers> vectors;  // the front is used
    msghdr message{};
    message.msg_iov = vectors.data();
    std::size_t offered = 0;
    for (const transport::Bytes buffer : batch) {
      vectors[message.msg_iovlen++] = {const_cast<std::byte*>(buffer.data()), buffer.size()};
      offered += buffer.size();
    }
    const std::size_t taken = bytesMoved(sendmsg(socket_.get(), &message, kSendFlags));
    sent += taken;
    if (taken < offered) break;
  }
  return sent;
}

std::size_t SocketStream::read(std::span<std::byte> target) {
  const ssize_t got = recv(socket_.get(), target.data(), target.size(), MSG_DONTWAIT);
  if (got == 0) throw StreamEnded(0);
  return bytesMoved(got);
}

}  // namespace wigwag::detail::connect
