#pragma once

// Up to 16 packed bytes of a strided array, in the widest units that its layout allows.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu::kernels {

// Where to look for layouts. A kernel sets it before its first barrier.
__device__ __forceinline__ const protocol::Addresses*& addressesOfBlock() {
  __shared__ const protocol::Addresses* at;
  return at;
}

// Calls `visit` with each unit, and its place in the pack in bits.
template <class Visit>
__device__ __forceinline__ void forEachUnit(const std::byte* address, unsigned bytes, Visit visit) {
  const protocol::Operand array = addressesOfBlock()->operandAt(address);
  const unsigned all = static_cast<unsigned>(array.address) | bytes | array.layout->grain;
  const unsigned unit = all & -all;
#pragma unroll 1
  for (unsigned done = 0; done < bytes; done += unit) {
    char* const place = array.layout->locate(array.address + done);
    if (unit == 8) visit(*reinterpret_cast<volatile std::uint64_t*>(place), 8 * done);
    if (unit == 4) visit(*reinterpret_cast<volatile std::uint32_t*>(place), 8 * done);
    if (unit == 2) visit(*reinterpret_cast<volatile std::uint16_t*>(place), 8 * done);
    if (unit == 1) visit(*reinterpret_cast<volatile std::uint8_t*>(place), 8 * done);
  }
}

inline __device__ __noinline__ uint4 gatherPack(const std::byte* from, unsigned bytes) {
  __uint128_t bits = 0;
  forEachUnit(from, bytes, [&](auto& unit, unsigned at) { bits |= __uint128_t{unit} << at; });
  uint4 pack;
  memcpy(&pack, &bits, sizeof pack);
  return pack;
}

inline __device__ __noinline__ void scatterPack(std::byte* to, uint4 pack, unsigned bytes) {
  __uint128_t bits;
  memcpy(&bits, &pack, sizeof pack);
  forEachUnit(to, bytes,
              [&]<class Unit>(volatile Unit& unit, unsigned at) { unit = Unit(bits >> at); });
}

}  // namespace wigwag::detail::gpu::kernels
