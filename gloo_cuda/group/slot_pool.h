#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "core/memory_budget.h"
#include "core/mutex.h"
#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/group/slot_lease.h"

namespace wigwag::detail::gpu::group {

// Pairs of full-size slots in GPU memory, for those groups of a rank whose own slots are smaller.
// A group keeps its pair until another one needs it: see SlotLease. Thread-safe.
class SlotPool {
 public:
  // So many groups can have large calls in flight at full speed.
  static constexpr int kPairs = 4;

  // The pool of the rank that has this budget. It is allocated if there is none, or if failed
  // groups hold half of it: a rank that is frozen or dead may never give those pairs back.
  static std::shared_ptr<SlotPool> of(const MemoryBudget& budget, devices::Device& device,
                                      std::size_t slotBytes);

  SlotPool(devices::Device& device, std::size_t slotBytes);

  const devices::Memory& memory() const { return memory_; }

  // At a group's set-up, and before each of its large calls. Offers it a pair, unless it has one.
  // If none is free, it takes that of a group which has made no large call since this one's last,
  // and has paused for longer than it ever has. So groups that take turns keep what they have.
  void offerTo(const std::shared_ptr<SlotLease>& lease);

 private:
  struct Offer {
    std::size_t offset = 0;
    std::shared_ptr<SlotLease> lease;  // null if the pair is free; it may outlive its group
  };

  // Frees what it can of those pairs, and counts the rest.
  int pairsLostToFailures();

  const devices::Memory memory_;
  Mutex mutex_;
  std::array<Offer, kPairs> offers_ WIGWAG_GUARDED_BY(mutex_);  // the most recent last
  Word uses_ WIGWAG_GUARDED_BY(mutex_) = 0;
};

}  // namespace wigwag::detail::gpu::group
