#pragma once

#include <cstddef>
#include <vector>

#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::group {

// One rank's side of a group's agreement on whether its large calls use the ranks' SlotPools.
//
// Each rank *offers* the group a pair of slots from its pool. While all offers stand, the group can
// take the *lease*, and its calls then use those pairs. Otherwise they use the group's own small
// slots. No rank ever waits for a pair, so groups cannot hold each other up.
//
// The ranks must cut each call alike, though they enqueue it at different times. So the lease
// begins and ends only while the ranks are *level*: each has enqueued all the calls that any has
// begun. The host does not see a graph's replays, so a capture fixes the present state for good.
//
// All of it is decided by compare-and-swap on one word of the group's shared memory. The thread
// that enqueues calls `beginCall` and `endCall`, and the pool calls the rest under its lock.
class SlotLease {
 public:
  // `controls` is the host's view of the ranks' HostControls, and `pools` is the device's view of
  // their pools. `slotBytes` fits every pool.
  SlotLease(devices::Memory controls, int rank, std::vector<std::byte*> pools,
            std::size_t slotBytes);

  // If the call is to use the pools, puts their slots into `at` and gives true.
  bool beginCall(bool isCaptured, protocol::Addresses& at);
  // Not for a captured call. `ticket` is that of its last plan.
  void endCall(Word ticket);

  void offer(std::size_t offsetInPool);
  // If it gives true, no rank uses the offered pair any more, or will.
  bool tryToWithdraw();
  bool isFixed() const;
  bool hasFailed() const;
  bool haveAllLeft() const;

  // For the pool, which counts time in large calls.
  Word lastUse = 0;
  Word longestPause = 0;

 private:
  protocol::HostControl& controlOf(int rank) const;
  Word& state() const { return controlOf(0).lease.state; }
  template <class Condition>
  bool holdsForAll(Condition isMet) const;
  bool areLevel(Word state) const;

  const devices::Memory controls_;
  const int rank_;
  const std::vector<std::byte*> pools_;
  const std::size_t slotBytes_;
};

}  // namespace wigwag::detail::gpu::group
