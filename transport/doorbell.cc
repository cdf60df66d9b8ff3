#include "transport/doorbell.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <string_view>

#include "core/os/socket_address.h"
#include "core/os/system.h"

namespace wigwag::detail::transport {
namespace {

int openDatagramSocket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

os::SocketAddress socketAddressOf(std::uint64_t address) {
  constexpr std::string_view kPrefix = "wigwag-bell-";
  std::array<char, 32> name{};
  char* digits = name.data() + kPrefix.copy(name.data(), kPrefix.size());
  const char* end = std::to_chars(digits, name.data() + name.size(), address, 16).ptr;
  return os::SocketAddress::abstractUnix({name.data(), end});
}

bool isFull(const os::FileDescriptor& from, const os::SocketAddress& to) {
  return sendto(from.get(), "!", 1, MSG_NOSIGNAL, to.data(), to.size()) < 0 && errno == EAGAIN;
}

}  // namespace

Doorbell::Doorbell()
    : address_(os::randomId()),
      socket_(os::FileDescriptor::open("cannot open a socket", openDatagramSocket)) {
  const os::SocketAddress name = socketAddressOf(address_);
  if (bind(socket_.get(), name.data(), name.size()) != 0)
    os::throwSystemError("cannot name a socket");
}

void Doorbell::clear() noexcept {
  // Linux needs no buffer to drop a datagram, but QEMU's user mode then leaves it where it is.
  char dropped = 0;
  iovec buffer{&dropped, 1};
  std::array<mmsghdr, 16> rings{};
  for (mmsghdr& ring : rings) {
    ring.msg_hdr.msg_iov = &buffer;
    ring.msg_hdr.msg_iovlen = 1;
  }
  // Bounded, so that another process that keeps ringing cannot hold the caller here.
  for (int turn = 0; turn < 64; ++turn) {
    const int count = recvmmsg(socket_.get(), rings.data(), rings.size(), MSG_DONTWAIT, nullptr);
    if (count < static_cast<int>(rings.size())) return;
  }
}

void Doorbell::ring(std::uint64_t address) const noexcept {
  const os::SocketAddress name = socketAddressOf(address);
  if (!isFull(socket_, name)) return;
  // Either that doorbell is ringing already, or rings that others have not cleared fill this
  // socket's own buffer. A new socket can fail for the first reason only.
  if (const auto fresh = os::FileDescriptor::tryOpen(openDatagramSocket)) isFull(fresh, name);
}

}  // namespace wigwag::detail::transport
