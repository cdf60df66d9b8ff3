#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/os/machine.h"

namespace wigwag::detail::os {

inline constexpr std::size_t kCacheLine = 64;

// How much of the data caches a rank can count on, in bytes. The defaults are common sizes.
struct CacheSizes {
  std::uint32_t first = 32 << 10;  // its core's L1
  std::uint32_t second = 1 << 20;  // its core's L2
  // Its part of the L3, which the ranks that share it fill together.
  std::size_t thirdShare = SIZE_MAX;

  friend bool operator==(CacheSizes, CacheSizes) = default;
};

// This machine's caches, read once. For a level that hwloc does not report, there is one cache
// of the size that the C library knows, for all cores.
const std::vector<Cache>& cachesOfMachine();

// `ranks` has the cores that each rank of the host may run on, and `own` is one of them. A rank
// that is not bound to one cache counts towards each by the fraction of its cores that are there.
CacheSizes cacheSizesOf(const cpu_set_t& own, std::span<const cpu_set_t> ranks,
                        std::span<const Cache> caches = cachesOfMachine());

// memcpy with non-temporal stores, which write memory without reading it into the caches first.
// memcpy uses them only for one long copy, and so not for a large buffer that is filled in slices.
void copyNonTemporal(std::byte* target, const std::byte* source, std::size_t bytes) noexcept;

// Both only ask for the cache lines, and do not wait for them.
inline void prefetchToRead(const std::byte* start, std::size_t bytes) noexcept {
  for (std::size_t offset = 0; offset < bytes; offset += kCacheLine)
    __builtin_prefetch(start + offset);
}

// This one also takes them out of the other cores' caches.
inline void prefetchToWrite(const std::byte* start, std::size_t bytes) noexcept {
  for (std::size_t offset = 0; offset < bytes; offset += kCacheLine) {
#if defined(__x86_64__)
    // The built-in needs -mprfchw to emit this. A processor without the instruction ignores it.
    asm volatile("prefetchw %0" : : "m"(start[offset]));
#else
    __builtin_prefetch(start + offset, 1);
#endif
  }
}

// Moves cache lines to the cache that the cores share, where another core gets them sooner. A
// processor without the instruction ignores it.
inline void demote([[maybe_unused]] const std::byte* start,
                   [[maybe_unused]] std::size_t bytes) noexcept {
#if defined(__x86_64__)
  for (std::size_t offset = 0; offset < bytes; offset += kCacheLine)
    asm volatile("cldemote %0" : : "m"(start[offset]));
#endif
}

}  // namespace wigwag::detail::os
