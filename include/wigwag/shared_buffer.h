#pragma once

#include <wigwag/export.h>

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

namespace wigwag {

/// Host memory that the other ranks of this host can map, so that large collectives read it where
/// it lies. Any call of any communicator takes it, or any part of it, as it takes other memory.
///
/// It begins as zeros, at a page boundary, and holds one file descriptor. A forked child does not
/// inherit the memory, and must not touch it.
class WIGWAG_API SharedBuffer {
 public:
  /// It has no memory.
  SharedBuffer() noexcept;
  /// Involves no other rank. Throws `ResourceError` for more than the machine has, or at a limit.
  explicit SharedBuffer(std::size_t bytes);
  SharedBuffer(SharedBuffer&& other) noexcept;
  SharedBuffer& operator=(SharedBuffer&& other) noexcept;
  ~SharedBuffer();

  /// Null if it has no bytes.
  std::byte* data() const noexcept;
  /// In bytes.
  std::size_t size() const noexcept;

  /// As many whole elements as it has room for.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::span<T> as() const noexcept {
    return {reinterpret_cast<T*>(data()), size() / sizeof(T)};
  }

 private:
  class Allocation;
  std::unique_ptr<Allocation> allocation_;
};

}  // namespace wigwag
