#include "test/core/reference_arithmetic.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

namespace wigwag::test {
namespace {

struct NarrowLayout {
  int fractionBits;
  int bias;
  std::uint32_t sign;
  std::uint32_t largest;
  std::uint32_t overflow;
  std::uint32_t nan;
};

NarrowLayout layoutOf(DataType type) {
  if (type == DataType::kFloat8E4M3) return {3, 7, 0x80, 0x7e, 0x7e, 0x7f};
  if (type == DataType::kFloat8E5M2) return {2, 15, 0x80, 0x7b, 0x7c, 0x7e};
  if (type == DataType::kFloat16) return {10, 15, 0x8000, 0x7bff, 0x7c00, 0x7e00};
  return {7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fc0};
}

// Takes every code for a finite number, even the one after the largest.
double magnitudeOf(const NarrowLayout& layout, std::uint32_t code) {
  const int exponent = static_cast<int>(code >> layout.fractionBits);
  const std::uint32_t one = 1U << layout.fractionBits;
  if (exponent == 0) return std::ldexp(code, 1 - layout.bias - layout.fractionBits);
  return std::ldexp(one + code % one, exponent - layout.bias - layout.fractionBits);
}

template <class T>
T elementOf(const Bytes& bytes, std::size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void append(Bytes& bytes, T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) value = std::numeric_limits<T>::quiet_NaN();
  }
  bytes.resize(bytes.size() + sizeof(T));
  std::memcpy(bytes.data() + bytes.size() - sizeof(T), &value, sizeof(T));
}

template <class T>
T applyToIntegers(ReduceOp op, T a, T b) {
  // NOLINTBEGIN(bugprone-signed-char-misuse): an int8 is a number, and its sign is to be extended
  const auto wideA = static_cast<std::uint64_t>(a);
  const auto wideB = static_cast<std::uint64_t>(b);
  // NOLINTEND(bugprone-signed-char-misuse)
  if (op == ReduceOp::kProduct) return static_cast<T>(wideA * wideB);
  if (op == ReduceOp::kMin) return b < a ? b : a;
  if (op == ReduceOp::kMax) return b > a ? b : a;
  if (op == ReduceOp::kBitAnd) return static_cast<T>(wideA & wideB);
  if (op == ReduceOp::kBitOr) return static_cast<T>(wideA | wideB);
  if (op == ReduceOp::kBitXor) return static_cast<T>(wideA ^ wideB);
  return static_cast<T>(wideA + wideB);
}

template <class T>
T applyToReals(ReduceOp op, T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
  const bool aIsLess = a < b || (a == b && std::signbit(a));
  if (op == ReduceOp::kProduct) return a * b;
  if (op == ReduceOp::kMin) return aIsLess ? a : b;
  if (op == ReduceOp::kMax) return aIsLess ? b : a;
  return a + b;
}

template <class T>
Bytes foldIntegers(ReduceOp op, const std::vector<Bytes>& sources, double divisor) {
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  Bytes output;
  for (std::size_t i = 0; i < sources[0].size() / sizeof(T); ++i) {
    T result = elementOf<T>(sources[0], i);
    for (std::size_t s = 1; s < sources.size(); ++s) {
      result = applyToIntegers(op, result, elementOf<T>(sources[s], i));
    }
    if (op == ReduceOp::kAverage) result = static_cast<T>(result / static_cast<Wide>(divisor));
    append(output, result);
  }
  return output;
}

template <class T>
Bytes foldReals(ReduceOp op, const std::vector<Bytes>& sources, double scalar) {
  Bytes output;
  for (std::size_t i = 0; i < sources[0].size() / sizeof(T); ++i) {
    T result = elementOf<T>(sources[0], i);
    for (std::size_t s = 1; s < sources.size(); ++s) {
      result = applyToReals(op, result, elementOf<T>(sources[s], i));
    }
    if (op == ReduceOp::kAverage) result /= static_cast<T>(scalar);
    if (op == ReduceOp::kPremultipliedSum) result *= static_cast<T>(scalar);
    append(output, result);
  }
  return output;
}

template <class T>
Bytes foldComplex(ReduceOp op, const std::vector<Bytes>& sources, double scalar) {
  if (op != ReduceOp::kProduct) return foldReals<T>(op, sources, scalar);
  Bytes output;
  for (std::size_t i = 0; i < sources[0].size() / sizeof(T); i += 2) {
    T real = elementOf<T>(sources[0], i);
    T imaginary = elementOf<T>(sources[0], i + 1);
    for (std::size_t s = 1; s < sources.size(); ++s) {
      const T c = elementOf<T>(sources[s], i);
      const T d = elementOf<T>(sources[s], i + 1);
      const volatile T products[] = {real * c, imaginary * d, real * d,
                                     imaginary * c};  // not fused
      real = products[0] - products[1];
      imaginary = products[2] + products[3];
    }
    append(output, real);
    append(output, imaginary);
  }
  return output;
}

template <class Code>
Bytes foldNarrow(DataType type, ReduceOp op, const std::vector<Bytes>& sources, double scalar) {
  const std::size_t count = sources[0].size() / sizeof(Code);
  std::vector<Bytes> widened(sources.size());
  for (std::size_t s = 0; s < sources.size(); ++s) {
    for (std::size_t i = 0; i < count; ++i) {
      append(widened[s], decodeNarrow(type, elementOf<Code>(sources[s], i)));
    }
  }
  const Bytes wide = foldReals<float>(op, widened, scalar);
  Bytes output;
  for (std::size_t i = 0; i < count; ++i) {
    append(output, static_cast<Code>(encodeNarrow(type, elementOf<float>(wide, i))));
  }
  return output;
}

Bytes foldBools(ReduceOp op, const std::vector<Bytes>& sources) {
  Bytes output;
  for (std::size_t i = 0; i < sources[0].size(); ++i) {
    std::size_t trues = 0;
    for (const Bytes& source : sources) trues += source[i] != 0;
    const bool all = op == ReduceOp::kProduct || op == ReduceOp::kMin || op == ReduceOp::kBitAnd;
    output.push_back(op == ReduceOp::kBitXor ? trues % 2 == 1
                     : all                   ? trues == sources.size()
                                             : trues > 0);
  }
  return output;
}

}  // namespace

