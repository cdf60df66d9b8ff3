#pragma once

// Data moves in packs of 16 bytes, which the kernel's threads take in turn.
// Each thread has several loads in flight, which is what fills a bus with a microsecond of latency.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gloo_cuda/kernels/strided.cuh"
#include "gloo_cuda/protocol/plan.h"

namespace wigwag::detail::gpu::kernels {

using protocol::kPackBytes;

using Pack = uint4;
static_assert(sizeof(Pack) == kPackBytes);

// A strided array counts as misaligned, which keeps it out of the fast loops.
__device__ __forceinline__ unsigned misalignmentOf(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kPackBytes | protocol::isStrided(address);
}

// Volatile, so that no cache keeps what a peer wrote to a slot two rounds ago.
__device__ __forceinline__ Pack loadAligned(const std::byte* from) {
  Pack pack;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "l"(from));
  return pack;
}

__device__ __forceinline__ void storeAligned(std::byte* to, Pack pack) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pack.x), "r"(pack.y),
               "r"(pack.z), "r"(pack.w)
               : "memory");
}

// These two take a pack that is cut short or misaligned, in the widest units that fit.
template <class Unit>
__device__ __forceinline__ Pack loadUnits(const std::byte* from, unsigned bytes) {
  Unit units[kPackBytes / sizeof(Unit)] = {};
#pragma unroll
  for (unsigned i = 0; i < kPackBytes / sizeof(Unit); ++i) {
    if (i * sizeof(Unit) < bytes) units[i] = reinterpret_cast<const volatile Unit*>(from)[i];
  }
  Pack pack;
  memcpy(&pack, units, kPackBytes);
  return pack;
}

template <class Unit>
__device__ __forceinline__ void storeUnits(std::byte* to, Pack pack, unsigned bytes) {
  Unit units[kPackBytes / sizeof(Unit)];
  memcpy(units, &pack, kPackBytes);
#pragma unroll
  for (unsigned i = 0; i < kPackBytes / sizeof(Unit); ++i) {
    if (i * sizeof(Unit) < bytes) reinterpret_cast<Unit*>(to)[i] = units[i];
  }
}

__device__ __forceinline__ Pack loadRagged(const std::byte* from, unsigned bytes) {
  if (protocol::isStrided(from)) return gatherPack(from, bytes);
  const unsigned grain = misalignmentOf(from) | bytes;
  if (grain % 4 == 0) return loadUnits<std::uint32_t>(from, bytes);
  return grain % 2 == 0 ? loadUnits<std::uint16_t>(from, bytes)
                        : loadUnits<std::uint8_t>(from, bytes);
}

__device__ __forceinline__ void storeRagged(std::byte* to, Pack pack, unsigned bytes) {
  if (protocol::isStrided(to)) return scatterPack(to, pack, bytes);
  const unsigned grain = misalignmentOf(to) | bytes;
  if (grain % 4 == 0) return storeUnits<std::uint32_t>(to, pack, bytes);
  grain % 2 == 0 ? storeUnits<std::uint16_t>(to, pack, bytes)
                 : storeUnits<std::uint8_t>(to, pack, bytes);
}

// The pack at `offset` of a buffer of `bytes`, if there is one.
__device__ __forceinline__ Pack loadPack(const std::byte* base, std::size_t offset,
                                         std::size_t bytes) {
  if (offset + kPackBytes <= bytes && misalignmentOf(base) == 0) return loadAligned(base + offset);
  return offset < bytes ? loadRagged(base + offset, min(bytes - offset, kPackBytes)) : Pack{};
}

__device__ __forceinline__ void storePack(std::byte* base, std::size_t offset, std::size_t bytes,
                                          Pack pack) {
  if (offset + kPackBytes <= bytes && misalignmentOf(base) == 0) {
    storeAligned(base + offset, pack);
  } else if (offset < bytes) {
    storeRagged(base + offset, pack, min(bytes - offset, kPackBytes));
  }
}

__device__ __forceinline__ unsigned threadsInGrid() { return gridDim.x * blockDim.x; }
__device__ __forceinline__ unsigned threadInGrid() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The units after the last whole pack fall to the last threads, which have the least to do. For the
// others this lies past the end.
template <class Unit>
__device__ __forceinline__ std::size_t placeInTail(std::size_t bytes) {
  return bytes - bytes % kPackBytes + (threadsInGrid() - 1 - threadInGrid()) * sizeof(Unit);
}

template <class Unit>
__device__ __forceinline__ Unit loadUnit(const std::byte* from) {
  return *reinterpret_cast<const volatile Unit*>(from);
}

template <int kInFlight>
__device__ __forceinline__ void copyAligned(std::byte* to, const std::byte* from, std::size_t bytes,
                                            unsigned thread) {
  const std::size_t stride = threadsInGrid() * kPackBytes;
  const std::size_t whole = bytes - bytes % kPackBytes;
#pragma unroll 1
  for (std::size_t next = thread * kPackBytes; next < whole; next += kInFlight * stride) {
    Pack packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (next + i * stride < whole) packs[i] = loadAligned(from + next + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (next + i * stride < whole) storeAligned(to + next + i * stride, packs[i]);
    }
  }
  if (const std::size_t at = placeInTail<std::byte>(bytes); at < bytes) {
    to[at] = std::byte{loadUnit<std::uint8_t>(from + at)};
  }
}

// Within the GPU, a strided array moves fastest if neighbouring threads take neighbouring units,
// and not whole packs. Across the bus, the packs' wider requests matter more.
__device__ __forceinline__ bool prefersUnits(bool isAnyStrided) {
  return isAnyStrided && !addressesOfBlock()->isOnHost;
}

inline constexpr int kUnitsInFlight = 8;

inline __device__ __noinline__ void copyUnits(std::byte* to, const std::byte* from,
                                              std::size_t bytes, unsigned thread) {
  withUnit(grainOf(to) | grainOf(from) | bytes, [&]<class Unit>(Unit) {
    const std::size_t step = threadsInGrid() * sizeof(Unit);
#pragma unroll 1
    for (std::size_t at = thread * sizeof(Unit); at < bytes; at += kUnitsInFlight * step) {
      Unit units[kUnitsInFlight];
      SpacedUnits<Unit, kUnitsInFlight>(from, at, step, bytes).load(units);
      SpacedUnits<Unit, kUnitsInFlight>(to, at, step, bytes).store(units);
    }
  });
}

inline __device__ __noinline__ void copyPacks(std::byte* to, const std::byte* from,
                                              std::size_t bytes, unsigned thread) {
  if ((misalignmentOf(to) | misalignmentOf(from)) == 0) {
    return copyAligned<4>(to, from, bytes, thread);
  }
  if (prefersUnits(protocol::isStrided(to) || protocol::isStrided(from)))
    return copyUnits(to, from, bytes, thread);
#pragma unroll 1
  for (std::size_t at = thread * kPackBytes; at < bytes; at += threadsInGrid() * kPackBytes) {
    storePack(to, at, bytes, loadPack(from, at, bytes));
  }
}

}  // namespace wigwag::detail::gpu::kernels
