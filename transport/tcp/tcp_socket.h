#pragma once

#include <chrono>
#include <optional>

#include "core/clock.h"
#include "core/file_descriptor.h"

namespace wigwag::detail {

// Sends small writes at once, and has the kernel probe an idle connection, which keeps it in the
// tables of a NAT and ends it 30 s after the other host has gone.
void tuneConnection(const FileDescriptor& socket) noexcept;

// What a data link needs besides.
void tuneForData(const FileDescriptor& socket) noexcept;

// If the other host's kernel owes an acknowledgement, how long ago it gave the last one. A kernel
// that has closed its window, because its process does not read, owes none.
std::optional<std::chrono::milliseconds> acknowledgementOwed(const FileDescriptor& socket) noexcept;

// Bytes written that the other kernel has not acknowledged. The end of the stream counts as one.
int unacknowledgedBytes(const FileDescriptor& socket) noexcept;

// After shutdown(SHUT_WR), waits until the other kernel has all the data. Closing sooner can lose
// it: a closed socket answers any arrival with a reset, and forgets what it had still to send.
void awaitAcknowledgement(const FileDescriptor& socket, Deadline deadline) noexcept;

}  // namespace wigwag::detail
