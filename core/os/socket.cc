#include "core/os/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <ratio>

namespace wigwag::detail::os {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void throwIfExhausted(std::string_view what) {
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
    throwSystemError(what);
  }
}

void enableOption(const FileDescriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

// With SO_REUSEADDR on both, a socket that dials from some port does not bar a listener from it.
FileDescriptor openSocket(int family, int type) {
  auto socket = FileDescriptor::tryOpen([&] { return ::socket(family, type | kFlags, 0); });
  if (!socket) {
    throwIfExhausted("cannot open a socket");
  } else if (family != AF_UNIX) {
    enableOption(socket, SOL_SOCKET, SO_REUSEADDR);
    enableOption(socket, IPPROTO_TCP, TCP_NODELAY);  // accepted sockets inherit it
  }
  return socket;
}

FileDescriptor closeKeepingErrno(FileDescriptor& socket) {
  const int error = errno;
  socket = {};
  errno = error;
  return {};
}

SocketAddress queryAddress(int (*query)(int, sockaddr*, socklen_t*), const FileDescriptor& socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return query(socket.get(), address, &size) == 0 ? SocketAddress(*address) : SocketAddress();
}

std::optional<std::size_t> bytesMoved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  return std::nullopt;
}

}  // namespace

FileDescriptor tryListen(const SocketAddress& address, int type) {
  FileDescriptor socket = openSocket(address.family(), type);
  if (!socket) return socket;
  if (address.family() == AF_INET6) enableOption(socket, IPPROTO_IPV6, IPV6_V6ONLY);
  // The kernel cuts the backlog down to net.core.somaxconn.
  if (bind(socket.get(), address.data(), address.size()) != 0 ||
      listen(socket.get(), INT_MAX) != 0) {
    throwIfExhausted("cannot listen");
    return closeKeepingErrno(socket);
  }
  return socket;
}

FileDescriptor tryAccept(const FileDescriptor& listener) {
  for (;;) {
    auto socket =
        FileDescriptor::tryOpen([&] { return accept4(listener.get(), nullptr, nullptr, kFlags); });
    if (socket) return socket;
    throwIfExhausted("cannot accept a connection");
    if (errno != ECONNABORTED && errno != EINTR) return socket;
  }
}

FileDescriptor startConnect(const SocketAddress& address, int type) {
  FileDescriptor socket = openSocket(address.family(), type);
  if (socket && connect(socket.get(), address.data(), address.size()) != 0 &&
      errno != EINPROGRESS) {
    throwIfExhausted("cannot connect");
    return closeKeepingErrno(socket);
  }
  return socket;
}

int connectError(const FileDescriptor& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) != 0) return errno;
  if (error != 0) return error;
  const SocketAddress local = localAddress(socket);
  return local.family() != AF_UNSPEC && local == remoteAddress(socket) ? ECONNREFUSED : 0;
}

SocketAddress localAddress(const FileDescriptor& socket) {
  return queryAddress(getsockname, socket);
}

SocketAddress remoteAddress(const FileDescriptor& socket) {
  return queryAddress(getpeername, socket);
}

bool isSameUser(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

std::optional<std::size_t> sendSome(const FileDescriptor& socket, const void* data,
                                    std::size_t bytes) {
  return bytesMoved(send(socket.get(), data, bytes, MSG_NOSIGNAL | MSG_DONTWAIT));
}

std::optional<std::size_t> receiveSome(const FileDescriptor& socket, void* data,
                                       std::size_t bytes) {
  if (bytes == 0) return 0;
  const ssize_t result = recv(socket.get(), data, bytes, MSG_DONTWAIT);
  if (result != 0) return bytesMoved(result);
  errno = 0;
  return std::nullopt;
}

bool pollUntil(std::span<pollfd> descriptors, Deadline deadline) {
  for (;;) {
    const auto nanoseconds = Clock::sleepTimeUntil(deadline).count();
    const timespec limit{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
    const int ready = ppoll(descriptors.data(), descriptors.size(), &limit, nullptr);
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) throwSystemError("poll");
    if (ready == 0 && Clock::now() >= deadline) return false;
  }
}

bool pollUntil(const FileDescriptor& descriptor, short events, Deadline deadline) {
  pollfd one{descriptor.get(), events, 0};
  return pollUntil({&one, 1}, deadline);
}

}  // namespace wigwag::detail::os
