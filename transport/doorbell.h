#pragma once

#include <cstdint>

#include "core/os/file_descriptor.h"

namespace wigwag::detail::transport {

// Wakes a sleeping thread of any rank on this host, with one descriptor however many ranks there
// are. It carries no data, so a stray ring costs one spurious wake-up.
class Doorbell {
 public:
  Doorbell();

  // What other ranks ring. Never 0.
  std::uint64_t address() const noexcept { return address_; }

  // Readable from a ring until `clear`.
  int descriptor() const noexcept { return socket_.get(); }
  void clear() noexcept;

  // Rings the doorbell at `address`, which may be this one or one that is gone. Never blocks, and
  // never loses a ring to a doorbell that is silent.
  void ring(std::uint64_t address) const noexcept;

 private:
  std::uint64_t address_;
  os::FileDescriptor socket_;
};

}  // namespace wigwag::detail::transport
