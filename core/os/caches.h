#pragma once

#include <cstddef>
#include <cstdint>

namespace wigwag::detail::os {

inline constexpr std::size_t kCacheLine = 64;

// The data caches that a core has to itself, in bytes.
struct CacheSizes {
  std::uint32_t first = 0;   // L1
  std::uint32_t second = 0;  // L2

  friend bool operator==(CacheSizes, CacheSizes) = default;
};

// What the system reports, or common sizes where it reports none.
CacheSizes cacheSizes() noexcept;

// The size of the cache that the cores share, or SIZE_MAX if the system reports none.
std::size_t lastLevelCacheBytes();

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
