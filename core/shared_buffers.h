#pragma once

#include <cstddef>
#include <cstdint>

#include "core/os/peer_process.h"

namespace wigwag::detail {

// Where some memory lies in one of this process's `SharedBuffer`s.
struct SharedLocation {
  os::SharedFile file;
  std::uint64_t offset = 0;

  explicit operator bool() const noexcept { return file.id != 0; }
};

// False unless all of it lies in one. Thread-safe.
SharedLocation locateShared(const std::byte* start, std::size_t bytes);

// Throws ArgumentError if that memory was at `located`, and has been freed since. It then reads as
// zeros to other ranks, and its owner need never touch it.
void checkStillShared(const SharedLocation& located, const std::byte* start, std::size_t bytes);

}  // namespace wigwag::detail
