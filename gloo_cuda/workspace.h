#pragma once

#include <wigwag/communicator.h>

#include <span>
#include <vector>

#include "communicator/memory_budget.h"
#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/route.h"

namespace wigwag::detail::gpu {

// The memory that one rank's calls go through, all of it allocated at set-up.
class Workspace {
 public:
  // A collective. If one rank cannot get its part, all throw.
  Workspace(Communicator& ranks, Device& device, std::span<const DeviceFacts> devices,
            const Route& route);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  // The rank's own calls must have ended. What peers may still read stays until they let go too.
  ~Workspace();

  // The same memory in the device's addresses, and in the host's. The host has no view of what
  // lies on the GPU.
  const Addresses& onDevice() const { return onDevice_; }
  const Addresses& onHost() const { return onHost_; }
  Control& control() const { return onHost_.control(); }

  // Device memory for data on its way from NCCL or another GPU. Empty where neither can happen.
  std::span<std::byte> scratch() const { return scratch_; }

  // Once this is not kNoTrouble, the rest of that party's report may be read.
  Trouble troubleOf(int party) const;

  // Ends every wait of this rank that lasts, now and later. Never calls CUDA.
  void stop(Trouble why) const;

 private:
  void agreeOnSlots(Communicator& ranks, const Route& route, bool needsScratch);
  void allocateOwn(Device& device, bool needsScratch);
  void layOutForRelay(Device& device);
  void layOutOnHost(Communicator& ranks, Device& device, bool holdsAreas);
  void layOutOnGpu(Communicator& ranks, Device& device, std::span<const DeviceFacts> devices);
  std::size_t areaBytes() const { return kBoardBytes + 2 * onDevice_.slotBytes; }

  std::vector<MemoryBudget::Grant> grants_;
  Addresses onDevice_;
  Addresses onHost_;
  std::span<std::byte> scratch_;
  Memory hostBlock_;
  Memory ownArea_;            // on the direct path
  std::vector<int> threads_;  // the other ranks that use ownArea_ by its address
  std::vector<Memory> held_;
};

}  // namespace wigwag::detail::gpu
