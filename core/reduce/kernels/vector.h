#pragma once

// The headers of this folder are compiled once for each instruction set. So all that they define
// has internal linkage, and they call no inline function of a library: the linker would keep one
// copy of it, perhaps the one that needs AVX-512. Every aarch64 processor has NEON, so there the
// portable kernels use it, and are the only ones.

#include <cstddef>
#include <cstdint>

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace wigwag::detail::kernels {
namespace {

#if defined(__AVX512BW__)
inline constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr std::size_t kVectorBytes = 32;
#else
inline constexpr std::size_t kVectorBytes = 16;
#endif

#define WIGWAG_INLINE [[gnu::always_inline]] inline

template <class T, std::size_t kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};

// Operators work lane by lane, and a comparison gives the mask for `?:`.
template <class T, std::size_t kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

using Words = Vector<std::uint32_t>;
using Integers = Vector<std::int32_t>;
using Floats = Vector<float>;

// The same bits, as another type.
template <class To, class From>
WIGWAG_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
WIGWAG_INLINE V loadWhole(const std::byte* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
WIGWAG_INLINE void storeWhole(std::byte* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

inline constexpr std::size_t kWidestPartial = 16;

// Loads 1, 2, 4, 8 or 16 bytes into the lowest lanes, and zeros into the others.
template <class V>
WIGWAG_INLINE V loadPartial(const std::byte* from, std::size_t bytes) {
  const std::uint64_t low = bytes >= 8   ? loadWhole<std::uint64_t>(from)
                            : bytes == 4 ? loadWhole<std::uint32_t>(from)
                            : bytes == 2 ? loadWhole<std::uint16_t>(from)
                                         : loadWhole<std::uint8_t>(from);
  const std::uint64_t high = bytes == 16 ? loadWhole<std::uint64_t>(from + 8) : 0;
  return as<V>(Vector<std::uint64_t, sizeof(V)>{low, high});
}

template <class V>
WIGWAG_INLINE void storePartial(std::byte* to, std::size_t bytes, V value) {
  const auto lanes = as<Vector<std::uint64_t, sizeof(V)>>(value);
  if (bytes >= 8) {
    storeWhole<std::uint64_t>(to, lanes[0]);
    if (bytes == 16) storeWhole<std::uint64_t>(to + 8, lanes[1]);
  } else if (bytes == 4) {
    storeWhole(to, static_cast<std::uint32_t>(lanes[0]));
  } else if (bytes == 2) {
    storeWhole(to, static_cast<std::uint16_t>(lanes[0]));
  } else {
    storeWhole(to, static_cast<std::uint8_t>(lanes[0]));
  }
}

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "partial vectors and packed lanes assume it");

}  // namespace
}  // namespace wigwag::detail::kernels
