#include "core/os/caches.h"

#include <unistd.h>

#include <algorithm>

namespace wigwag::detail::os {

CacheSizes cacheSizes() noexcept {
  // A virtual machine may report anything, so the answer is held to what processors really have.
  const auto query = [](int name, long usual) {
    const long bytes = sysconf(name);
    return static_cast<std::uint32_t>(bytes > 0 ? std::clamp(bytes, usual / 4, usual * 4) : usual);
  };
  return {query(_SC_LEVEL1_DCACHE_SIZE, 32 << 10), query(_SC_LEVEL2_CACHE_SIZE, 1 << 20)};
}

}  // namespace wigwag::detail::os
