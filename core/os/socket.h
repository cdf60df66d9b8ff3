#pragma once

#include <poll.h>

#include <cstddef>
#include <optional>
#include <span>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "core/os/socket_address.h"

namespace wigwag::detail::os {

// Every socket made here is non-blocking and closed on exec, and a TCP one has TCP_NODELAY. A lack
// of descriptors or memory is thrown as ResourceError. Any other failure gives an empty descriptor
// and leaves the reason in errno, since the caller usually has another address to try.

// An IPv6 listener takes IPv6 only, so the two families can share a port. A port that was closed a
// moment ago can be had again at once.
FileDescriptor tryListen(const SocketAddress& address, int type = SOCK_STREAM);

// Empty with EAGAIN if nobody is waiting.
FileDescriptor tryAccept(const FileDescriptor& listener);

// Starts to connect. When the socket turns writable, ask `connectError`. A Unix listener whose
// backlog is full gives EAGAIN: try again later.
FileDescriptor startConnect(const SocketAddress& address, int type = SOCK_STREAM);

// 0 if the connection stands, otherwise an errno. A socket that dials a free port of its own host
// can connect to itself, which counts as refused.
int connectError(const FileDescriptor& socket);

// For IP sockets. AF_UNSPEC if there is none.
SocketAddress localAddress(const FileDescriptor& socket);
SocketAddress remoteAddress(const FileDescriptor& socket);

// Whether the other end of a Unix socket belongs to this process's effective user.
bool isSameUser(const FileDescriptor& socket);

// The bytes moved, which is 0 if the call would block. Nothing if the connection is over: errno
// then says why, and is 0 after an orderly close. Never raises SIGPIPE.
std::optional<std::size_t> sendSome(const FileDescriptor& socket, const void* data,
                                    std::size_t bytes);
std::optional<std::size_t> receiveSome(const FileDescriptor& socket, void* data, std::size_t bytes);

// poll(2) up to a deadline, through signals. False if nothing was ready by then.
bool pollUntil(std::span<pollfd> descriptors, Deadline deadline);
bool pollUntil(const FileDescriptor& descriptor, short events, Deadline deadline);

}  // namespace wigwag::detail::os
