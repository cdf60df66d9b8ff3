#include "core/crypto/checksum.h"

#include <isa-l/crc.h>

namespace wigwag::detail::crypto {

namespace {

// ISA-L 2.30 returns with the upper halves of the vector registers in use. On Intel's processors,
// the next SSE instruction then takes hundreds of cycles.
#if defined(__x86_64__)
[[gnu::target("avx")]] void zeroUpperHalves() noexcept { __builtin_ia32_vzeroupper(); }
#endif

}  // namespace

std::uint32_t checksumOf(std::span<const std::byte> bytes) noexcept {
  auto* const data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  const std::uint32_t checksum = ~crc32_iscsi(data, static_cast<int>(bytes.size()), ~0U);
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx")) zeroUpperHalves();
#endif
  return checksum;
}

}  // namespace wigwag::detail::crypto
