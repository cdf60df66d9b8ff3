#pragma once

#include <wigwag/communicator.h>

#include <span>
#include <vector>

#include "core/memory_budget.h"
#include "core/os/shared_memory.h"
#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/group/path_choice.h"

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

  // Before the first call, for a group in a failure domain: its page, and the group's number there.
  void mapDomain(devices::Device& device, os::SharedMemory page);
  void setNumberInDomain(Word number) { onDevice_.numberInDomain = number; }

  // Once this is not kNoError, the rest of that peer's report may be read.
  protocol::DeviceError errorOfPeer(int peer) const;
  protocol::DeviceError error() const { return errorOfPeer(onHost_.self); }

  // Ends this rank's waits on the device, now and later. Never calls CUDA.
  void stop(protocol::DeviceError why) const;

 private:
  void agreeOnSlots(Communicator& ranks, const PathChoice& choice, bool needsScratch);
  void allocateOwn(devices::Device& device, bool needsScratch);
  void layOutForNccl(Communicator& ranks, devices::Device& device);
  void layOutForProxy(devices::Device& device);
  void layOutOnHost(Communicator& ranks, devices::Device& device, bool holdsAreas);
  void layOutOnGpu(Communicator& ranks, devices::Device& device,
                   std::span<const devices::DeviceInfo> devices);
  std::size_t areaBytes() const { return protocol::kHeaderBytes + 2 * onDevice_.slotBytes; }

  std::vector<MemoryBudget::Grant> grants_;
  protocol::Addresses onDevice_;
  protocol::Addresses onHost_;
  std::span<std::byte> scratch_;
  devices::Memory hostBlock_;
  devices::Memory ownArea_;   // on the direct path
  std::vector<int> threads_;  // the other ranks that use ownArea_ by its address
  std::vector<devices::Memory> held_;
};

}  // namespace wigwag::detail::gpu::group
