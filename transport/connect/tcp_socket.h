#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "core/os/socket_address.h"
#include "core/timing.h"

namespace wigwag::detail::connect {

// Sends small writes at once, and has the kernel probe an idle connection, which keeps it in the
// tables of a NAT and ends it once its path is cut.
void tuneConnection(const os::FileDescriptor& socket) noexcept;

// What a data link needs besides.
void tuneForData(const os::FileDescriptor& socket) noexcept;

// Has the socket take no more than about `bytes` beyond those that are on their way, and poll as
// writable only below half of that.
void limitUnsent(const os::FileDescriptor& socket, std::size_t bytes) noexcept;

// If the other host's kernel owes an acknowledgement, how long ago it gave the last one. A kernel
// that has closed its TCP window, because its process does not read, owes none.
std::optional<std::chrono::milliseconds> acknowledgementOwed(
    const os::FileDescriptor& socket) noexcept;

// Whether the kernel has sent again and again, for timing::kPathTimeout, with no answer.
bool isPathSilent(const os::FileDescriptor& socket) noexcept;

// For a kernel that keeps none of the counts that isPathSilent needs, as gVisor's: whether it waits
// that long between two tries. There, a closed window looks the same.
bool isBackingOffUncounted(const os::FileDescriptor& socket) noexcept;

// Whether the connection has been reset, closed by the other side, or given up by this kernel.
bool hasConnectionEnded(const os::FileDescriptor& socket) noexcept;

// Has closing the socket send a reset, and not an end of file.
void resetOnClose(const os::FileDescriptor& socket) noexcept;

// The two addresses of a connection, which the socket forgets when that ends.
struct Path {
  Path() = default;
  explicit Path(const os::FileDescriptor& socket);

  // "eth0 (10.0.0.1 to 10.0.0.2)"
  std::string describe() const;

  os::SocketAddress local;
  os::SocketAddress remote;
};

// What a connection has delivered, and for how long it has had bytes that only the network held up.
struct TcpStats {
  std::uint64_t bytes = 0;
  std::chrono::microseconds busy{};
};

TcpStats statsOf(const os::FileDescriptor& socket) noexcept;

// Bytes written that the other kernel has not acknowledged. The end of the stream counts as one.
int unacknowledgedBytes(const os::FileDescriptor& socket) noexcept;

// Bytes written that this kernel has not transmitted, or never will.
std::size_t unsentBytes(const os::FileDescriptor& socket) noexcept;

// Ends the streams, and waits until the other kernel has all their data or the path is cut. Closing
// sooner can lose it: a closed socket answers any arrival with a reset, and forgets what it had
// still to send. Arrivals are dropped.
void finishSending(std::span<const os::FileDescriptor* const> sockets, Deadline deadline) noexcept;

}  // namespace wigwag::detail::connect
