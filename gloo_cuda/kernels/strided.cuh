#pragma once

// Loads and stores of strided arrays, in *units*: the widest integers that a layout allows.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu::kernels {

using protocol::Address;

// Where to look for layouts. A kernel sets it before its first barrier.
__device__ __forceinline__ const protocol::Addresses*& addressesOfBlock() {
  __shared__ const protocol::Addresses* at;
  return at;
}

// A unit fits the buffer at `address` if its size divides this.
__device__ __forceinline__ unsigned grainOf(const std::byte* address) {
  const protocol::Operand operand = addressesOfBlock()->operandAt(address);
  return static_cast<unsigned>(operand.address) | (operand.layout ? operand.layout->grain : 8);
}

// Calls `visit` with a value of the widest unit that divides `grain`.
template <class Visit>
__device__ __forceinline__ void withUnit(unsigned grain, Visit visit) {
  if (grain % 8 == 0) return visit(std::uint64_t{});
  if (grain % 4 == 0) return visit(std::uint32_t{});
  grain % 2 == 0 ? visit(std::uint16_t{}) : visit(std::uint8_t{});
}

// Leaves the quotient in `rest`. Unlike a division it has no branch, so several overlap.
__device__ __forceinline__ Address takeRemainder(Address& rest, Address divisor,
                                                 Address reciprocal) {
  const Address quotient = __umul64hi(rest, reciprocal);  // right, or one too small
  const Address remainder = rest - quotient * divisor;
  const bool isShort = remainder >= divisor;
  rest = quotient + isShort;
  return isShort ? remainder - divisor : remainder;
}

// Up to kCount units of a buffer, plain or strided, at equal distances in its packed bytes. All
// addresses are found first, so that the loads are in flight together.
template <class Unit, int kCount>
class SpacedUnits {
 public:
  // Those at `first`, `first + step` and so on, that lie before `end`.
  __device__ __forceinline__ SpacedUnits(const std::byte* buffer, Address first, Address step,
                                         Address end) {
    const protocol::Operand array = addressesOfBlock()->operandAt(buffer);
    Address rest[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      places_[i] = rest[i] = array.address + first + i * step;
      count_ += first + i * step < end;
    }
    if (array.layout != nullptr) locate(*array.layout, rest);
  }

  __device__ __forceinline__ void load(Unit* units) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      units[i] = i < count_ ? *reinterpret_cast<const volatile Unit*>(places_[i]) : Unit{};
  }

  __device__ __forceinline__ void store(const Unit* units) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count_) *reinterpret_cast<Unit*>(places_[i]) = units[i];
    }
  }

 private:
  __device__ __forceinline__ void locate(const protocol::StridedLayout& layout,
                                         Address (&rest)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      places_[i] = reinterpret_cast<Address>(layout.base) +
                   takeRemainder(rest[i], layout.runBytes, layout.runReciprocal);
    }
    const protocol::StridedLayout::Axis* axis = layout.axes;
#pragma unroll 1
    for (; axis + 1 < layout.axes + layout.axisCount; ++axis) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        places_[i] += takeRemainder(rest[i], axis->extent, axis->reciprocal) * axis->stride;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) places_[i] += rest[i] * axis->stride;
  }

  Address places_[kCount];
  int count_ = 0;
};

// These two take up to 16 packed bytes.
template <class Unit>
using UnitsOfPack = SpacedUnits<Unit, sizeof(uint4) / sizeof(Unit)>;

inline __device__ __noinline__ uint4 gatherPack(const std::byte* from, unsigned bytes) {
  uint4 pack;
  withUnit(grainOf(from) | bytes, [&]<class Unit>(Unit) {
    Unit units[sizeof pack / sizeof(Unit)];
    UnitsOfPack<Unit>(from, 0, sizeof(Unit), bytes).load(units);
    memcpy(&pack, units, sizeof pack);
  });
  return pack;
}

inline __device__ __noinline__ void scatterPack(std::byte* to, uint4 pack, unsigned bytes) {
  withUnit(grainOf(to) | bytes, [&]<class Unit>(Unit) {
    Unit units[sizeof pack / sizeof(Unit)];
    memcpy(units, &pack, sizeof pack);
    UnitsOfPack<Unit>(to, 0, sizeof(Unit), bytes).store(units);
  });
}

}  // namespace wigwag::detail::gpu::kernels
