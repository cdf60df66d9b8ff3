#pragma once

// How elements lie in memory. A format's `unpack` turns the vector `Stored` into `kVectors` vectors
// of the type `Scalar` that arithmetic is done in, and its `pack` rounds them back.

#include <cstdint>
#include <type_traits>

#include "core/reduce/kernels/vector.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace wigwag::detail::kernels {
namespace {

// Which of two NaNs an instruction keeps depends on the processor and on the order of its operands.
// Every NaN is stored as the same one, so that all ranks still end with the same bits.
template <class V>
WIGWAG_INLINE V withPlainNans(V values) {
  using Scalar = std::remove_reference_t<decltype(values[0])>;
  const V plain = V{} + static_cast<Scalar>(__builtin_nan(""));
  return values != values ? plain : values;  // NOLINT(misc-redundant-expression): true for NaN
}

template <class T>
struct NativeFormat {
  using Scalar = T;
  using Stored = Vector<T>;
  static constexpr int kVectors = 1;

  WIGWAG_INLINE static Vector<T> unpack(Stored stored, int /*index*/) { return stored; }

  WIGWAG_INLINE static Stored pack(const Vector<T>* vectors) {
    if constexpr (std::is_floating_point_v<T>) return withPlainNans(vectors[0]);
    return vectors[0];
  }
};

// Any byte but 0 is true, and true is stored as 1.
struct BoolFormat : NativeFormat<std::uint8_t> {
  WIGWAG_INLINE static Stored unpack(Stored stored, int /*index*/) {
    const Stored one = Stored{} + 1;
    return stored < one ? stored : one;
  }
};

// The upper half of a float32. Even elements make one vector and odd ones the other, which needs no
// shuffle. AVX-512's own conversion is of no use here, as it flushes subnormal numbers to zero.
struct BFloat16Format {
  using Scalar = float;
  using Stored = Words;
  static constexpr int kVectors = 2;

  WIGWAG_INLINE static Floats unpack(Words stored, int index) {
    return as<Floats>(index == 0 ? stored << 16 : stored & 0xffff0000U);
  }

