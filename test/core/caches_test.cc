#include "core/os/caches.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

namespace wigwag::detail::os {
namespace {

TEST(Caches, ANonTemporalCopyWritesExactlyItsBytesAtAnyAlignment) {
  alignas(kCacheLine) std::array<std::byte, 8 * kCacheLine> source{};
  for (std::size_t index = 0; index < source.size(); ++index)
    source[index] = static_cast<std::byte>(1 + index % 251);
  for (std::size_t start = 0; start <= kCacheLine; ++start) {
    for (std::size_t bytes = 0; bytes <= 4 * kCacheLine; ++bytes) {
      alignas(kCacheLine) std::array<std::byte, source.size()> target{};
      std::array<std::byte, source.size()> expected{};
      std::copy_n(&source[bytes % 17], bytes, &expected[start]);
      copyNonTemporal(&target[start], &source[bytes % 17], bytes);
      ASSERT_TRUE(target == expected) << bytes << " bytes at " << start;
    }
  }
}

}  // namespace
}  // namespace wigwag::detail::os
