#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <list>
#include <memory>

#include "core/mutex.h"
#include "transport/provider.h"
#include "transport/verbs/device.h"

namespace wigwag::detail::verbs {

// In bytes. A process with CAP_IPC_LOCK is not held to it.
std::size_t lockedMemoryLimit() noexcept;

// Places in a rank's `Devices`.
using DeviceSet = std::bitset<kMaxRails>;

// Those that have not failed.
DeviceSet workingDevices(const Devices& devices) noexcept;

// Bytes that some of a rank's devices may reach.
class Pin {
 public:
  // Throws ResourceError, with the limit and the need, or ArgumentError if the memory is unfit.
  Pin(const Devices& devices, DeviceSet chosen, transport::Bytes bytes, Access access);

  const MemoryRegion& on(std::size_t device) const { return *regions_[device]; }
  std::size_t size() const { return bytes_.size(); }
  bool covers(transport::Bytes bytes, Access access, DeviceSet devices) const;

 private:
  transport::Bytes bytes_;
  Access access_;
  DeviceSet devices_;
  std::array<std::unique_ptr<MemoryRegion>, kMaxRails> regions_;
};

// The callers' memory that a rank has pinned. An address is found here only while its owner holds
// a handle for it, so memory that was freed is never mistaken for what took its place.
// Thread-safe.
class MemoryRegistry : public std::enable_shared_from_this<MemoryRegistry> {
 public:
  // Keeps `bytes` registered while the result lives. They are pinned as soon as RDMA is in use.
  // Throws as Pin does.
  std::unique_ptr<transport::MemoryHandle> add(transport::Bytes bytes);

  // A call's buffers, which may be pinned while the result lives. That is done range by range as
  // the links come to them, and within the limits the range that has been idle longest makes room
  // for the next. Null unless RDMA is in use, and the ranges are long enough to beat a copy.
  std::unique_ptr<transport::MemoryHandle> addForCall(const transport::CallMemory& memory,
                                                      MemoryBudget& budget);

  // Starts to pin, and adds `allowance` to the bytes that `pinForTransfer` may hold at one time.
  void enable(const Devices& devices, std::size_t allowance);

  // Null unless all of `bytes` lie in one registration, or in a call's buffer that can be pinned.
  std::shared_ptr<const Pin> find(transport::Bytes bytes, Access access, DeviceSet devices);

  // For one transfer. Null if the allowance or the system does not permit it.
  std::shared_ptr<const Pin> pinForTransfer(transport::Bytes bytes, Access access,
                                            DeviceSet devices) noexcept;

  // The bytes that devices have read from, or written to, callers' memory.
  std::size_t bytesNotCopied() const noexcept { return bytesNotCopied_; }
  void countNotCopied(std::size_t bytes) noexcept { bytesNotCopied_ += bytes; }

 private:
  class UserBuffer;
  class CallBuffers;
  class TransferPin;

  Devices devices() const;

  mutable Mutex mutex_;
  Devices devices_ WIGWAG_GUARDED_BY(mutex_);  // set once
  std::list<UserBuffer*> userBuffers_ WIGWAG_GUARDED_BY(mutex_);
  std::list<CallBuffers*> callBuffers_ WIGWAG_GUARDED_BY(mutex_);
  std::atomic<std::ptrdiff_t> allowance_{0};
  std::atomic<std::size_t> bytesNotCopied_{0};
};

}  // namespace wigwag::detail::verbs
