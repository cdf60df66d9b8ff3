#include "core/checksum.h"

#include <isa-l/crc.h>

namespace wigwag::detail {

std::uint32_t checksumOf(std::span<const std::byte> bytes) noexcept {
  auto* const data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  return ~crc32_iscsi(data, static_cast<int>(bytes.size()), ~0U);
}

}  // namespace wigwag::detail
