#pragma once

#include <wigwag/types.h>

#include <cstdint>

namespace wigwag::detail {

// The families of element types that arithmetic tells apart.
enum class TypeClass : std::uint8_t {
  kInvalid,  // a value from a cast or from the wire that is no DataType
  kBool,
  kInteger,
  kNarrowFloat,  // 8 or 16 bits, summed in float32
  kFloat,
  kComplex,
  kOpaque,
};

constexpr TypeClass classOf(DataType type) {
  switch (type) {
    case DataType::kBool:
      return TypeClass::kBool;
    case DataType::kInt8:
    case DataType::kUInt8:
    case DataType::kInt16:
    case DataType::kUInt16:
    case DataType::kInt32:
    case DataType::kUInt32:
    case DataType::kInt64:
    case DataType::kUInt64:
      return TypeClass::kInteger;
    case DataType::kFloat8E4M3:
    case DataType::kFloat8E5M2:
    case DataType::kFloat16:
    case DataType::kBFloat16:
      return TypeClass::kNarrowFloat;
    case DataType::kFloat32:
    case DataType::kFloat64:
      return TypeClass::kFloat;
    case DataType::kComplex64:
    case DataType::kComplex128:
      return TypeClass::kComplex;
    case DataType::kOpaque:
      return TypeClass::kOpaque;
  }
  return TypeClass::kInvalid;
}

constexpr bool isValid(DataType type) { return classOf(type) != TypeClass::kInvalid; }
constexpr bool isNarrowFloat(DataType type) { return classOf(type) == TypeClass::kNarrowFloat; }
constexpr bool isComplex(DataType type) { return classOf(type) == TypeClass::kComplex; }

// Whether the type has a NaN.
constexpr bool isFloating(DataType type) {
  return isNarrowFloat(type) || classOf(type) == TypeClass::kFloat || isComplex(type);
}

}  // namespace wigwag::detail
