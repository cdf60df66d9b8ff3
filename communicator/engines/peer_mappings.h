#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "core/os/peer_process.h"
#include "core/shared_buffers.h"

namespace wigwag::detail::engines {

// This rank's mappings of the other ranks' shared buffers. They are kept from call to call.
class PeerMappings {
 public:
  // Null if it cannot be mapped. The pointer lasts as long as the owner keeps the buffer.
  const std::byte* find(int rank, const os::PeerProcess& owner, const SharedLocation& location) {
    auto found = mappings_.find({rank, location.file.id});
    if (found == mappings_.end()) {
      // A buffer that was freed has no pages any more, but it still takes addresses here.
      std::erase_if(mappings_, [&](const auto& each) {
        return each.first.first == rank && !owner.hasOpen(each.second.file);
      });
      if (mappings_.size() >= kMostMappings) return nullptr;
      os::SharedMemory memory = owner.map(location.file);
      if (memory.data() == nullptr) return nullptr;
      found =
          mappings_.try_emplace({rank, location.file.id}, location.file, std::move(memory)).first;
    }
    return found->second.memory.data() + location.offset;
  }

  void clear() noexcept { mappings_.clear(); }

 private:
  // A process may have 65,530 mappings by default, and the program needs most of them.
  static constexpr std::size_t kMostMappings = 2048;

  struct Mapping {
    Mapping(os::SharedFile shared, os::SharedMemory mapped)
        : file(shared), memory(std::move(mapped)) {}

    os::SharedFile file;
    os::SharedMemory memory;
  };

  std::map<std::pair<int, std::uint64_t>, Mapping> mappings_;  // by rank and id
};

}  // namespace wigwag::detail::engines
