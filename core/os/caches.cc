#include "core/os/caches.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace wigwag::detail::os {

CacheSizes cacheSizes() noexcept {
  // A virtual machine may report anything, so the answer is held to what processors really have.
  const auto query = [](int name, long usual) {
    const long bytes = sysconf(name);
    return static_cast<std::uint32_t>(bytes > 0 ? std::clamp(bytes, usual / 4, usual * 4) : usual);
  };
  return {query(_SC_LEVEL1_DCACHE_SIZE, 32 << 10), query(_SC_LEVEL2_CACHE_SIZE, 1 << 20)};
}

// On AMD's processors, sysconf adds up the caches of the whole socket, of which a core uses one.
std::size_t lastLevelCacheBytes() {
  static const std::size_t kBytes = [] {
    std::size_t kibibytes = 0;
    std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
    return kibibytes > 0 ? kibibytes << 10 : SIZE_MAX;
  }();
  return kBytes;
}

void copyNonTemporal(std::byte* target, const std::byte* source, std::size_t bytes) noexcept {
  std::size_t at = 0;
#if defined(__x86_64__)
  // Only whole lines, since memory takes a part of one much more slowly.
  at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(target) % kCacheLine);
  std::memcpy(target, source, at);
  for (; at + kCacheLine <= bytes; at += kCacheLine) {
    const auto* from = reinterpret_cast<const __m128i*>(source + at);
    auto* to = reinterpret_cast<__m128i*>(target + at);
    for (std::size_t part = 0; part < kCacheLine / sizeof(__m128i); ++part)
      _mm_stream_si128(to + part, _mm_loadu_si128(from + part));
  }
  _mm_sfence();  // a release store does not order these
#endif
  std::memcpy(target + at, source + at, bytes - at);
}

}  // namespace wigwag::detail::os
