#pragma once

// The kernel of a user's reduction. NVRTC compiles it, after the source that defines `combine`.

#include "gloo_cuda/protocol/reduce_task.h"

namespace wigwag::detail::gpu::kernels {

using protocol::Address;
using protocol::ReduceTask;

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
inline constexpr unsigned kGroupPacks = sizeof(Element) / (kLowestBit < 16 ? kLowestBit : 16);
inline constexpr unsigned kGroupBytes = 16 * kGroupPacks;
inline constexpr unsigned kPacksInFlight = 4;

struct PackGroup {
  // Volatile, so that no cache keeps what a peer wrote to a slot two rounds ago.
  __device__ void load(Address from) {
#pragma unroll
    for (unsigned i = 0; i < kGroupPacks; ++i) {
      asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(packs[i].x), "=r"(packs[i].y), "=r"(packs[i].z), "=r"(packs[i].w)
                   : "l"(from + 16 * i));
    }
  }

  __device__ void store(Address to) const {
#pragma unroll
    for (unsigned i = 0; i < kGroupPacks; ++i) __stwb(reinterpret_cast<uint4*>(to) + i, packs[i]);
  }

  __device__ void absorb(const PackGroup& next) {
    Cell left[kGroupBytes / sizeof(Element)];
    Cell right[kGroupBytes / sizeof(Element)];
    memcpy(left, packs, kGroupBytes);
    memcpy(right, next.packs, kGroupBytes);
#pragma unroll
    for (unsigned i = 0; i < kGroupBytes / sizeof(Element); ++i) {
      left[i].value = ::combine(left[i].value, right[i].value);
    }
    memcpy(packs, left, kGroupBytes);
  }

  uint4 packs[kGroupPacks];
};

__device__ inline Address foldThreads() { return Address{gridDim.x} * blockDim.x; }
__device__ inline Address foldThread() { return Address{blockIdx.x} * blockDim.x + threadIdx.x; }

// For aligned, contiguous operands. The first two sources' loads are in flight together.
template <unsigned kCount>
__device__ void foldPackGroups(const ReduceTask& task, Address bytes) {
  const Address stride = foldThreads() * kGroupBytes;
  for (Address at = foldThread() * kGroupBytes; at < bytes; at += kCount * stride) {
    const auto forEach = [&](auto step) {
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) {
        if (at + i * stride < bytes) step(i, at + i * stride);
      }
    };
    PackGroup results[kCount] = {};
    PackGroup next[kCount] = {};
    const Address first = task.source(0).address;
    forEach([&](unsigned i, Address offset) { results[i].load(first + offset); });
#pragma unroll 1
    for (int source = 1; source < task.sourceCount; ++source) {
      const Address from = task.source(source).address;
      forEach([&](unsigned i, Address offset) { next[i].load(from + offset); });
      forEach([&](unsigned i, Address) { results[i].absorb(next[i]); });
    }
#pragma unroll 1
    for (int target = 0; target < task.targetCount; ++target) {
      const Address to = task.targets[target].address;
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
__device__ inline void foldElements(const ReduceTask& task, Address start) {
  for (Address at = start + foldThread() * sizeof(Element); at < task.bytes;
       at += foldThreads() * sizeof(Element)) {
    Cell result;
#pragma unroll 1
    for (int source = 0; source < task.sourceCount; ++source) {
      const char* const from = task.source(source).at(at);
      Cell next;
      isInWords(from) ? loadAs<unsigned>(next, from) : loadAs<char>(next, from);
      result.value = source == 0 ? next.value : ::combine(result.value, next.value);
    }
#pragma unroll 1
    for (int target = 0; target < task.targetCount; ++target) {
      char* const to = task.targets[target].at(at);
      isInWords(to) ? memcpy(__builtin_assume_aligned(to, 4), &result, sizeof(Element))
                    : memcpy(to, &result, sizeof(Element));
    }
  }
}

__device__ inline void foldTask(const ReduceTask& task) {
  const auto isUnaligned = [](protocol::Operand operand) {
    return operand.layout != nullptr || operand.address % 16 != 0;
  };
  const int own = static_cast<int>(threadIdx.x);
  const bool isRagged =
      __syncthreads_or((own < task.sourceCount && isUnaligned(task.source(own))) ||
                       (own < task.targetCount && isUnaligned(task.targets[own]))) != 0;
  Address done = 0;
  if constexpr (kGroupPacks <= kPacksInFlight) {
    if (!isRagged) done = task.bytes - task.bytes % kGroupBytes;
    foldPackGroups<(kPacksInFlight + kGroupPacks - 1) / kGroupPacks>(task, done);
  }
  foldElements(task, done);
}

__device__ inline void endPlan(ReduceTask& task, const ReduceTask::PlanEnd& end) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  task.bytes = 0;
  task.end.running = nullptr;
  *end.running = *end.owner = 0;
  if (end.ticket == 0) return;
  __threadfence();  // a call on another stream may start as soon as it sees the ticket
  *static_cast<volatile Address*>(end.ticketWord) = end.ticket;
}

extern "C" __global__ void __launch_bounds__(WIGWAG_BLOCK_THREADS, 2)
    wigwagFold(ReduceTask* given) {
  __shared__ ReduceTask task;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");  // it may have started early
#endif
  for (unsigned i = threadIdx.x; i < sizeof task / sizeof(Address); i += blockDim.x) {
    reinterpret_cast<Address*>(&task)[i] = reinterpret_cast<const Address*>(given)[i];
  }
  __syncthreads();
  if (task.bytes != 0) foldTask(task);
  if (task.end.running != nullptr) endPlan(*given, task.end);
}

}  // namespace wigwag::detail::gpu::kernels
