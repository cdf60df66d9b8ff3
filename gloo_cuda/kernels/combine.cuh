#pragma once

// The reduction loops: fast ones for the sums that training spends its time in, and a compact one
// for everything else. All take the sources in order, and round once.

#include <cstddef>
#include <cstring>

#include "gloo_cuda/kernels/formats.cuh"
#include "gloo_cuda/kernels/packs.cuh"
#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu::kernels {

// The buffers of one pass, in shared memory.
struct Operands {
  // Those that are too many to be listed go on at the spacing of the first two.
  __device__ const std::byte* source(int index) const {
    if (index < protocol::kMaxSources) return sources[index];
    return sources[0] + index * (sources[1] - sources[0]);
  }

  const std::byte* sources[protocol::kMaxSources];
  std::byte* targets[protocol::kMaxSources];
};

struct Arithmetic {
  int sources;
  int targets;
  DataType type;
  ReduceOp op;     // one that `fold` knows
  double divisor;  // 1 for none
  double factor;   // likewise
};

template <class Format>
inline constexpr int kPerPack = kPackBytes / sizeof(typename Format::Stored);

template <class Format>
__device__ __forceinline__ void widenPack(Pack pack, typename Format::Value* values) {
  typename Format::Stored stored[kPerPack<Format>];
  memcpy(stored, &pack, kPackBytes);
#pragma unroll
  for (int i = 0; i < kPerPack<Format>; ++i) values[i] = Format::widen(stored[i]);
}

template <class Format>
__device__ __forceinline__ Pack narrowPack(const typename Format::Value* values) {
  typename Format::Stored stored[kPerPack<Format>];
#pragma unroll
  for (int i = 0; i < kPerPack<Format>; ++i) stored[i] = Format::narrow(values[i]);
  Pack pack;
  memcpy(&pack, stored, kPackBytes);
  return pack;
}

// For aligned buffers of whole packs. Two sources' loads are in flight at a time.
template <class Format, int kPacks>
__device__ __forceinline__ void sumPacks(const Operands& buffers, const Arithmetic& how,
                                         std::size_t bytes) {
  constexpr int kCount = kPerPack<Format>;
  const std::size_t stride = threadsInGrid() * kPackBytes;
  const auto factor = static_cast<float>(how.factor);
#pragma unroll 1
  for (std::size_t at = threadInGrid() * kPackBytes; at < bytes; at += kPacks * stride) {
    const auto load = [&](int source, Pack(&packs)[kPacks]) {
      const std::byte* const from = buffers.sources[source] + at;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (at + i * stride < bytes) packs[i] = loadAligned(from + i * stride);
      }
    };
    Pack first[kPacks] = {};
    Pack next[kPacks] = {};
    load(0, first);
    if (how.sources > 1) load(1, next);
    float sums[kPacks][kCount];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) widenPack<Format>(first[i], sums[i]);
#pragma unroll 1
    for (int source = 1; source < how.sources; ++source) {
      if (source + 1 < how.sources) load(source + 1, first);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        float values[kCount];
        widenPack<Format>(next[i], values);
        fold(sums[i], values, ReduceOp::kSum, false);
        next[i] = first[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
#pragma unroll
      for (float& sum : sums[i]) sum *= factor;
      first[i] = narrowPack<Format>(sums[i]);
    }
#pragma unroll 1
    for (int target = 0; target < how.targets; ++target) {
      std::byte* const to = buffers.targets[target] + at;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (at + i * stride < bytes) storeAligned(to + i * stride, first[i]);
      }
    }
  }
}

template <class Format, int kPacks = 4>
__device__ __forceinline__ void sumAligned(const Operands& buffers, const Arithmetic& how,
                                           std::size_t bytes) {
  using Stored = typename Format::Stored;
  sumPacks<Format, kPacks>(buffers, how, bytes - bytes % kPackBytes);
  const std::size_t at = placeInTail<Stored>(bytes);
  if (at >= bytes) return;
  float sum = Format::widen(loadUnit<Stored>(buffers.sources[0] + at));
#pragma unroll 1
  for (int source = 1; source < how.sources; ++source) {
    sum += Format::widen(loadUnit<Stored>(buffers.sources[source] + at));
  }
#pragma unroll 1
  for (int target = 0; target < how.targets; ++target) {
    *reinterpret_cast<Stored*>(buffers.targets[target] + at) =
        Format::narrow(sum * static_cast<float>(how.factor));
  }
}

// For buffers of which some are strided. Each element is a unit.
template <class Format>
__device__ __noinline__ void sumUnits(const Operands& buffers, Arithmetic how, std::size_t bytes) {
  using Stored = typename Format::Stored;
  using Units = SpacedUnits<Stored, kUnitsInFlight>;
  const std::size_t step = threadsInGrid() * sizeof(Stored);
#pragma unroll 1
  for (std::size_t at = threadInGrid() * sizeof(Stored); at < bytes; at += kUnitsInFlight * step) {
    Stored units[kUnitsInFlight];
    float sums[kUnitsInFlight] = {};
#pragma unroll 1
    for (int source = 0; source < how.sources; ++source) {
      Units(buffers.sources[source], at, step, bytes).load(units);
#pragma unroll
      for (int i = 0; i < kUnitsInFlight; ++i)
        sums[i] = source == 0 ? Format::widen(units[i]) : sums[i] + Format::widen(units[i]);
    }
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i)
      units[i] = Format::narrow(sums[i] * static_cast<float>(how.factor));
#pragma unroll 1
    for (int target = 0; target < how.targets; ++target)
      Units(buffers.targets[target], at, step, bytes).store(units);
  }
}

