#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/clock.h"
#include "core/file_descriptor.h"

namespace wigwag::detail {

// A path on which nothing has been acknowledged for this long counts as cut.
inline constexpr std::chrono::seconds kCutAfter{20};

// Sends small writes at once, and has the kernel probe an idle connection, which keeps it in the
// tables of a NAT and ends it 30 s after the other host has gone.
void tuneConnection(const FileDescriptor& socket) noexcept;

// What a data link needs besides.
void tuneForData(const FileDescriptor& socket) noexcept;

// Has the socket take no more than about `bytes` beyond those that are on their way, and poll as
// writable only below half of that.
void limitUnsent(const FileDescriptor& socket, std::size_t bytes) noexcept;

// If the other host's kernel owes an acknowledgement, how long ago it gave the last one. A kernel
// that has closed its window, because its process does not read, owes none.
std::optional<std::chrono::milliseconds> acknowledgementOwed(const FileDescriptor& socket) noexcept;

// What a connection has delivered, and for how long it has had bytes that only the network held up.
struct Workload {
  std::uint64_t bytes = 0;
  std::chrono::microseconds busy{};
};

Workload workloadOf(const FileDescriptor& socket) noexcept;

// Bytes written that the other kernel has not acknowledged. The end of the stream counts as one.
int unacknowledgedBytes(const FileDescriptor& socket) noexcept;

// Ends the streams, and waits until the other kernel has all their data or the path is cut. Closing
// sooner can lose it: a closed socket answers any arrival with a reset, and forgets what it had
// still to send. Arrivals are dropped.
void finishSending(std::span<const FileDescriptor* const> sockets, Deadline deadline) noexcept;

}  // namespace wigwag::detail
