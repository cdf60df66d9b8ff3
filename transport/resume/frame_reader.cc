#include "transport/resume/frame_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/crypto/checksum.h"

namespace wigwag::detail::resume {
void FrameReader::restart(const transport::Link& link) noexcept {
  isZeroCopy_ = link.leastZeroCopyBytes().has_value();
  staged_ = {};
  header_.reset();
  left_ = repeated_ = 0;
  meter_.forgetFrame();
}

std::optional<FrameHeader> FrameReader::next(transport::Link& link) {
  if (!checked_.empty() || skipRepeated(link) || left_ > 0) return std::nullopt;
  if (!header_) {
    if (!fill(link, sizeof(FrameHeader))) return std::nullopt;
    FrameHeader header;
    std::memcpy(static_cast<void*>(&header), staged_.data(), sizeof header);
    if (header.checksum != crypto::checksumOfHeader(header))
      throw link.closedBy("a frame failed its checksum");
    if (header.position > received_ || (!isZeroCopy_ && header.bytes > kMostCopiedBytes))
      throw transport::LinkClosed("it speaks another protocol");
    staged_ = staged_.subspan(sizeof header);
    header_ = header;
  }
  const FrameHeader header = *header_;
  const std::size_t repeated = std::min<std::uint64_t>(header.bytes, received_ - header.position);
  if (isZeroCopy_) {
    left_ = header.bytes;
    repeated_ = repeated;
  } else {
    if (!fill(link, header.bytes)) {
      meter_.noteWait(header.bytes - staged_.size());
      return std::nullopt;
    }
    meter_.noteFrameEnd();
    const transport::Bytes payload = staged_.first(header.bytes);
    if (header.payloadChecksum != crypto::checksumOf(payload))
      throw link.closedBy("a frame failed its checksum");
    staged_ = staged_.subspan(header.bytes);
    checked_ = payload.subspan(repeated);
    received_ += checked_.size();
  }
  header_.reset();
  wantsAcknowledgement_ = wantsAcknowledgement_ || header.wantsAcknowledgement != 0;
  return header;
}

// It reads little beyond the next header, since that is moved to the front again.
bool FrameReader::fill(transport::Link& link, std::size_t bytes) {
  std::byte* const front = staging_->bytes.data();
  while (staged_.size() < bytes) {
    if (!staged_.empty() && staged_.data() != front)
      std::memmove(front, staged_.data(), staged_.size());
    staged_ = {front, staged_.size()};
    std::size_t wanted = bytes - staged_.size();
    if (!isZeroCopy_) wanted = std::max(wanted + sizeof(FrameHeader), kReadAheadBytes);
    const std::size_t got = link.receive({front + staged_.size(), wanted});
    if (got == 0) return false;
    bytesStaged_ += got;
    staged_ = {front, staged_.size() + got};
  }
  return true;
}

bool FrameReader::takeAcknowledgementRequest() noexcept {
  return left_ == 0 && std::exchange(wantsAcknowledgement_, false);
}

bool FrameReader::hasUnread() const noexcept {
  return !checked_.empty() || staged_.size() >= (header_ ? header_->bytes : sizeof(FrameHeader));
}

bool FrameReader::skipRepeated(transport::Link& link) {
  while (repeated_ > 0) {
    const std::size_t bytes = std::min(link.peek(repeated_).size(), repeated_);
    if (bytes == 0) return false;
    link.consume(bytes);
    repeated_ -= bytes;
    left_ -= bytes;
  }
  return left_ > 0;
}

transport::Bytes FrameReader::peek(transport::Link& link, std::size_t wanted) {
  if (!checked_.empty() || !skipRepeated(link)) return checked_;
  const transport::Bytes shown = link.peek(std::min(wanted, left_));
  if (shown.empty()) meter_.noteWait(left_);
  return shown.first(std::min(shown.size(), left_));
}

void FrameReader::consume(transport::Link& link, std::size_t bytes) {
  if (!checked_.empty()) {
    checked_ = checked_.subspan(bytes);
  } else if (bytes > 0) {
    link.consume(bytes);
    markReceived(bytes);
  }
}

std::size_t FrameReader::receive(transport::Link& link, std::span<std::byte> target) {
  if (!checked_.empty()) {
    const std::size_t bytes = std::min(target.size(), checked_.size());
    std::memcpy(target.data(), checked_.data(), bytes);
    checked_ = checked_.subspan(bytes);
    return bytes;
  }
  if (!skipRepeated(link)) return 0;
  const std::size_t bytes = link.receive(target.first(std::min(target.size(), left_)));
  bytes > 0 ? markReceived(bytes) : meter_.noteWait(left_);
  return bytes;
}

void FrameReader::markReceived(std::size_t bytes) noexcept {
  left_ -= bytes;
  received_ += bytes;
  if (left_ == 0) meter_.noteFrameEnd();
}

}  // namespace wigwag::detail::resume