std::uint32_t largestCode(DataType type) { return layoutOf(type).largest; }

float decodeNarrow(DataType type, std::uint32_t code) {
  const NarrowLayout layout = layoutOf(type);
  const std::uint32_t magnitude = code % layout.sign;
  if (magnitude > layout.overflow) return std::numeric_limits<float>::quiet_NaN();
  const float value = magnitude > layout.largest
                          ? std::numeric_limits<float>::infinity()
                          : static_cast<float>(magnitudeOf(layout, magnitude));
  return code >= layout.sign ? -value : value;
}

std::uint32_t encodeNarrow(DataType type, float value) {
  const NarrowLayout layout = layoutOf(type);
  if (std::isnan(value)) return layout.nan;
  const double magnitude = std::fabs(value);
  std::uint32_t below = 0;
  std::uint32_t above = layout.largest + 1;
  while (above - below > 1) {
    const std::uint32_t middle = (below + above) / 2;
    (magnitudeOf(layout, middle) <= magnitude ? below : above) = middle;
  }
  const double tie = (magnitudeOf(layout, below) + magnitudeOf(layout, above)) / 2;
  std::uint32_t code = magnitude < tie || (magnitude == tie && below % 2 == 0) ? below : above;
  if (code > layout.largest) code = layout.overflow;
  return std::signbit(value) ? code | layout.sign : code;
}

Bytes referenceFold(DataType type, ReduceOp op, const std::vector<Bytes>& sources, double scalar) {
  switch (type) {
    case DataType::kBool:
      return foldBools(op, sources);
    case DataType::kInt8:
      return foldIntegers<std::int8_t>(op, sources, scalar);
    case DataType::kUInt8:
      return foldIntegers<std::uint8_t>(op, sources, scalar);
    case DataType::kInt16:
      return foldIntegers<std::int16_t>(op, sources, scalar);
    case DataType::kUInt16:
      return foldIntegers<std::uint16_t>(op, sources, scalar);
    case DataType::kInt32:
      return foldIntegers<std::int32_t>(op, sources, scalar);
    case DataType::kUInt32:
      return foldIntegers<std::uint32_t>(op, sources, scalar);
    case DataType::kInt64:
      return foldIntegers<std::int64_t>(op, sources, scalar);
    case DataType::kUInt64:
      return foldIntegers<std::uint64_t>(op, sources, scalar);
    case DataType::kFloat8E4M3:
    case DataType::kFloat8E5M2:
      return foldNarrow<std::uint8_t>(type, op, sources, scalar);
    case DataType::kFloat16:
    case DataType::kBFloat16:
      return foldNarrow<std::uint16_t>(type, op, sources, scalar);
    case DataType::kFloat32:
      return foldReals<float>(op, sources, scalar);
    case DataType::kFloat64:
      return foldReals<double>(op, sources, scalar);
    case DataType::kComplex64:
      return foldComplex<float>(op, sources, scalar);
    case DataType::kComplex128:
      return foldComplex<double>(op, sources, scalar);
    case DataType::kOpaque:
      break;
  }
  return {};
}

}  // namespace wigwag::test
