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

inline __device__ __noinline__ char* locateIn(const protocol::StridedLayout& layout,
                                              protocol::Address offset) {
  return layout.locate(offset);
}

// Calls `visit` with each unit and its index in the pack. The loop is unrolled, so that all loads
// are in flight at once, and it divides again only if the pack goes past the fastest axis.
template <class Unit, class Visit>
__device__ __forceinline__ void forEachUnit(const protocol::Operand& array, unsigned bytes,
                                            Visit visit) {
  const protocol::StridedLayout& layout = *array.layout;
  const protocol::Address runBytes = layout.runBytes;
  const protocol::Address rowBytes = layout.axes[0].extent * runBytes;
  const long long gap = layout.axes[0].stride - static_cast<long long>(runBytes);
  const bool staysInRow = array.address % rowBytes + bytes <= rowBytes;
  protocol::Address leftInRun = runBytes - array.address % runBytes;
  char* place = layout.locate(array.address);
#pragma unroll
  for (unsigned i = 0; i < sizeof(uint4) / sizeof(Unit); ++i) {
    if (i * sizeof(Unit) >= bytes) break;
    if (i > 0 && !staysInRow) place = locateIn(layout, array.address + i * sizeof(Unit));
    visit(*reinterpret_cast<volatile Unit*>(place), i);
    leftInRun -= sizeof(Unit);
    place += sizeof(Unit) + (leftInRun == 0 ? gap : 0);
    if (leftInRun == 0) leftInRun = runBytes;
  }
}

// Calls `visit` with the array at `address`, and a value of the widest unit that fits.
template <class Visit>
__device__ __forceinline__ void withUnit(const std::byte* address, unsigned bytes, Visit visit) {
  const protocol::Operand array = addressesOfBlock()->operandAt(address);
  const unsigned all = static_cast<unsigned>(array.address) | bytes | array.layout->grain;
  if (all % 8 == 0) return visit(array, std::uint64_t{});
  if (all % 4 == 0) return visit(array, std::uint32_t{});
  all % 2 == 0 ? visit(array, std::uint16_t{}) : visit(array, std::uint8_t{});
}

inline __device__ __noinline__ uint4 gatherPack(const std::byte* from, unsigned bytes) {
  uint4 pack;
  withUnit(from, bytes, [&]<class Unit>(const protocol::Operand& array, Unit) {
    Unit units[sizeof pack / sizeof(Unit)] = {};
    forEachUnit<Unit>(array, bytes, [&](volatile Unit& unit, unsigned i) { units[i] = unit; });
    memcpy(&pack, units, sizeof pack);
  });
  return pack;
}

inline __device__ __noinline__ void scatterPack(std::byte* to, uint4 pack, unsigned bytes) {
  withUnit(to, bytes, [&]<class Unit>(const protocol::Operand& array, Unit) {
    Unit units[sizeof pack / sizeof(Unit)];
    memcpy(units, &pack, sizeof pack);
    forEachUnit<Unit>(array, bytes, [&](volatile Unit& unit, unsigned i) { unit = units[i]; });
  });
}

}  // namespace wigwag::detail::gpu::kernels
