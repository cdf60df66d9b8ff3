#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "transport/tcp/tcp_socket.h"

namespace wigwag::detail {
namespace {

// Up to about here, copying a payload a second time is cheaper than a second system call.
constexpr std::size_t kReadAheadBytes = std::size_t{20} << 10;

}  // namespace

TcpLink::TcpLink(std::unique_ptr<Conduit> conduit)
    : conduit_(std::move(conduit)), staging_(std::make_unique_for_overwrite<Staging>()) {
  tuneForData(socket());
}

std::size_t TcpLink::send(std::span<const Bytes> pieces) {
  try {
    return conduit_->write(pieces);
  } catch (const ConduitEnded& end) {
    throwClosed(end);
  }
}

Bytes TcpLink::peek(std::size_t wanted) {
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
  const FileDescriptor* const only = &socket();
  finishSending({&only, 1}, deadline);
}

std::size_t TcpLink::read(std::span<std::byte> target) {
  try {
    return conduit_->read(target);
  } catch (const ConduitEnded& end) {
    throwClosed(end);
  }
}

void TcpLink::throwClosed(const ConduitEnded& end) {
  hasBroken_ = hasBroken_ || end.error() != 0;
  throw LinkClosed(std::string("the TCP link has ended: ") + end.what());
}

}  // namespace wigwag::detail
