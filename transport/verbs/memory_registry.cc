#include "transport/verbs/memory_registry.h"

#include <fmt/core.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <system_error>
#include <utility>
#include <vector>

namespace wigwag::detail::verbs {
namespace {

// A call's pins take at most half of what is left of the memory limit.
constexpr std::size_t kCallBudgetDivisor = 2;
// Each range costs two system calls for each device. For a shorter one, a copy is taken to be
// cheaper.
constexpr std::size_t kLeastRangeBytes = std::size_t{2} << 20;

// The kernel counts memory once for each device that pins it.
[[noreturn]] void throwCannotPin(std::size_t bytes, std::size_t devices) {
  const int error = errno;
  const std::string what =
      fmt::format("cannot pin memory for RDMA: {}", std::generic_category().message(error));
  if (error != ENOMEM && error != EPERM && error != EAGAIN) throw ArgumentError(what);
  const std::size_t limit = lockedMemoryLimit();
  const std::size_t need = (bytes + 1023) / 1024 * devices;
  if (limit == RLIM_INFINITY) {
    throw ResourceError(fmt::format("{}. This rank needs {} KiB, and has no limit.", what, need));
  }
  throw ResourceError(
      fmt::format("{}. The limit on locked memory is {} KiB, and this rank needs {} KiB besides "
                  "what its process has pinned already. Raise it with ulimit -l, or with --ulimit "
                  "memlock=-1 for a container.",
                  what, limit / 1024, need));
}

// Containers are often given this in place of a higher limit.
bool mayLockAnyAmount() noexcept {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> rights{};
  return syscall(SYS_capget, &header, rights.data()) == 0 &&
         (rights[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
}

bool contains(transport::Bytes whole, transport::Bytes inner) {
  return std::less_equal()(whole.data(), inner.data()) &&
         std::less_equal()(inner.data() + inner.size(), whole.data() + whole.size());
}

std::shared_ptr<const Pin> pinForAnyUse(const Devices& devices, DeviceSet chosen,
                                        transport::Bytes bytes) {
  try {
    return std::make_shared<Pin>(devices, chosen, bytes, Access::kWrite);
  } catch (const ArgumentError&) {  // it may be mapped read-only
    return std::make_shared<Pin>(devices, chosen, bytes, Access::kRead);
  }
}

std::shared_ptr<const Pin> pinUserBuffer(const Devices& devices, transport::Bytes bytes) {
  bytes = devices.front()->pinnablePart(bytes);
  return bytes.empty() ? nullptr : pinForAnyUse(devices, workingDevices(devices), bytes);
}

}  // namespace

std::size_t lockedMemoryLimit() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

DeviceSet workingDevices(const Devices& devices) noexcept {
  DeviceSet working;
  for (std::size_t at = 0; at < devices.size(); ++at) {
    devices[at]->readEvents();
    working[at] = !devices[at]->hasFailed();
  }
  return working;
}

Pin::Pin(const Devices& devices, DeviceSet chosen, transport::Bytes bytes, Access access)
    : bytes_(bytes), access_(access), devices_(chosen) {
  for (std::size_t at = 0; at < devices.size(); ++at) {
    if (!chosen[at]) continue;
    regions_[at] = devices[at]->pin(bytes, access);
    if (!regions_[at]) throwCannotPin(bytes.size(), std::min(devices.size(), chosen.count()));
  }
}

bool Pin::covers(transport::Bytes bytes, Access access, DeviceSet devices) const {
  return access <= access_ && (devices & ~devices_).none() && contains(bytes_, bytes);
}

class MemoryRegistry::UserBuffer final : public transport::MemoryHandle {
 public:
  UserBuffer(std::shared_ptr<MemoryRegistry> registry, transport::Bytes bytes)
      : bytes(bytes), registry_(std::move(registry)) {
    MutexLock lock(registry_->mutex_);
    if (const Devices devices = registry_->devices_; !devices.empty()) {
      lock.unlock();  // pinning a large buffer is slow, and must not keep the links from `find`
      pin = pinUserBuffer(devices, bytes);
      lock.lock();
    }
    entry_ = registry_->userBuffers_.insert(registry_->userBuffers_.end(), this);
  }

  ~UserBuffer() override {
    const MutexLock lock(registry_->mutex_);
    registry_->userBuffers_.erase(entry_);
  }

  const transport::Bytes bytes;
  std::shared_ptr<const Pin> pin;  // guarded by the registry's mutex while this is in its list

 private:
  const std::shared_ptr<MemoryRegistry> registry_;
  std::list<UserBuffer*>::iterator entry_;
};

std::unique_ptr<transport::MemoryHandle> MemoryRegistry::add(transport::Bytes bytes) {
  return bytes.empty() ? nullptr : std::make_unique<UserBuffer>(shared_from_this(), bytes);
}

class MemoryRegistry::CallBuffers final : public transport::MemoryHandle {
 public:
  CallBuffers(std::shared_ptr<MemoryRegistry> registry, std::vector<transport::Bytes> buffers,
              MemoryBudget::Grant grant, std::size_t rangeBytes)
      : registry_(std::move(registry)),
        grant_(std::move(grant)),
        buffers_(std::move(buffers)),
        room_(grant_.bytes()),
        rangeBytes_(rangeBytes) {
    const MutexLock lock(registry_->mutex_);
    registry_->callBuffers_.push_back(this);
  }

  ~CallBuffers() override {
    const MutexLock lock(registry_->mutex_);
    registry_->callBuffers_.remove(this);
  }

  // Called with the registry's mutex held.
  std::shared_ptr<const Pin> pin(const Devices& devices, transport::Bytes bytes, Access access,
                                 DeviceSet wanted) noexcept {
    const auto known = std::ranges::find_if(
        ranges_, [&](const auto& range) { return range->covers(bytes, access, wanted); });
    if (known != ranges_.end()) {
      ranges_.splice(ranges_.end(), ranges_, known);
      return ranges_.back();
    }
    const auto buffer = std::ranges::find_if(
        buffers_, [&](transport::Bytes whole) { return contains(whole, bytes); });
    if (buffer == buffers_.end()) return nullptr;
    // Calls work their way forwards through each chunk of a buffer.
    transport::Bytes range = *buffer;
    if (range.size() > rangeBytes_) {
      range = range.subspan(static_cast<std::size_t>(bytes.data() - range.data()));
      range = range.first(std::clamp(rangeBytes_, bytes.size(), range.size()));
    }
    if (!makeRoom(range.size())) return nullptr;
    try {
      usedDevices_ |= wanted;
      const bool isInput = buffer + 1 == buffers_.end();
      ranges_.push_back(isInput ? std::make_shared<Pin>(devices, usedDevices_, range, Access::kRead)
                                : pinForAnyUse(devices, usedDevices_, range));
    } catch (const std::exception&) {
      buffers_.clear();  // asking the kernel again for every slice would only add to the copying
      return nullptr;
    }
    room_ -= range.size();
    return ranges_.back()->covers(bytes, access, wanted) ? ranges_.back() : nullptr;
  }

 private:
  bool makeRoom(std::size_t bytes) noexcept {
    for (auto range = ranges_.begin(); room_ < bytes && range != ranges_.end();) {
      const bool isIdle = range->use_count() == 1;  // a link gets it only through `pin`
      if (isIdle) room_ += (*range)->size();
      range = isIdle ? ranges_.erase(range) : std::next(range);
    }
    return room_ >= bytes;
  }

  const std::shared_ptr<MemoryRegistry> registry_;
  const MemoryBudget::Grant grant_;
  std::vector<transport::Bytes> buffers_;  // the input comes last
  DeviceSet usedDevices_;  // by any of the call's links so far, which share its ranges
  std::size_t room_;
  const std::size_t rangeBytes_;
  std::list<std::shared_ptr<const Pin>> ranges_;  // the one that was used last comes last
};

std::unique_ptr<transport::MemoryHandle> MemoryRegistry::addForCall(
    const transport::CallMemory& memory, MemoryBudget& budget) {
  const Devices devices = this->devices();
  if (devices.empty()) return nullptr;
  std::vector<transport::Bytes> buffers(memory.buffers.begin(), memory.buffers.end());
  buffers.push_back(memory.input);
  std::size_t all = 0;
  for (transport::Bytes& buffer : buffers) {
    buffer = devices.front()->pinnablePart(buffer);
    all += buffer.size();
  }
  // The rings may take half of the limit, and the devices need some for the queues of new links.
  const std::size_t most = mayLockAnyAmount() ? all : lockedMemoryLimit() / 4 / devices.size();
  MemoryBudget::Grant grant = budget.grant(std::min(all, most), 0, kCallBudgetDivisor);
  // If not all of it fits, each position gets a range of as many whole transfers as do.
  const std::size_t each = grant.bytes() / std::max<std::size_t>(memory.positions, 1);
  const std::size_t rangeBytes = grant.bytes() == all ? all : each - each % memory.transferBytes;
  if (rangeBytes < std::min(all, kLeastRangeBytes)) return nullptr;
  return std::make_unique<CallBuffers>(shared_from_this(), std::move(buffers), std::move(grant),
                                       rangeBytes);
}

Devices MemoryRegistry::devices() const {
  const MutexLock lock(mutex_);
  return devices_;
}

void MemoryRegistry::enable(const Devices& devices, std::size_t allowance) {
  const MutexLock lock(mutex_);
  if (devices_.empty()) {
    devices_ = devices;
    for (UserBuffer* buffer : userBuffers_) {
      try {
        buffer->pin = pinUserBuffer(devices_, buffer->bytes);
      } catch (const Error&) {  // its bytes are copied instead
      }
    }
  }
  allowance_ += static_cast<std::ptrdiff_t>(allowance);
}

std::shared_ptr<const Pin> MemoryRegistry::find(transport::Bytes bytes, Access access,
                                                DeviceSet devices) {
  const MutexLock lock(mutex_);
  for (const UserBuffer* buffer : userBuffers_) {
    if (buffer->pin && buffer->pin->covers(bytes, access, devices)) return buffer->pin;
  }
  for (CallBuffers* buffers : callBuffers_) {
    if (auto pin = buffers->pin(devices_, bytes, access, devices)) return pin;
  }
  return nullptr;
}

class MemoryRegistry::TransferPin : public Pin {
 public:
  TransferPin(std::shared_ptr<MemoryRegistry> registry, DeviceSet devices, transport::Bytes bytes,
              Access access)
      : Pin(registry->devices(), devices, bytes, access), registry_(std::move(registry)) {}

  ~TransferPin() { registry_->allowance_ += static_cast<std::ptrdiff_t>(size()); }

 private:
  const std::shared_ptr<MemoryRegistry> registry_;
};

std::shared_ptr<const Pin> MemoryRegistry::pinForTransfer(transport::Bytes bytes, Access access,
                                                          DeviceSet devices) noexcept {
  try {
    // There is an allowance only after `enable` has set the devices.
    if ((allowance_ -= std::ssize(bytes)) >= 0 &&
        this->devices().front()->pinnablePart(bytes).size() == bytes.size()) {
      return std::make_shared<TransferPin>(shared_from_this(), devices, bytes, access);
    }
  } catch (const std::exception&) {  // the caller copies instead
  }
  allowance_ += std::ssize(bytes);
  return nullptr;
}

}  // namespace wigwag::detail::verbs
