#include "core/shared_buffers.h"

#include <wigwag/error.h>
#include <wigwag/shared_buffer.h>

#include <iterator>
#include <map>
#include <utility>

#include "core/os/shared_memory.h"
#include "core/os/system.h"

namespace wigwag {
namespace detail {
namespace {

struct Entry {
  std::size_t bytes;
  os::SharedFile file;
};

// By the address of the first byte. It is never destroyed, since a buffer may be a static object.
std::map<std::uintptr_t, Entry>& buffers() WIGWAG_REQUIRES(os::forkMutex()) {
  static auto* const all = new std::map<std::uintptr_t, Entry>;
  static unsigned generation = 0;
  if (std::exchange(generation, os::forkGeneration()) != os::forkGeneration()) all->clear();
  return *all;
}

std::uintptr_t addressOf(const std::byte* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

}  // namespace

SharedLocation locateShared(const std::byte* start, std::size_t bytes) {
  const MutexLock lock(os::forkMutex());
  const auto next = buffers().upper_bound(addressOf(start));
  if (next == buffers().begin()) return {};
  const auto& [first, entry] = *std::prev(next);
  const std::size_t offset = addressOf(start) - first;
  return offset + bytes <= entry.bytes ? SharedLocation{entry.file, offset} : SharedLocation{};
}

void checkStillShared(const SharedLocation& located, const std::byte* start, std::size_t bytes) {
  if (located && locateShared(start, bytes).file.id != located.file.id)
    throw ArgumentError("a shared buffer was freed before its call had ended");
}

}  // namespace detail

namespace os = detail::os;

class SharedBuffer::Allocation {
 public:
  explicit Allocation(std::size_t bytes)
      : file_(os::SharedMemory::createFile(bytes, os::SharedFile::nameOf(id_))), memory_(file_) {
    const detail::MutexLock lock(os::forkMutex());
    detail::buffers()[detail::addressOf(memory_.data())] = {bytes, {id_, file_.get()}};
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  // Other ranks keep their mappings, so closing the file would not free its pages.
  ~Allocation() {
    if (memory_.isInherited()) return;
    detail::MutexLock lock(os::forkMutex());
    detail::buffers().erase(detail::addressOf(memory_.data()));
    lock.unlock();
    os::SharedMemory::discard(file_, memory_.size());
  }

  const os::SharedMemory& memory() const noexcept { return memory_; }

 private:
  const std::uint64_t id_ = os::randomId();
  const os::FileDescriptor file_;
  const os::SharedMemory memory_;
};

SharedBuffer::SharedBuffer() noexcept = default;
SharedBuffer::SharedBuffer(std::size_t bytes)
    : allocation_(bytes > 0 ? std::make_unique<Allocation>(bytes) : nullptr) {}
SharedBuffer::SharedBuffer(SharedBuffer&& other) noexcept = default;
SharedBuffer& SharedBuffer::operator=(SharedBuffer&& other) noexcept = default;
SharedBuffer::~SharedBuffer() = default;

std::byte* SharedBuffer::data() const noexcept {
  return allocation_ ? allocation_->memory().data() : nullptr;
}

std::size_t SharedBuffer::size() const noexcept {
  return allocation_ ? allocation_->memory().size() : 0;
}

}  // namespace wigwag
