#include "core/os/caches.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace wigwag::detail::os {
namespace {

// On AMD's processors, sysconf adds up the L3 caches of a socket.
std::vector<Cache> addUnreportedLevels(std::vector<Cache> caches) {
  Cache cache;
  std::memset(&cache.cores, 0xff, sizeof cache.cores);
  for (const int name : {_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE}) {
    if (std::ranges::count(caches, ++cache.level, &Cache::level) > 0) continue;
    cache.bytes = static_cast<std::size_t>(std::max(0L, sysconf(name)));
    if (cache.bytes > 0) caches.push_back(cache);
  }
  return caches;
}

double fractionAt(const Cache& cache, const cpu_set_t& cores) {
  return static_cast<double>(countCommonCores(cache.cores, cores)) / std::max(1, CPU_COUNT(&cores));
}

}  // namespace

const std::vector<Cache>& cachesOfMachine() {
  // Never destroyed, since a thread may form a group while the process exits.
  static const auto* const kCaches = new std::vector(addUnreportedLevels(findCaches()));
  return *kCaches;
}

CacheSizes cacheSizesOf(const cpu_set_t& own, std::span<const cpu_set_t> ranks,
                        std::span<const Cache> caches) {
  // Where the rank's cores are of several kinds, the smallest cache counts.
  std::map<unsigned, std::size_t> least;
  for (const Cache& cache : caches) {
    if (countCommonCores(cache.cores, own) == 0) continue;
    double sharers = 0;
    if (cache.level == 3) {
      for (const cpu_set_t& cores : ranks) sharers += fractionAt(cache, cores);
    }
    const auto bytes =
        static_cast<std::size_t>(static_cast<double>(cache.bytes) / std::max(1.0, sharers));
    std::size_t& known = least.try_emplace(cache.level, bytes).first->second;
    known = std::min(known, bytes);
  }
  const auto plausible = [](std::size_t bytes) {
    return static_cast<std::uint32_t>(std::clamp<std::size_t>(bytes, 16 << 10, 16 << 20));
  };
  CacheSizes sizes;
  if (least.contains(1)) sizes.first = plausible(least[1]);
  if (least.contains(2)) sizes.second = plausible(least[2]);
  if (least.contains(3)) sizes.thirdShare = least[3];
  return sizes;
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
