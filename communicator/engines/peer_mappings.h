#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "core/mutex.h"
#include "core/os/peer_process.h"

namespace wigwag::detail::engines {

// A rank's mappings of other ranks' shared buffers, for all its groups. Thread-safe.
class PeerMappings {
 public:
  using Mapping = std::shared_ptr<const os::SharedMemory>;

  // Null if it cannot be mapped. `peer` is the identity of the owner's mesh.
  Mapping find(std::uint64_t peer, const os::PeerProcess& owner, const os::SharedFile& file) {
    const MutexLock lock(mutex_);
    if (const auto known = entries_.find({peer, file.id}); known != entries_.end())
      return known->second.mapping;
    // A buffer that was freed has no pages any more, but it still takes addresses here.
    std::erase_if(entries_, [&](const auto& each) {
      return each.first.first == peer && !owner.hasOpen(each.second.file);
    });
    if (entries_.size() >= kMostMappings) return nullptr;
    Mapping mapping = std::make_shared<os::SharedMemory>(owner.map(file));
    if (mapping->data() == nullptr) return nullptr;
    entries_[{peer, file.id}] = {file, mapping};
    return mapping;
  }

  // A process that ends does not free its buffers. Their pages stay until nobody has them mapped.
  void drop(std::uint64_t peer) noexcept {
    const MutexLock lock(mutex_);
    entries_.erase(entries_.lower_bound({peer, 0}), entries_.upper_bound({peer, UINT64_MAX}));
  }

 private:
  // A process may have 65,530 mappings by default, and the program needs most of them.
  static constexpr std::size_t kMostMappings = 2048;

  struct Entry {
    os::SharedFile file;
    Mapping mapping;
  };

  Mutex mutex_;  // only os::forkMutex is taken under it
  // By the peer and the file's id.
  std::map<std::pair<std::uint64_t, std::uint64_t>, Entry> entries_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::engines
