#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "core/clock.h"
#include "core/timing.h"
#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::launch {

// Keeps the ranks of one CUDA context from ending up in one hardware queue.
//
// A stream keeps its queue while it is busy, but an idle one loses it to other streams, and gets
// the longest unused at its next launch. Two threads that launch at the same moment can get the
// same one. If the first kernel waits for the second rank, whose work is behind it, nothing moves.
//
// So a rank whose stream may have no queue waits until its peers are in the same call, and so
// launch nothing of their own. They then launch one by one, and leave together. Every wait has a
// limit.
class LaunchSequencer {
  struct Shared;

 public:
  // The ranks that a call needs. None means all.
  using Peers = std::optional<std::span<const int>>;

  // What is known of the hardware queue of the call's stream.
  enum class Queue : std::uint8_t {
    kKept,        // since the rank's last call
    kUnknown,     // it may have none
    kIrrelevant,  // the call launches nothing that waits
  };

  // One call's launches are made while this lives.
  class Section {
   public:
    // It waits for the peers, unless the stream still has the queue that it had when it last did.
    Section(LaunchSequencer& sequencer, Peers peers, Queue queue);
    Section(const Section&) = delete;
    Section& operator=(const Section&) = delete;
    ~Section();

    // Whether it waited in vain, so that a peer may be launching now.
    bool hasGivenUp() const { return hasGivenUp_; }

   private:
    LaunchSequencer& sequencer_;
    bool haveAllArrived_ = false;
    bool hasGivenUp_ = false;
    std::unique_lock<std::mutex> launching_;
  };

  // The ranks of a context find each other by `group`. No wait is longer than `limit`.
  LaunchSequencer(std::uint64_t group, std::span<const devices::DeviceInfo> devices, int rank,
                  Clock::duration limit = timing::kGpuSequencerTimeout);

  // A peer that replays a graph takes part in a call without counting it. It makes up for that by
  // asking `isIdle` whether this rank's calls have all ended, so none of them may end before its
  // peers have taken part. Null removes the check.
  void setIdleCheck(std::function<bool()> isIdle);

 private:
  // A call has two stages: the rank has reached it, and has launched it.
  void advance();
  void catchUp();
  bool awaitPeers() const;

  const Clock::duration limit_;
  std::vector<int> ranks_;  // of this context; a rank's place here is its index
  std::size_t index_ = 0;
  std::shared_ptr<Shared> shared_;
  std::vector<bool> wasAwaited_;     // by index, since the stream got its queue
  std::vector<std::size_t> needed_;  // the indices of the present call's peers
};

}  // namespace wigwag::detail::gpu::launch
