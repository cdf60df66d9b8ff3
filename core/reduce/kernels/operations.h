#pragma once

// The arithmetic. An operation's `apply` combines two vectors, and gives the same bits whichever
// comes first. Its `finish` runs once after the last source, before the result is rounded.

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/reduce/kernels/vector.h"

namespace wigwag::detail::kernels {
namespace {

struct NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> finish(Vector<T> values, double /*scalar*/) {
    return values;
  }
};

// Integers wrap.
struct Sum : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    if constexpr (std::is_integral_v<T>) {
      using Wrapping = Vector<std::make_unsigned_t<T>>;
      return as<Vector<T>>(as<Wrapping>(a) + as<Wrapping>(b));
    } else {
      return a + b;
    }
  }
};

struct ScaledSum : Sum {
  template <class T>
  WIGWAG_INLINE static Vector<T> finish(Vector<T> values, double factor) {
    return values * static_cast<T>(factor);
  }
};

// There is no vector instruction for this. But a float with bits to spare divides exactly enough
// that truncation gives the integer quotient, and the compiler vectorises that.
template <class T>
[[gnu::noinline]] Vector<T> divideIntegers(Vector<T> values, double divisor) {
  using Real = std::conditional_t<sizeof(T) <= 2, float, double>;
  using Wide = std::conditional_t<sizeof(T) == 8, T, Real>;
  T lanes[kVectorBytes / sizeof(T)];
  __builtin_memcpy(lanes, &values, sizeof lanes);
  for (T& lane : lanes) lane = static_cast<T>(static_cast<Wide>(lane) / static_cast<Wide>(divisor));
  __builtin_memcpy(&values, lanes, sizeof lanes);
  return values;
}

struct DividedSum : Sum {
  template <class T>
  WIGWAG_INLINE static Vector<T> finish(Vector<T> values, double divisor) {
    if constexpr (std::is_integral_v<T>) {
      return divideIntegers<T>(values, divisor);
    } else {
      return values / static_cast<T>(divisor);
    }
  }
};

struct Product : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    return a * b;
  }
};

// Lanes hold real and imaginary parts in turn. Each of the four products is rounded.
struct ComplexProduct : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    return multiply(a, b, std::make_index_sequence<kVectorBytes / sizeof(T)>{});
  }

 private:
  template <class V, std::size_t... kLane>
  WIGWAG_INLINE static V multiply(V a, V b, std::index_sequence<kLane...> /*lanes*/) {
    const V real = __builtin_shufflevector(a, a, (kLane / 2 * 2)...);
    const V imaginary = __builtin_shufflevector(a, a, (kLane | 1)...);
    const V swapped = __builtin_shufflevector(b, b, (kLane ^ 1)...);
    const V signs = {(kLane % 2 == 0 ? -1 : 1)...};
    return real * b + imaginary * swapped * signs;
  }
};

// Asked both ways round, a comparison of floats gives two answers only for a NaN or for zeros of
// both signs. The union of their bits is then a NaN, or -0.
template <bool kMax>
struct Extreme : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    if constexpr (std::is_integral_v<T>) {
      return pick(a, b);
#if defined(__aarch64__)
      // NEON's own instructions give a NaN for a NaN, and put -0 below +0.
    } else if constexpr (std::is_same_v<T, float>) {
      return kMax ? vmaxq_f32(a, b) : vminq_f32(a, b);
    } else if constexpr (std::is_same_v<T, double>) {
      return kMax ? vmaxq_f64(a, b) : vminq_f64(a, b);
#endif
    } else {
      using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
      const auto one = as<Vector<Word>>(pick(a, b));
      const auto other = as<Vector<Word>>(pick(b, a));
      // The larger zero is +0, so a maximum is negative only if both answers are.
      constexpr Word kClearedSign = Word{kMax} << (8 * sizeof(T) - 1);
      return as<Vector<T>>((one | other) ^ ((one ^ other) & kClearedSign));
    }
  }

 private:
  template <class V>
  WIGWAG_INLINE static V pick(V a, V b) {
    if constexpr (kMax) return a > b ? a : b;
    return a < b ? a : b;
  }
};

using Min = Extreme<false>;
using Max = Extreme<true>;

struct BitAnd : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    return a & b;
  }
};

struct BitOr : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    return a | b;
  }
};

struct BitXor : NothingToFinish {
  template <class T>
  WIGWAG_INLINE static Vector<T> apply(Vector<T> a, Vector<T> b) {
    return a ^ b;
  }
};

}  // namespace
}  // namespace wigwag::detail::kernels
