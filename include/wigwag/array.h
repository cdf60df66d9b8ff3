#pragma once

#include <wigwag/error.h>
#include <wigwag/types.h>

#include <cstddef>
#include <initializer_list>
#include <string>
#include <type_traits>

namespace wigwag {

/// One dimension of an array.
struct Dimension {
  std::size_t extent;
  std::ptrdiff_t stride;  ///< the bytes from one index to the next; may be negative
};

inline constexpr int kMaxDimensions = 15;

/// A view of a strided array, in host or GPU memory. It is plain data, which kernels can read too.
///
/// A call sees the elements as one row, in which the last dimension runs fastest. So ranks agree on
/// the count and the type, but each may have its own shape and strides, or a plain buffer.
template <class Void>
struct BasicArrayDescriptor {
  /// With no dimensions, it is a single element. Throws `ArgumentError` if there are too many.
  template <class T>
    requires std::is_trivially_copyable_v<T> && std::is_convertible_v<T*, Void*>
  static BasicArrayDescriptor of(T* base, std::initializer_list<Dimension> dimensions) {
    if (dimensions.size() > kMaxDimensions) {
      throw ArgumentError("an array has at most 15 dimensions, not " +
                          std::to_string(dimensions.size()));
    }
    BasicArrayDescriptor array{base, sizeof(T), kDataTypeOf<std::remove_cv_t<T>>, 0, {}};
    for (const Dimension dimension : dimensions)
      array.dimensions[array.dimensionCount++] = dimension;
    return array;
  }

  /// A writable array is also a readable one.
  template <class Other>
    requires(std::is_const_v<Other> && !std::is_const_v<Void>)
  operator BasicArrayDescriptor<Other>() const noexcept {
    BasicArrayDescriptor<Other> array{base, elementSize, type, dimensionCount, {}};
    for (int i = 0; i < kMaxDimensions; ++i) array.dimensions[i] = dimensions[i];
    return array;
  }

  Void* base;  ///< the element whose indices are all 0
  std::size_t elementSize;
  DataType type;
  int dimensionCount;
  Dimension dimensions[kMaxDimensions];
};

using ArrayDescriptor = BasicArrayDescriptor<void>;
using ConstArrayDescriptor = BasicArrayDescriptor<const void>;

}  // namespace wigwag
