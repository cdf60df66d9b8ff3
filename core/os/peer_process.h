#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/os/shared_memory.h"

namespace wigwag::detail::os {

// A memfd that some process has open. Its name has the id, which is random and not 0.
struct SharedFile {
  static std::string nameOf(std::uint64_t id);

  std::uint64_t id = 0;
  int descriptor = -1;
};

// A process of this machine, whose memory another one may read if the kernel allows it. Nothing
// here writes to that memory, or changes who may read it.
//
// A pid passes to another process once its own has ended. So what was read counts only if the
// process has shown afterwards that it is still there.
class PeerProcess {
 public:
  static PeerProcess self() noexcept;

  // Whether the pid of each means the same to the other. The calls below need that.
  bool sharesPidsWith(const PeerProcess& other) const noexcept {
    return pidNamespace_ != 0 && pidNamespace_ == other.pidNamespace_;
  }

  // With process_vm_readv. False if it is refused, or if any of the bytes cannot be read.
  bool read(std::byte* target, std::uintptr_t source, std::size_t bytes) const noexcept;

  // Read-only. Empty if it is refused or closed, or if this process is at a limit.
  SharedMemory map(const SharedFile& file) const;
  bool hasOpen(const SharedFile& file) const;

 private:
  std::uint64_t pidNamespace_ = 0;  // its inode, or 0 if that is unknown
  int pid_ = 0;
};

// For memory that a peer is about to read. It may be a file whose server does not answer. Then its
// owner is the one to hang, and to be named by the peer, whom no timeout could get out of the
// system call.
void touchPages(std::span<const std::byte> memory) noexcept;

}  // namespace wigwag::detail::os
