#include "test/support/reference.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>
#include <type_traits>

#include "core/data_type.h"

namespace wigwag::test {
namespace {

template <class T>
constexpr bool kIsComplex = requires(T value) { value.imag(); };
template <class T>
constexpr bool kIsNarrow = requires(T value) { value.bits; };
template <class T>
using Accumulator = std::conditional_t<kIsNarrow<T>, float, T>;

template <class Visit>
void withType(DataType type, Visit visit) {
  const auto among = [&](auto... candidates) {
    ((kDataTypeOf<decltype(candidates)> == type ? visit(candidates) : void()), ...);
  };
  among(bool{}, std::int8_t{}, std::uint8_t{}, std::int16_t{}, std::uint16_t{}, std::int32_t{},
        std::uint32_t{}, std::int64_t{}, std::uint64_t{}, Float8E4M3{}, Float8E5M2{}, Float16{},
        BFloat16{}, float{}, double{}, std::complex<float>{}, std::complex<double>{}, Odd{});
}

std::uint64_t scramble(std::uint64_t a, std::uint64_t b) {
  std::uint64_t x = a * 0x9e3779b97f4a7c15 + b + 1;
  for (int i = 0; i < 2; ++i) {
    x *= 0xd1342543de82ef95;
    x ^= x >> 32;
  }
  return x;
}

// Every whole number up to this one is exact in the type.
std::uint64_t exactLimitOf(DataType type) {
  if (type == DataType::kFloat8E5M2) return 8;
  if (type == DataType::kFloat8E4M3) return 16;
  return type == DataType::kBFloat16 ? 256 : 2048;
}

double factorOf(Values values, int rank) {
  return values == Values::kExact ? 1 + rank % 2 : 3.0 / (rank + 4);
}

// Where the result must stay exact, only the contributions with a low `turn` at a position hold
// values that change it.
std::complex<double> floatOf(const ReferenceReduction& reduction, std::uint64_t random,
                             std::uint64_t turn) {
  const double sign = random % 2 == 0 ? 1 : -1;
  const auto whole = [&](int shift, std::uint64_t most) {
    return static_cast<double>(1 + (random >> shift) % most);
  };
  const bool isOrdering = reduction.op == ReduceOp::kMin || reduction.op == ReduceOp::kMax;
  if (reduction.values == Values::kRough || isOrdering) {
    // Products stay near 1, and so finite.
    const double scale = reduction.op == ReduceOp::kProduct ? 1 : std::ldexp(1, (random >> 1) % 4);
    return {sign * scale * (0.5 + whole(4, 1'000'003) / 1'000'003), whole(34, 999'983) / 999'983};
  }
  if (reduction.op == ReduceOp::kProduct) {
    if (turn > 1) return sign;
    if (detail::isComplex(reduction.type)) return {1 + whole(4, 9), 1};
    return sign * (turn == 0 ? whole(4, 7) : 2 * whole(4, 2));
  }
  const std::uint64_t budget = exactLimitOf(reduction.type) / 2;  // a factor may double the sum
  const std::uint64_t holders = std::min<std::uint64_t>(reduction.contributions, budget);
  if (turn >= holders) return 0;
  return {sign * whole(4, budget / holders), whole(34, budget / holders)};
}

Odd add(Odd a, const Odd& b) {
  for (std::size_t i = 0; i < a.bytes.size(); ++i) a.bytes[i] += b.bytes[i];
  return a;
}

template <class T>
T combine(ReduceOp op, T a, T b) {
  if constexpr (std::is_same_v<T, Odd>) {
    return add(a, b);
  } else if constexpr (kIsComplex<T>) {
    return op == ReduceOp::kProduct ? a * b : a + b;
  } else {
    if (op == ReduceOp::kMin) return std::min(a, b);
    if (op == ReduceOp::kMax) return std::max(a, b);
    if constexpr (std::is_integral_v<T>) {
      const auto x = static_cast<std::uint64_t>(+a);
      const auto y = static_cast<std::uint64_t>(+b);
      const std::uint64_t result = op == ReduceOp::kProduct  ? x * y
                                   : op == ReduceOp::kBitAnd ? x & y
                                   : op == ReduceOp::kBitOr  ? x | y
                                   : op == ReduceOp::kBitXor ? x ^ y
                                                             : x + y;
      return static_cast<T>(result);
    } else {
      return op == ReduceOp::kProduct ? a * b : a + b;
    }
  }
}

template <class T>
T reduceElement(const ReferenceReduction& reduction, std::span<const Bytes> inputs, std::size_t i) {
  using Sum = Accumulator<T>;
  using Real = std::conditional_t<sizeof(T) == (kIsComplex<T> ? 16 : 8), double, float>;
  constexpr bool kIsFloat = kIsComplex<T> || std::is_floating_point_v<Sum>;
  Sum result{};
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    T value;
    std::memcpy(&value, &inputs[k][i * sizeof(T)], sizeof(T));
    if constexpr (kIsFloat) {
      if (reduction.op == ReduceOp::kPremultipliedSum) {
        const int rank = static_cast<int>(k) / reduction.replicas;
        value = T(Sum(value) * static_cast<Real>(factorOf(reduction.values, rank)));
      }
    }
    result = k == 0 ? Sum(value) : combine(reduction.op, result, Sum(value));
  }
  if (reduction.op == ReduceOp::kAverage) {
    if constexpr (kIsFloat) {
      result /= static_cast<Real>(inputs.size());
    } else if constexpr (std::is_integral_v<T>) {
      result = static_cast<T>(result / static_cast<decltype(+result)>(inputs.size()));
    }
  }
  return T(result);
}

}  // namespace

bool makesSense(DataType type, ReduceOp op) {
  if (type == DataType::kOpaque || op == ReduceOp::kCustom) {
    return type == DataType::kOpaque && op == ReduceOp::kCustom;
  }
  switch (op) {
    case ReduceOp::kAverage:
      return type != DataType::kBool;
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return !detail::isComplex(type);
    case ReduceOp::kBitAnd:
    case ReduceOp::kBitOr:
    case ReduceOp::kBitXor:
      return !detail::isFloating(type);
    case ReduceOp::kPremultipliedSum:
      return detail::isFloating(type);
    case ReduceOp::kSum:
    case ReduceOp::kProduct:
    case ReduceOp::kCustom:
      break;
  }
  return true;
}

Bytes randomBytes(std::size_t count, std::uint64_t seed) {
  Bytes bytes(count + 8);
  for (std::size_t i = 0; i < count; i += 8) {
    const std::uint64_t random = scramble(seed, i);
    std::memcpy(&bytes[i], &random, 8);
  }
  bytes.resize(count);
  return bytes;
}

Bytes ReferenceReduction::inputOf(int contribution, std::size_t count) const {
  const std::uint64_t own = scramble(seed, contribution);
  // Integers wrap, so any bits will do.
  if (!detail::isFloating(type) && type != DataType::kBool) {
    return randomBytes(count * elementSizeOf(type), own);
  }
  Bytes bytes(count * sizeOf(type));
  withType(type, [&]<class T>(T value) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t random = scramble(own, i);
      const std::uint64_t turn = (contribution + i) % contributions;
      if constexpr (std::is_same_v<T, bool>) {
        const bool neutral =
            op == ReduceOp::kProduct || op == ReduceOp::kMin || op == ReduceOp::kBitAnd;
        value = turn < 2 ? random % 2 == 0 : neutral;
      } else if constexpr (kIsComplex<T>) {
        value = T(floatOf(*this, random, turn));
      } else if constexpr (std::is_floating_point_v<Accumulator<T>>) {
        value = T(static_cast<Accumulator<T>>(floatOf(*this, random, turn).real()));
      }
      std::memcpy(&bytes[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return bytes;
}

Reduction ReferenceReduction::reductionOf(int rank) const {
  if (op == ReduceOp::kCustom) return Reduction::custom<Odd>(add);
  if (op != ReduceOp::kPremultipliedSum) return op;
  return Reduction::premultipliedSum(factorOf(values, rank));
}

Bytes ReferenceReduction::resultOf(std::span<const Bytes> inputs) const {
  Bytes result(inputs.front().size());
  withType(type, [&]<class T>(T) {
    for (std::size_t i = 0; i < result.size() / sizeof(T); ++i) {
      const T value = reduceElement<T>(*this, inputs, i);
      std::memcpy(&result[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return result;
}

}  // namespace wigwag::test
