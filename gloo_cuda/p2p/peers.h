#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>

#include "communicator/group.h"
#include "gloo_cuda/p2p/context.h"
#include "gloo_cuda/p2p/staging_memory.h"

namespace wigwag::detail::gpu::p2p {

// What a rank says of itself, in each header and each reply.
struct RankInfo {
  std::array<char, 16> gpu{};
  std::array<char, 64> stagingHandle{};
  Word context = 0;
  Word stagingId = 0;  // 0 if it has none
  Word mappedId = 0;   // of the StagingMemory of the rank that this goes to, once it is mapped
};

// Which of a group's ranks can read which one's StagingMemory. No step waits for a peer: a rank
// learns that one is on its GPU, allocates at its next send and says so, and the peer maps the
// memory at one of its next calls and says so too. Thread-safe.
class Peers {
 public:
  Peers(const communicator::Group& group, Context& context) : group_(group), context_(context) {}

  RankInfo infoFor(int peer) const;
  void learn(int peer, const RankInfo& info);
  // Throws if it is not mapped.
  devices::Memory stagingOf(int peer, Word id) const;

  // These two call CUDA. The first gives null unless `peer` has mapped this rank's memory.
  std::shared_ptr<StagingMemory> ownStagingFor(int peer);
  void mapOthers();

 private:
  struct Peer {
    RankInfo info;
    bool hasTriedToMap = false;
    devices::Memory staging;
  };

  bool isOnThisGpu(int peer, const RankInfo& info) const;

  const communicator::Group& group_;
  Context& context_;
  std::atomic<bool> hasUnmapped_ = false;
  mutable Mutex mutex_;  // never held around a call of CUDA's
  std::map<int, Peer> peers_ WIGWAG_GUARDED_BY(mutex_);
  std::shared_ptr<StagingMemory> own_ WIGWAG_GUARDED_BY(mutex_);
  bool hasTriedToAllocate_ WIGWAG_GUARDED_BY(mutex_) = false;
};

}  // namespace wigwag::detail::gpu::p2p
