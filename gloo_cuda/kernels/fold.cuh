#pragma once

// The kernel of a user's reduction. NVRTC compiles it, after the source that defines `combine`.

#include "gloo_cuda/protocol/order.h"

namespace wigwag::detail::gpu {

template <class Result, class Left, class Right>
__device__ Result resultOf(Result (*)(Left, Right));

using Element = decltype(resultOf(&::combine));
static_assert(sizeof(Element) == WIGWAG_ELEMENT_BYTES,
              "the type that combine returns differs in size from the host's");
static_assert(__is_trivially_copyable(Element), "an element must be trivially copyable");

// Room for an element, which need not have a default constructor.
union Cell {
  __device__ Cell() {}
  Element value;
};

// The fewest whole packs of 16 bytes that hold whole elements.
inline constexpr unsigned kLowestBit = sizeof(Element) & -sizeof(Element);
inline constexpr unsigned kBundlePacks = sizeof(Element) / (kLowestBit < 16 ? kLowestBit : 16);
inline constexpr unsigned kBundleBytes = 16 * kBundlePacks;
inline constexpr unsigned kPacksInFlight = 4;

struct Bundle {
  // Volatile, so that no cache keeps what a peer wrote to a slot two rounds ago.
  __device__ void load(Address from) {
#pragma unroll
    for (unsigned i = 0; i < kBundlePacks; ++i) {
      asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(packs[i].x), "=r"(packs[i].y), "=r"(packs[i].z), "=r"(packs[i].w)
                   : "l"(from + 16 * i));
    }
  }

  __device__ void store(Address to) const {
#pragma unroll
    for (unsigned i = 0; i < kBundlePacks; ++i) __stwb(reinterpret_cast<uint4*>(to) + i, packs[i]);
  }

  __device__ void absorb(const Bundle& next) {
    Cell left[kBundleBytes / sizeof(Element)];
    Cell right[kBundleBytes / sizeof(Element)];
    memcpy(left, packs, kBundleBytes);
    memcpy(right, next.packs, kBundleBytes);
#pragma unroll
    for (unsigned i = 0; i < kBundleBytes / sizeof(Element); ++i) {
      left[i].value = ::combine(left[i].value, right[i].value);
    }
    memcpy(packs, left, kBundleBytes);
  }

  uint4 packs[kBundlePacks];
};

__device__ inline Address foldThreads() { return Address{gridDim.x} * blockDim.x; }
__device__ inline Address foldThread() { return Address{blockIdx.x} * blockDim.x + threadIdx.x; }

// For aligned, contiguous operands. The first two sources' loads are in flight together.
template <unsigned kCount>
__device__ void foldBundles(const Order& order, Address bytes) {
  const Address stride = foldThreads() * kBundleBytes;
  for (Address at = foldThread() * kBundleBytes; at < bytes; at += kCount * stride) {
    const auto forEach = [&](auto step) {
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) {
        if (at + i * stride < bytes) step(i, at + i * stride);
      }
    };
    Bundle results[kCount] = {};
    Bundle next[kCount] = {};
    const Address first = order.source(0).address;
    forEach([&](unsigned i, Address offset) { results[i].load(first + offset); });
#pragma unroll 1
    for (int source = 1; source < order.sourceCount; ++source) {
      const Address from = order.source(source).address;
      forEach([&](unsigned i, Address offset) { next[i].load(from + offset); });
      forEach([&](unsigned i, Address) { results[i].absorb(next[i]); });
    }
#pragma unroll 1
    for (int target = 0; target < order.targetCount; ++target) {
      const Address to = order.targets[target].address;
      forEach([&](unsigned i, Address offset) { results[i].store(to + offset); });
    }
  }
}

template <class Unit>
__device__ void loadAs(Cell& cell, const char* from) {
  Unit units[(sizeof(Element) + sizeof(Unit) - 1) / sizeof(Unit)];
  for (unsigned i = 0; i < sizeof units / sizeof(Unit); ++i) {
    units[i] = reinterpret_cast<const volatile Unit*>(from)[i];
  }
  memcpy(&cell, units, sizeof(Element));
}

__device__ inline bool isInWords(const char* place) {
  return (reinterpret_cast<Address>(place) | sizeof(Element)) % 4 == 0;
}

// For anything else, from byte `start` on.
__device__ inline void foldElements(const Order& order, Address start) {
  for (Address at = start + foldThread() * sizeof(Element); at < order.bytes;
       at += foldThreads() * sizeof(Element)) {
    Cell result;
#pragma unroll 1
    for (int source = 0; source < order.sourceCount; ++source) {
      const char* const from = order.source(source).at(at);
      Cell next;
      isInWords(from) ? loadAs<unsigned>(next, from) : loadAs<char>(next, from);
      result.value = source == 0 ? next.value : ::combine(result.value, next.value);
    }
#pragma unroll 1
    for (int target = 0; target < order.targetCount; ++target) {
      char* const to = order.targets[target].at(at);
      isInWords(to) ? memcpy(__builtin_assume_aligned(to, 4), &result, sizeof(Element))
                    : memcpy(to, &result, sizeof(Element));
    }
  }
}

extern "C" __global__ void __launch_bounds__(WIGWAG_BLOCK_THREADS, 2)
    wigwagFold(const Order* given) {
  __shared__ Order order;
  for (unsigned i = threadIdx.x; i < sizeof order / sizeof(Address); i += blockDim.x) {
    reinterpret_cast<Address*>(&order)[i] = reinterpret_cast<const Address*>(given)[i];
  }
  __syncthreads();
  if (order.bytes == 0) return;

  const auto isAwkward = [](Operand operand) {
    return operand.layout != nullptr || operand.address % 16 != 0;
  };
  const int own = static_cast<int>(threadIdx.x);
  const bool isRagged =
      __syncthreads_or((own < order.sourceCount && isAwkward(order.source(own))) ||
                       (own < order.targetCount && isAwkward(order.targets[own]))) != 0;
  Address done = 0;
  if constexpr (kBundlePacks <= kPacksInFlight) {
    if (!isRagged) done = order.bytes - order.bytes % kBundleBytes;
    foldBundles<(kPacksInFlight + kBundlePacks - 1) / kBundlePacks>(order, done);
  }
  foldElements(order, done);
}

}  // namespace wigwag::detail::gpu
