#pragma once

#include <wigwag/export.h>

#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace wigwag {

/// The type of a buffer's elements.
enum class DataType : std::uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat8E4M3,  ///< 4 exponent bits, no infinity: torch's float8_e4m3fn
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kOpaque,  ///< any other trivially copyable type; only `Reduction::custom` can reduce it
};

/// The name that messages use, such as "float32".
WIGWAG_API std::string_view nameOf(DataType type) noexcept;

/// The bytes in one element. `kOpaque` gives 1; a buffer of that type carries its own size.
constexpr std::size_t sizeOf(DataType type) noexcept {
  switch (type) {
    case DataType::kInt16:
    case DataType::kUInt16:
    case DataType::kFloat16:
    case DataType::kBFloat16:
      return 2;
    case DataType::kInt32:
    case DataType::kUInt32:
    case DataType::kFloat32:
      return 4;
    case DataType::kInt64:
    case DataType::kUInt64:
    case DataType::kFloat64:
    case DataType::kComplex64:
      return 8;
    case DataType::kComplex128:
      return 16;
    case DataType::kBool:
    case DataType::kInt8:
    case DataType::kUInt8:
    case DataType::kFloat8E4M3:
    case DataType::kFloat8E5M2:
    case DataType::kOpaque:
      break;
  }
  return 1;
}

/// Storage for a floating-point format that C++20 lacks. Conversion rounds to nearest, ties to
/// even, whatever the thread's floating-point mode.
template <DataType kType, class Bits>
struct WIGWAG_API NarrowFloat {
  NarrowFloat() = default;
  explicit NarrowFloat(float value) noexcept;
  explicit operator float() const noexcept;

  /// Compares the bits, so a NaN equals itself and 0 differs from -0.
  friend bool operator==(NarrowFloat, NarrowFloat) = default;

  Bits bits;
};

using Float8E4M3 = NarrowFloat<DataType::kFloat8E4M3, std::uint8_t>;
using Float8E5M2 = NarrowFloat<DataType::kFloat8E5M2, std::uint8_t>;
using Float16 = NarrowFloat<DataType::kFloat16, std::uint16_t>;
using BFloat16 = NarrowFloat<DataType::kBFloat16, std::uint16_t>;

/// The `DataType` of a C++ type. Specialise it for a type of your own that has one of these
/// layouts.
template <class T>
inline constexpr DataType kDataTypeOf = DataType::kOpaque;

template <class T>
  requires std::is_integral_v<T>
inline constexpr DataType kDataTypeOf<T> =
    sizeof(T) == 1   ? (std::is_signed_v<T> ? DataType::kInt8 : DataType::kUInt8)
    : sizeof(T) == 2 ? (std::is_signed_v<T> ? DataType::kInt16 : DataType::kUInt16)
    : sizeof(T) == 4 ? (std::is_signed_v<T> ? DataType::kInt32 : DataType::kUInt32)
    : sizeof(T) == 8 ? (std::is_signed_v<T> ? DataType::kInt64 : DataType::kUInt64)
                     : DataType::kOpaque;

template <DataType kType, class Bits>
inline constexpr DataType kDataTypeOf<NarrowFloat<kType, Bits>> = kType;
template <>
inline constexpr DataType kDataTypeOf<bool> = DataType::kBool;
template <>
inline constexpr DataType kDataTypeOf<std::byte> = DataType::kUInt8;
template <>
inline constexpr DataType kDataTypeOf<float> = DataType::kFloat32;
template <>
inline constexpr DataType kDataTypeOf<double> = DataType::kFloat64;
template <>
inline constexpr DataType kDataTypeOf<std::complex<float>> = DataType::kComplex64;
template <>
inline constexpr DataType kDataTypeOf<std::complex<double>> = DataType::kComplex128;

}  // namespace wigwag