  // Rounds both vectors at once, in 16-bit lanes. A NaN must have a lower half of zeros, as all do
  // that come from `unpack` or from arithmetic.
  WIGWAG_INLINE static Words pack(const Floats* vectors) {
    using Halves = Vector<std::uint16_t>;
#if defined(__AVX512BW__)
    // Each takes one masked shuffle, where shifts take two instructions.
    constexpr __mmask64 kLowerHalves = 0x3333333333333333;
    const auto swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    const auto even = as<__m512i>(vectors[0]);
    const auto odd = as<__m512i>(vectors[1]);
    const auto kept = as<Halves>(_mm512_mask_shuffle_epi8(odd, kLowerHalves, even, swap));
    const auto dropped = as<Halves>(_mm512_mask_shuffle_epi8(even, ~kLowerHalves, odd, swap));
    const bool mayHoldNan = _mm512_cmp_ps_mask(vectors[0], vectors[1], _CMP_UNORD_Q) != 0;
    const Halves rounded = (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
#elif defined(__AVX2__)
    constexpr int kUpperHalves = 0xaa;
    const auto even = as<Words>(vectors[0]);
    const auto odd = as<Words>(vectors[1]);
    const auto kept =
        as<Halves>(_mm256_blend_epi16(as<__m256i>(even >> 16), as<__m256i>(odd), kUpperHalves));
    const auto dropped =
        _mm256_blend_epi16(as<__m256i>(even), as<__m256i>(odd << 16), kUpperHalves);
    const bool mayHoldNan =
        _mm256_movemask_ps(_mm256_cmp_ps(vectors[0], vectors[1], _CMP_UNORD_Q)) != 0;
    // There is no unsigned comparison. The top bit says "round up", once an even number's tie has
    // been taken off it.
    const Halves rounded =
        kept + (as<Halves>(_mm256_subs_epu16(dropped, as<__m256i>(~kept & 1))) >> 15);
#elif defined(__aarch64__)
    const Halves kept = vtrn2q_u16(as<Halves>(vectors[0]), as<Halves>(vectors[1]));
    const Halves dropped = vtrn1q_u16(as<Halves>(vectors[0]), as<Halves>(vectors[1]));
    const bool mayHoldNan = true;  // to ask would take as many instructions as it saves
    const Halves rounded = (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
#else
    const auto even = as<Words>(vectors[0]);
    const auto odd = as<Words>(vectors[1]);
    const auto kept = as<Halves>((even >> 16) | (odd & 0xffff0000U));
    const auto dropped = as<Halves>((even & 0xffffU) | (odd << 16));
    const bool mayHoldNan = true;
    const Halves rounded = (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
#endif
    if (!mayHoldNan) [[likely]]
      return as<Words>(rounded);
    const auto magnitude = as<Vector<std::int16_t>>(rounded & 0x7fff);
    return as<Words>(magnitude > 0x7f80 ? Halves{} + 0x7fc0 : rounded);
  }
};

// A float with a smaller exponent than float32's, converted with integer arithmetic. Vector i holds
// element i of each 32-bit word. Without infinities, only the last code is NaN and overflow
// saturates.
template <int kExponentBits, int kFractionBits, bool kHasInfinity>
struct SmallFloatFormat {
  using Scalar = float;
  using Stored = Words;
  static constexpr int kBits = 1 + kExponentBits + kFractionBits;
  static constexpr int kVectors = 32 / kBits;

  WIGWAG_INLINE static Floats unpack(Words stored, int index) {
    const Words code = stored >> (index * kBits);
    const auto magnitude = as<Integers>(code & (kSign - 1U));
    const Integers normal = (magnitude << kDroppedBits) + kRebias;
    const auto subnormal = as<Integers>(__builtin_convertvector(magnitude, Floats) * kSmallest);
    const Integers special = kHasInfinity ? normal | kFloatInfinity : Integers{} + 0x7fc00000;
    const Integers finite = magnitude < (1 << kFractionBits) ? subnormal : normal;
    const Integers value = magnitude < kFirstSpecial ? finite : special;
    return as<Floats>(as<Words>(value) | ((code << (32 - kBits)) & 0x80000000U));
  }

  WIGWAG_INLINE static Words pack(const Floats* vectors) {
    Words stored{};
    for (int index = 0; index < kVectors; ++index)
      stored |= round(vectors[index]) << (index * kBits);
    return stored;
  }

 private:
  static constexpr int kSign = 1 << (kBits - 1);
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kRebias = (127 - kBias) << 23;
  static constexpr int kDroppedBits = 23 - kFractionBits;
  static constexpr int kFloatInfinity = 0x7f800000;
  static constexpr int kFirstSpecial = kSign - (kHasInfinity ? 1 << kFractionBits : 1);
  static constexpr int kOverflow = kHasInfinity ? kFirstSpecial : kFirstSpecial - 1;
  static constexpr int kNan = kFirstSpecial | (1 << (kFractionBits - 1));
  static constexpr float kSmallest = 1.0F / (1 << (kBias - 1 + kFractionBits));

  WIGWAG_INLINE static Words round(Floats values) {
    const Integers magnitude = as<Integers>(values) & 0x7fffffff;
    const Integers odd = (magnitude >> kDroppedBits) & 1;
    const Integers normal =
        (magnitude + ((1 << (kDroppedBits - 1)) - 1 - kRebias) + odd) >> kDroppedBits;
    // The last bit of kShifter is worth kSmallest, so this addition does the rounding.
    constexpr float kShifter = kSmallest * (1 << 23);
    const Integers subnormal = as<Integers>(as<Floats>(magnitude) + kShifter) - as<int>(kShifter);
    const Integers unbounded = magnitude < kRebias + (1 << 23) ? subnormal : normal;
    const Integers overflow = Integers{} + kOverflow;
    const auto code = as<Words>(unbounded < overflow ? unbounded : overflow);
    const Words sign = (as<Words>(values) >> 31) << (kBits - 1);
    return magnitude > kFloatInfinity ? Words{} + kNan : code | sign;
  }
};

using Float8E4M3Format = SmallFloatFormat<4, 3, false>;
using Float8E5M2Format = SmallFloatFormat<5, 2, true>;
using PortableFloat16Format = SmallFloatFormat<5, 10, true>;

#if defined(__F16C__) && defined(__AVX2__)
struct Float16Format {
  using Scalar = float;
  using Stored = Vector<long long, kVectorBytes / 2>;
  static constexpr int kVectors = 1;

#if defined(__AVX512BW__)
  // The forms without a mask make GCC 12 warn about its own header.
  WIGWAG_INLINE static Floats unpack(Stored stored, int /*index*/) {
    return _mm512_maskz_cvtph_ps(0xffff, stored);
  }
  WIGWAG_INLINE static Stored pack(const Floats* vectors) {
    const Floats values = withPlainNans(vectors[0]);
    return _mm512_mask_cvtps_ph(Stored{}, 0xffff, values, _MM_FROUND_TO_NEAREST_INT);
  }
#else
  WIGWAG_INLINE static Floats unpack(Stored stored, int /*index*/) {
    return _mm256_cvtph_ps(stored);
  }
  WIGWAG_INLINE static Stored pack(const Floats* vectors) {
    return _mm256_cvtps_ph(withPlainNans(vectors[0]), _MM_FROUND_TO_NEAREST_INT);
  }
#endif
};
#elif defined(__aarch64__)
// The first four elements make one vector, and the last four the other.
struct Float16Format {
  using Scalar = float;
  using Stored = float16x8_t;
  static constexpr int kVectors = 2;

  WIGWAG_INLINE static Floats unpack(Stored stored, int index) {
    return index == 0 ? vcvt_f32_f16(vget_low_f16(stored)) : vcvt_high_f32_f16(stored);
  }
  WIGWAG_INLINE static Stored pack(const Floats* vectors) {
    return vcvt_high_f16_f32(vcvt_f16_f32(withPlainNans(vectors[0])), withPlainNans(vectors[1]));
  }
};
#else
using Float16Format = PortableFloat16Format;
#endif

}  // namespace
}  // namespace wigwag::detail::kernels
