#include "transport/verbs/pins.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <cerrno>
#include <functional>
#include <system_error>
#include <utility>

#include "core/file_descriptor.h"

namespace wigwag::detail::verbs {
namespace {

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

std::shared_ptr<const Pin> pinForAnyUse(const Devices& devices, Bytes bytes) {
  try {
    return std::make_shared<Pin>(devices, bytes, true);
  } catch (const ArgumentError&) {  // it may be mapped read-only
    return std::make_shared<Pin>(devices, bytes, false);
  }
}

}  // namespace

std::size_t lockedMemoryLimit() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

Pin::Pin(const Devices& devices, Bytes bytes, bool isWritable)
    : bytes_(bytes), isWritable_(isWritable) {
  regions_.reserve(devices.size());
  for (const auto& device : devices) {
    regions_.push_back(device->pin(bytes, isWritable));
    if (!regions_.back()) throwCannotPin(bytes.size(), devices.size());
  }
}

bool Pin::covers(Bytes bytes, bool forWriting) const {
  return (isWritable_ || !forWriting) && std::less_equal()(bytes_.data(), bytes.data()) &&
         std::less_equal()(bytes.data() + bytes.size(), bytes_.data() + bytes_.size());
}

class Pins::Ticket {
 public:
  // Pinning a large buffer is slow, and must not keep the links from `find`.
  Ticket(std::shared_ptr<Pins> pins, Bytes bytes) : pins_(std::move(pins)) {
    std::unique_lock lock(pins_->mutex_);
    std::shared_ptr<const Pin> pin;
    if (!pins_->devices_.empty()) {
      lock.unlock();
      pin = pinForAnyUse(pins_->devices_, bytes);
      lock.lock();
    }
    entry_ = pins_->entries_.insert(pins_->entries_.end(), {bytes, std::move(pin)});
  }
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;

  ~Ticket() {
    std::list<Entry> removed;  // unpinned after the lock is released
    const std::lock_guard lock(pins_->mutex_);
    removed.splice(removed.end(), pins_->entries_, entry_);
  }

 private:
  std::shared_ptr<Pins> pins_;
  std::list<Entry>::iterator entry_;
};

std::shared_ptr<void> Pins::add(Bytes bytes) {
  if (bytes.empty()) return nullptr;
  // A forked child shares the device's descriptor, through which it would unpin the parent's
  // memory.
  return {new Ticket(shared_from_this(), bytes), [generation = forkGeneration()](Ticket* ticket) {
            if (generation == forkGeneration()) delete ticket;
          }};
}

void Pins::enable(const Devices& devices, std::size_t allowance) {
  const std::lock_guard lock(mutex_);
  if (devices_.empty()) {
    devices_ = devices;
    for (Entry& entry : entries_) {
      try {
        entry.pin = pinForAnyUse(devices_, entry.bytes);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its bytes are copied instead
      }
    }
  }
  allowance_ += static_cast<std::ptrdiff_t>(allowance);
}

std::shared_ptr<const Pin> Pins::find(Bytes bytes, bool forWriting) const {
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.pin && entry.pin->covers(bytes, forWriting)) return entry.pin;
  }
  return nullptr;
}

class Pins::BriefPin : public Pin {
 public:
  BriefPin(std::shared_ptr<Pins> pins, Bytes bytes, bool isWritable)
      : Pin(pins->devices_, bytes, isWritable), pins_(std::move(pins)), size_(std::ssize(bytes)) {}

  ~BriefPin() { pins_->allowance_ += size_; }

 private:
  std::shared_ptr<Pins> pins_;
  std::ptrdiff_t size_;
};

std::shared_ptr<const Pin> Pins::pinBriefly(Bytes bytes, bool forWriting) noexcept {
  try {
    // An allowance shows only after `enable` has set the devices.
    if ((allowance_ -= std::ssize(bytes)) >= 0) {
      return std::make_shared<BriefPin>(shared_from_this(), bytes, forWriting);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller copies instead
  }
  allowance_ += std::ssize(bytes);
  return nullptr;
}

}  // namespace wigwag::detail::verbs
