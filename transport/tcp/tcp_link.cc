#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

namespace wigwag::detail::tcp {
namespace {

// Up to about here, copying a payload a second time is cheaper than a second system call.
constexpr std::size_t kReadAheadBytes = std::size_t{20} << 10;

}  // namespace

TcpLink::TcpLink(std::unique_ptr<connect::SocketStream> stream)
    : stream_(std::move(stream)),
      path_(socket()),
      staging_(std::make_unique_for_overwrite<Staging>()) {
  connect::tuneForData(socket());
}

std::size_t TcpLink::send(std::span<const transport::Bytes> buffers) {
  try {
    const std::size_t bytes = stream_->write(buffers);
    taken_ += bytes;
    return bytes;
  } catch (const connect::StreamEnded& end) {
    throw closedBy(end.what());
  }
}

// The socket of a process that has ended answers any arrival, or data left unread, with a reset,
// and forgets what it has not transmitted. What it has transmitted is ahead of that reset. Waiting
// for the acknowledgement as well would cost a round trip, which the other kernel may delay by
// 40 ms. TLS puts more bytes into the socket than were taken, so the position errs on the low side.
bool TcpLink::isFlushed() noexcept {
  if (transmitted_ < flushTo_)
    transmitted_ = taken_ - std::min<std::uint64_t>(taken_, connect::unsentBytes(socket()));
  return transmitted_ >= flushTo_;
}

transport::Bytes TcpLink::peek(std::size_t wanted) {
  if (staged_.empty()) {
    const std::size_t limit = std::clamp(wanted, kReadAheadBytes, kStagingBytes);
    staged_ = {staging_->bytes.data(), read({staging_->bytes.data(), limit})};
  }
  return staged_;
}

std::size_t TcpLink::receive(std::span<std::byte> target) {
  if (target.empty()) return 0;
  if (staged_.empty() && target.size() >= kReadAheadBytes) return read(target);
  const std::size_t bytes = std::min(target.size(), peek(target.size()).size());
  std::memcpy(target.data(), staged_.data(), bytes);
  consume(bytes);
  return bytes;
}

std::optional<pollfd> TcpLink::armForSleep(bool forRoom) {
  if (hasUnread()) return std::nullopt;
  return pollfd{socket().get(), static_cast<short>(forRoom ? POLLIN | POLLOUT : POLLIN), 0};
}

void TcpLink::close(Deadline deadline) noexcept {
  staged_ = {};
  const os::FileDescriptor* const only = &socket();
  connect::finishSending({&only, 1}, deadline);
}

std::size_t TcpLink::read(std::span<std::byte> target) {
  try {
    return stream_->read(target);
  } catch (const connect::StreamEnded& end) {
    throw closedBy(end.what());
  }
}

void TcpLink::checkPaths() {
  if (connect::hasConnectionEnded(socket())) throw closedBy("the connection has ended");
  if (connect::isPathSilent(socket())) throw closedBy("nothing is acknowledged");
}

}  // namespace wigwag::detail::tcp