// The values of one pack of any type, in registers, so that all types share one loop.
class Lanes {
 public:
  Lanes() = default;

  __device__ __forceinline__ Lanes(DataType type, Pack pack) {
    withFormat(type, [&]<class Format>(Format) {
      typename Format::Value values[kPerPack<Format>];
      widenPack<Format>(pack, values);
      memcpy(words_, values, sizeof values);
    });
  }

  __device__ __forceinline__ void absorb(const Lanes& next, const Arithmetic& how) {
    change(how.type, [&]<class T, int kCount>(T(&values)[kCount]) {
      T others[kCount];
      memcpy(others, next.words_, sizeof others);
      fold(values, others, how.op, isComplex(how.type));
    });
  }

  __device__ __forceinline__ Pack finish(const Arithmetic& how) {
    if (how.divisor != 1 || how.factor != 1) {
      change(how.type, [&]<class T, int kCount>(T(&values)[kCount]) { scale(values, how); });
    }
    Pack pack;
    withFormat(how.type, [&]<class Format>(Format) {
      typename Format::Value values[kPerPack<Format>];
      memcpy(values, words_, sizeof values);
      pack = narrowPack<Format>(values);
    });
    return pack;
  }

 private:
  template <class Change>
  __device__ __forceinline__ void change(DataType type, Change apply) {
    withValueType(type, [&]<class T>(T) {
      T values[std::is_same_v<T, int> || std::is_same_v<T, float> ? kPackBytes
                                                                  : kPackBytes / sizeof(T)];
      memcpy(values, words_, sizeof values);
      apply(values);
      memcpy(words_, values, sizeof values);
    });
  }

  // A division takes many instructions, so the loop has only one, and rotates the values past it.
  template <class T, int kCount>
  __device__ __forceinline__ static void scale(T (&values)[kCount], const Arithmetic& how) {
#pragma unroll 1
    for (int turn = 0; turn < kCount; ++turn) {
      T value = values[0];
      if constexpr (std::is_same_v<T, int>) value = wrapped(value, how.type);
      if constexpr (std::is_floating_point_v<T>) value *= static_cast<T>(how.factor);
#pragma unroll
      for (int i = 1; i < kCount; ++i) values[i - 1] = values[i];
      values[kCount - 1] = value / static_cast<T>(how.divisor);
    }
  }

  __device__ __forceinline__ static int wrapped(int sum, DataType type) {
    if (type == DataType::kInt8) return static_cast<std::int8_t>(sum);
    if (type == DataType::kUInt8) return static_cast<std::uint8_t>(sum);
    if (type == DataType::kInt16) return static_cast<std::int16_t>(sum);
    return type == DataType::kUInt16 ? static_cast<std::uint16_t>(sum) : sum;
  }

  unsigned words_[kPackBytes] = {};
};

// A source is loaded one iteration before it is used.
__device__ __forceinline__ void combineAnyPacks(const Operands& buffers, const Arithmetic& how,
                                                std::size_t bytes) {
#pragma unroll 1
  for (std::size_t at = threadInGrid() * kPackBytes; at < bytes;
       at += threadsInGrid() * kPackBytes) {
    Lanes result;
    Pack ahead{};
#pragma unroll 1
    for (int source = 0; source <= how.sources; ++source) {
      const Pack pack = ahead;
      if (source < how.sources) ahead = loadPack(buffers.source(source), at, bytes);
      if (source == 0) continue;
      const Lanes next(how.type, pack);
      source == 1 ? void(result = next) : result.absorb(next, how);
    }
    const Pack pack = result.finish(how);
#pragma unroll 1
    for (int target = 0; target < how.targets; ++target) {
      storePack(buffers.targets[target], at, bytes, pack);
    }
  }
}

template <class Visit>
__device__ __forceinline__ void forEachBuffer(const Operands& buffers, const Arithmetic& how,
                                              Visit visit) {
#pragma unroll 1
  for (int i = 0; i < how.sources; ++i) visit(buffers.sources[i]);
#pragma unroll 1
  for (int i = 0; i < how.targets; ++i) visit(buffers.targets[i]);
}

inline __device__ __noinline__ void combinePacks(const Operands& buffers, Arithmetic how,
                                                 std::size_t bytes) {
  if (how.sources <= protocol::kMaxSources && how.op == ReduceOp::kSum && how.divisor == 1) {
    unsigned misalignment = 0;
    bool isAnyStrided = false;
    forEachBuffer(buffers, how, [&](const std::byte* buffer) {
      misalignment |= misalignmentOf(buffer);
      isAnyStrided |= protocol::isStrided(buffer);
    });
    if (misalignment == 0) {
      if (how.type == DataType::kFloat32) return sumAligned<Native<float>>(buffers, how, bytes);
      if (how.type == DataType::kBFloat16) return sumAligned<BrainFloat>(buffers, how, bytes);
      if (how.type == DataType::kFloat16) return sumAligned<Half>(buffers, how, bytes);
    } else if (prefersUnits(isAnyStrided)) {
      unsigned grain = 0;
      forEachBuffer(buffers, how, [&](const std::byte* buffer) { grain |= grainOf(buffer); });
      if (how.type == DataType::kFloat32 && grain % 4 == 0)
        return sumUnits<Native<float>>(buffers, how, bytes);
      if (how.type == DataType::kBFloat16 && grain % 2 == 0)
        return sumUnits<BrainFloat>(buffers, how, bytes);
      if (how.type == DataType::kFloat16 && grain % 2 == 0)
        return sumUnits<Half>(buffers, how, bytes);
    }
  }
  combineAnyPacks(buffers, how, bytes);
}

}  // namespace wigwag::detail::gpu::kernels
