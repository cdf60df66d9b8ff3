#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "transport/link.h"
#include "transport/resume/frame.h"
#include "transport/resume/rate_meter.h"

namespace wigwag::detail::resume {

// The receiving half of a ResumableLink. It hands out each byte once, however often it arrives.
//
// A frame is read whole and checked before any of it is handed out. On a link that does not copy,
// the device has checked it, and its payload stays in the link. Whatever takes the link throws what
// that throws, and LinkClosed for a frame that is damaged.
class FrameReader {
 public:
  FrameReader() : staging_(std::make_unique_for_overwrite<Staging>()) {}

  // Forgets the frame that was arriving. What has been checked stays.
  void restart(const transport::Link& link) noexcept;

  // The position up to which the peer need not send again.
  std::uint64_t received() const noexcept { return received_; }

  // Grows whenever `next` takes bytes from the link.
  std::uint64_t bytesStaged() const noexcept { return bytesStaged_; }

  ReceiveRate rate() const { return meter_.rate(); }

  // Starts on the next frame, if the last is used up and that one has arrived.
  std::optional<FrameHeader> next(transport::Link& link);
  // True once for each frame that wants an acknowledgement, when all of it has been received.
  bool takeAcknowledgementRequest() noexcept;

  // The rest of the present frame, if that was checked here.
  transport::Bytes checked() const noexcept { return checked_; }
  // Whether there is something to take that polling the link would not tell of.
  bool hasUnread() const noexcept;

  // The rest of the present frame, as for a Link.
  transport::Bytes peek(transport::Link& link, std::size_t wanted);
  void consume(transport::Link& link, std::size_t bytes);
  std::size_t receive(transport::Link& link, std::span<std::byte> target);

 private:
  // Enough for a small frame in one system call, and so much that a TcpLink reads straight into it.
  static constexpr std::size_t kReadAheadBytes = std::size_t{20} << 10;

  // Its pages are touched only as needed.
  struct alignas(64) Staging {
    std::array<std::byte, 2 * sizeof(FrameHeader) + kMostCopiedBytes + kReadAheadBytes> bytes;
  };

  // Whether that many bytes are staged.
  bool fill(transport::Link& link, std::size_t bytes);
  // Whether the next byte in the link is a new one of the present frame.
  bool skipRepeated(transport::Link& link);
  void markReceived(std::size_t bytes) noexcept;

  std::unique_ptr<Staging> staging_;
  std::span<std::byte> staged_;        // read from the link, and not yet checked
  std::optional<FrameHeader> header_;  // of the frame whose payload is being staged
  transport::Bytes checked_;
  std::uint64_t received_ = 0;
  std::uint64_t bytesStaged_ = 0;
  bool wantsAcknowledgement_ = false;
  RateMeter meter_;

  // For a link that does not copy: the bytes of the present frame that are still in the link, and
  // how many of those have been received before.
  bool isZeroCopy_ = false;
  std::size_t left_ = 0;
  std::size_t repeated_ = 0;
};

}  // namespace wigwag::detail::resume
