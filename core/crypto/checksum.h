#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

namespace wigwag::detail::crypto {

// The CRC32C of less than 2 GiB.
std::uint32_t checksumOf(std::span<const std::byte> bytes) noexcept;

// For a header whose last member is its own `checksum`: that of all the members before it.
template <class Header>
std::uint32_t checksumOfHeader(const Header& header) noexcept {
  static_assert(std::has_unique_object_representations_v<Header>);
  static_assert(offsetof(Header, checksum) + sizeof header.checksum == sizeof header);
  return checksumOf(std::as_bytes(std::span(&header, 1)).first(offsetof(Header, checksum)));
}

}  // namespace wigwag::detail::crypto
