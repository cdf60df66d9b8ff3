#pragma once

#include <cstddef>
#include <cstdint>

namespace wigwag::detail::resume {

// The longest payload that is copied and has a checksum. The receiver holds a whole one while it
// checks it, and then reduces it from the cache.
inline constexpr std::size_t kMostCopiedBytes = std::size_t{128} << 10;

// Precedes each frame. A position counts the payload bytes of one direction, over all the links
// that have carried them.
struct FrameHeader {
  std::uint64_t position = 0;      // of the payload's first byte
  std::uint64_t acknowledged = 0;  // the position that the sender has received up to
  std::uint32_t bytes = 0;
  std::uint32_t wantsAcknowledgement = 0;
  std::uint32_t payloadChecksum = 0;  // 0 on a link that does not copy, whose device checks it
  std::uint32_t checksum = 0;
};

}  // namespace wigwag::detail::resume
