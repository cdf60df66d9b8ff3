#pragma once

#include <wigwag/array.h>
#include <wigwag/buffer.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace wigwag::detail {

enum class Access : std::uint8_t { kRead, kWrite };

// A descriptor, checked and put in its simplest form: runs of contiguous bytes, and the dimensions
// that lead from run to run. Offsets count the bytes that it would have if it were packed.
class StridedArray {
 public:
  // Throws ArgumentError if it makes no sense, or is to be written and overlaps itself. `where` and
  // `rank` begin the message.
  StridedArray(const ConstArrayDescriptor& descriptor, Access access, std::string_view where,
               int rank);

  // Its count and type, at its base. That is the array itself only if it is contiguous.
  Buffer asBuffer() const noexcept { return whole_; }
  bool isContiguous() const noexcept { return dimensionCount_ == 0; }

  std::size_t runBytes() const noexcept { return runBytes_; }
  // The fastest first.
  std::span<const Dimension> dimensions() const noexcept {
    return std::span(dimensions_).first(dimensionCount_);
  }

  // These may start and end inside an element. They are for host memory.
  void pack(std::byte* target, std::size_t offset, std::size_t bytes) const noexcept;
  void unpack(std::size_t offset, const std::byte* source, std::size_t bytes) const noexcept;

 private:
  void append(Dimension dimension) noexcept;

  template <class Byte>
  void copy(std::size_t offset, Byte* packed, std::size_t bytes) const noexcept;

  Buffer whole_;
  std::size_t runBytes_;
  std::size_t dimensionCount_ = 0;
  std::array<Dimension, kMaxDimensions> dimensions_{};
};

}  // namespace wigwag::detail
