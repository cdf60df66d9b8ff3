#pragma once

#include <wigwag/types.h>

#include <cstddef>
#include <span>
#include <type_traits>

namespace wigwag {

/// A view of contiguous elements of any type, at any alignment. A `std::span` converts to it.
template <class Void>
class BasicBuffer {
 public:
  /// No elements: what a rank passes for a buffer that only the root uses.
  BasicBuffer() = default;

  /// For a type that is known only at run time.
  BasicBuffer(Void* data, std::size_t count, DataType type) noexcept
      : data_(data), count_(count), elementSize_(sizeOf(type)), type_(type) {}

  /// The same, with the size of an element, which `DataType::kOpaque` does not tell.
  BasicBuffer(Void* data, std::size_t count, DataType type, std::size_t elementSize) noexcept
      : data_(data), count_(count), elementSize_(elementSize), type_(type) {}

  template <class T, std::size_t kExtent>
    requires std::is_trivially_copyable_v<T> && std::is_convertible_v<T*, Void*>
  BasicBuffer(std::span<T, kExtent> elements) noexcept
      : data_(elements.data()),
        count_(elements.size()),
        elementSize_(sizeof(T)),
        type_(kDataTypeOf<std::remove_cv_t<T>>) {}

  /// A writable buffer is also a readable one.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicBuffer(const BasicBuffer<Other>& other) noexcept
      : data_(other.data()),
        count_(other.count()),
        elementSize_(other.elementSize()),
        type_(other.type()) {}

  Void* data() const noexcept { return data_; }
  std::size_t count() const noexcept { return count_; }
  std::size_t elementSize() const noexcept { return elementSize_; }
  std::size_t bytes() const noexcept { return count_ * elementSize_; }
  DataType type() const noexcept { return type_; }

  /// The `count` elements that start at element `first`, which must lie inside this buffer.
  BasicBuffer slice(std::size_t first, std::size_t count) const noexcept {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    BasicBuffer part = *this;
    part.data_ = static_cast<Byte*>(data_) + first * elementSize_;
    part.count_ = count;
    return part;
  }

 private:
  Void* data_ = nullptr;
  std::size_t count_ = 0;
  std::size_t elementSize_ = 1;
  DataType type_ = DataType::kUInt8;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

/// A number of elements for each rank, in rank order. The parts lie back to back in their buffer.
using Counts = std::span<const std::size_t>;

}  // namespace wigwag
