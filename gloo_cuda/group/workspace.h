#pragma once

#include <wigwag/communicator.h>

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/memory_budget.h"
#include "core/os/shared_memory.h"
#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/group/path_choice.h"
#include "gloo_cuda/group/slot_pool.h"

namespace wigwag::detail::gpu::group {

// The memory that one rank's calls go through, all of it allocated at set-up.
class Workspace {
 public:
  // A collective. If one rank cannot get its part, all throw.
  Workspace(Communicator& ranks, devices::Device& device,
            std::span<const devices::DeviceInfo> devices, const PathChoice& choice);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  // The rank's own calls must have ended. What peers may still read stays until they release it.
  ~Workspace();

  // The same memory in the device's addresses, and in the host's. The host has no view of what
  // lies on the GPU.
  const protocol::Addresses& onDevice() const { return onDevice_; }
  const protocol::Addresses& onHost() const { return onHost_; }
  protocol::HostControl& control() const { return onHost_.control(); }

  bool usesProxy() const { return onHost_.proxyTable != nullptr; }
  bool usesNccl() const { return onHost_.slotBytes == 0; }

  // Device memory for data on its way from NCCL or another GPU. Empty where neither can happen.
  std::span<std::byte> scratch() const { return scratch_; }

  // Null unless the ranks' pools have larger slots than the group's own. The second is for before
  // a call that would gain by them.
  SlotLease* lease() const { return lease_.get(); }
  void offerPoolSlots() const;

  // Before the first call, for a group in a failure domain: its page, and the group's number there.
  void mapDomain(devices::Device& device, os::SharedMemory page);
  void setNumberInDomain(Word number) { onDevice_.numberInDomain = number; }

  // Once this is not kNoError, the rest of that peer's report may be read.
  protocol::DeviceError errorOfPeer(int peer) const;
  protocol::DeviceError error() const { return errorOfPeer(onHost_.self); }

  // Ends this rank's waits on the device, now and later. Never calls CUDA.
  void stop(protocol::DeviceError why) const;

 private:
  // Gives the size of the slots in the ranks' pools, or 0 if the group has no use for them.
  std::size_t agreeOnSlots(Communicator& ranks, const PathChoice& choice, bool needsScratch);
  void allocateOwn(devices::Device& device, bool needsScratch);
  void layOutForNccl(Communicator& ranks, devices::Device& device);
  void layOutForProxy(devices::Device& device);
  void layOutOnHost(Communicator& ranks, devices::Device& device, bool holdsAreas);
  void layOutOnGpu(Communicator& ranks, devices::Device& device,
                   std::span<const devices::DeviceInfo> devices);
  void leaseFromPools(Communicator& ranks, devices::Device& device,
                      std::span<const devices::DeviceInfo> devices, std::size_t slotBytes);
  // A collective. This rank's address of the memory that `own` gives on each rank.
  std::vector<std::byte*> shareOnGpu(Communicator& ranks, devices::Device& device,
                                     std::span<const devices::DeviceInfo> devices,
                                     const std::function<devices::Memory()>& own);
  std::size_t areaBytes() const { return protocol::kHeaderBytes + 2 * onDevice_.slotBytes; }

  std::vector<MemoryBudget::Grant> grants_;
  protocol::Addresses onDevice_;
  protocol::Addresses onHost_;
  std::span<std::byte> scratch_;
  devices::Memory hostBlock_;
  std::vector<devices::Memory> shared_;  // GPU memory that the other ranks use
  std::vector<int> threads_;             // those that use it by its address
  std::vector<devices::Memory> held_;
  std::shared_ptr<SlotPool> pool_;
  std::shared_ptr<SlotLease> lease_;
};

}  // namespace wigwag::detail::gpu::group
