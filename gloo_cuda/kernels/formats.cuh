#pragma once

// How elements lie in memory, and the arithmetic on them. It gives the bits that core/reduce
// gives: narrow floats accumulate in float32, and every NaN is stored as the positive quiet one.

#include <wigwag/reduction.h>

#include <cstdint>
#include <type_traits>

#include "gloo_cuda/protocol/plan.h"

namespace wigwag::detail::gpu::kernels {

// A format names the type that is `Stored` and the `Value` that arithmetic is done in.
template <class T>
struct Native {
  using Stored = T;
  using Value = std::conditional_t<sizeof(T) < sizeof(int), int, T>;

  __device__ static Value widen(T stored) { return stored; }

  __device__ static T narrow(Value value) {
    if constexpr (std::is_same_v<T, float>) {
      return isnan(value) ? __int_as_float(0x7fc00000) : value;
    } else if constexpr (std::is_same_v<T, double>) {
      return isnan(value) ? __longlong_as_double(0x7ff8000000000000) : value;
    } else {
      return static_cast<T>(value);
    }
  }
};

struct Bool : Native<std::uint8_t> {
  __device__ static int widen(Stored stored) { return stored != 0; }
};

struct Half {
  using Stored = std::uint16_t;
  using Value = float;

  __device__ static float widen(Stored stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
  }

  __device__ static Stored narrow(float value) {
    Stored stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return isnan(value) ? Stored{0x7e00} : stored;
  }
};

struct BrainFloat {
  using Stored = std::uint16_t;
  using Value = float;

  __device__ static float widen(Stored stored) { return __uint_as_float(unsigned{stored} << 16); }

  __device__ static Stored narrow(float value) {
    const unsigned bits = __float_as_uint(value);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// The 8-bit floats. The one without infinities saturates.
template <int kFractionBits, bool kHasInfinity>
struct Fp8 {
  using Stored = std::uint8_t;
  using Value = float;

  // Placed in a float16, either has the right value but for its exponent's bias.
  __device__ static float widen(Stored stored) {
    if constexpr (kHasInfinity) return Half::widen(stored << 8);
    if ((stored & 0x7f) == kNan) return __int_as_float(0x7fc00000);
    return Half::widen((stored & 0x80) << 8 | (stored & 0x7f) << 7) * 256.0F;
  }

  __device__ static Stored narrow(float value) {
    // The last bit of kRounder is worth the format's least step, so adding it rounds a subnormal.
    constexpr float kLeastNormal = 1.0F / (1 << (kBias - 1));
    constexpr float kRounder = kLeastNormal * (1 << kDroppedBits);
    const float magnitude = fabsf(value);
    const unsigned bits = __float_as_uint(magnitude);
    const unsigned rounded = bits + ((1U << (kDroppedBits - 1)) - 1) + (bits >> kDroppedBits & 1);
    const unsigned code = magnitude < kLeastNormal
                              ? __float_as_uint(magnitude + kRounder) - __float_as_uint(kRounder)
                              : (rounded >> kDroppedBits) - ((127 - kBias) << kFractionBits);
    return isnan(value) ? kNan : min(code, kLargest) | (__float_as_uint(value) >> 24 & 0x80);
  }

 private:
  static constexpr int kBias = (1 << (6 - kFractionBits)) - 1;
  static constexpr int kDroppedBits = 23 - kFractionBits;
  static constexpr unsigned kNan = kHasInfinity ? 0x7e : 0x7f;
  static constexpr unsigned kLargest = kHasInfinity ? 0x7c : 0x7e;
};

// NaN wins, and -0 counts as less than +0.
template <bool kMax, class T>
__device__ T extremeOf(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (a == b) return signbit(a) == kMax ? b : a;
    if (isnan(a)) return a;
  }
  return (kMax ? a > b : a < b) ? a : b;
}

// Integers are added and multiplied without sign, so that they wrap.
template <class T>
using Wrapping = std::conditional_t<std::is_floating_point_v<T>, T,
                                    std::conditional_t<sizeof(T) == 8, std::uint64_t, unsigned>>;

// The operation is chosen outside the loop over the elements.
template <class T, int kCount>
__device__ __forceinline__ void fold(T (&sums)[kCount], const T (&next)[kCount], ReduceOp op,
                                     bool isComplex) {
  const auto each = [&](auto apply) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = static_cast<T>(apply(sums[i], next[i]));
  };
  using W = Wrapping<T>;
  if (op == ReduceOp::kSum) return each([](T a, T b) { return W(a) + W(b); });
  if (op == ReduceOp::kMin) return each([](T a, T b) { return extremeOf<false>(a, b); });
  if (op == ReduceOp::kMax) return each([](T a, T b) { return extremeOf<true>(a, b); });
  if constexpr (std::is_integral_v<T>) {
    if (op == ReduceOp::kBitAnd) return each([](T a, T b) { return a & b; });
    if (op == ReduceOp::kBitOr) return each([](T a, T b) { return a | b; });
    if (op == ReduceOp::kBitXor) return each([](T a, T b) { return a ^ b; });
  } else if (isComplex) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const T real = sums[i] * next[i] - sums[i + 1] * next[i + 1];
      sums[i + 1] = sums[i] * next[i + 1] + sums[i + 1] * next[i];
      sums[i] = real;
    }
    return;
  }
  each([](T a, T b) { return W(a) * W(b); });
}

// Calls `visit` with the format of `type`. A complex number is two real ones.
template <class Visit>
__device__ __forceinline__ void withFormat(DataType type, Visit visit) {
  switch (type) {
    case DataType::kBool:
      return visit(Bool{});
    case DataType::kInt8:
      return visit(Native<std::int8_t>{});
    case DataType::kUInt8:
      return visit(Native<std::uint8_t>{});
    case DataType::kInt16:
      return visit(Native<std::int16_t>{});
    case DataType::kUInt16:
      return visit(Native<std::uint16_t>{});
    case DataType::kFloat8E4M3:
      return visit(Fp8<3, false>{});
    case DataType::kFloat8E5M2:
      return visit(Fp8<2, true>{});
    case DataType::kFloat16:
      return visit(Half{});
    case DataType::kBFloat16:
      return visit(BrainFloat{});
    case DataType::kFloat32:
    case DataType::kComplex64:
      return visit(Native<float>{});
    case DataType::kFloat64:
    case DataType::kComplex128:
      return visit(Native<double>{});
    case DataType::kInt32:
    case DataType::kUInt32:
    case DataType::kInt64:
    case DataType::kUInt64:
    case DataType::kOpaque:
      break;
  }
  visit(Native<unsigned>{});  // the bits of the wide integers are their value
}

// Calls `visit` with a value of the type that the arithmetic on `type` is done in.
template <class Visit>
__device__ __forceinline__ void withValueType(DataType type, Visit visit) {
  if (type == DataType::kUInt32) return visit(unsigned{});
  if (type == DataType::kInt64) return visit(std::int64_t{});
  if (type == DataType::kUInt64) return visit(std::uint64_t{});
  if (type == DataType::kFloat64 || type == DataType::kComplex128) return visit(double{});
  isFloating(type) ? visit(float{}) : visit(int{});
}

}  // namespace wigwag::detail::gpu::kernels
