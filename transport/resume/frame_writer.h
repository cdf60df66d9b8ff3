#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "transport/gather_cursor.h"
#include "transport/link.h"
#include "transport/resume/frame.h"
#include "transport/resume/resend_buffer.h"

namespace wigwag::detail::resume {

// The sending half of a ResumableLink. It can send again every byte that is not acknowledged.
//
// Most bytes are copied into a ResendBuffer, and count as taken from the user once they have been
// written. On a link that does not copy, a large buffer is *borrowed* instead: it counts as taken
// only once it is acknowledged, so until then the user keeps offering it.
class FrameWriter {
 public:
  explicit FrameWriter(ResendPool& pool) : buffer_(pool) {}

  // Starts again from the last acknowledgement, on a new link.
  void restart(const transport::Link& link) noexcept;

  // Writes until the link is full or there is nothing more. `offered` are the user's bytes from the
  // first that is not taken, and `received` is the position to acknowledge. Throws what the link
  // throws.
  void write(transport::Link& link, const transport::GatherCursor& offered, std::uint64_t received);

  // The user's bytes that can count as taken now. Once the link `isEnded`, no acknowledgement is
  // waited for, and a borrowed frame is not finished.
  std::size_t takeable(bool isEnded) const noexcept;
  void markTaken(std::size_t bytes) noexcept { taken_ += bytes; }

  // Throws LinkClosed for a position that was never sent.
  void acknowledge(std::uint64_t position);
  // Has the next `write` send a frame even if it has no bytes.
  void oweAcknowledgement() noexcept { owesAcknowledgement_ = true; }
  // Nothing more is written than has been taken, and the peer is asked to acknowledge that.
  void finish() noexcept { isFinished_ = true; }

  // Whether the user's bytes cannot move until the peer acknowledges some.
  bool isBlocked() const noexcept { return isBlocked_; }
  // Whether the link may be using the user's memory.
  bool isBorrowing() const noexcept { return !frames_.empty() && frames_.back().isBorrowed(); }
  // Whether there is something to write that needs none of the user's bytes.
  bool hasBacklog() const noexcept;

  std::uint64_t taken() const noexcept { return taken_; }
  std::uint64_t written() const noexcept { return written_; }  // on the present link
  std::uint64_t acknowledged() const noexcept { return acknowledged_; }
  std::uint64_t resentBytes() const noexcept { return resentBytes_; }

 private:
  struct Frame {
    FrameHeader header;
    transport::Bytes copy;  // empty if the payload is borrowed

    bool isBorrowed() const noexcept { return copy.size() < header.bytes; }
  };

  void makeFrames(const transport::GatherCursor& offered, std::uint64_t received);
  // Copies the next of the user's bytes, and returns how many can be borrowed after those.
  std::size_t copyNext(transport::GatherCursor rest);
  void addFrame(transport::Bytes copy, std::size_t bytes, std::uint64_t received);
  // Whether the link took them all.
  bool writeFrames(transport::Link& link, const transport::GatherCursor& offered);
  void dropAcknowledged() noexcept;
  bool mustAsk() const noexcept;
  std::uint64_t endOfCopies() const noexcept { return isFinished_ ? taken_ : buffer_.end(); }

  ResendBuffer buffer_;
  std::optional<std::size_t> leastBorrowed_;
  std::vector<Frame> frames_;     // not yet written whole. Only the last may be borrowed.
  std::size_t frontWritten_ = 0;  // of the first, with its header
  std::vector<transport::Bytes> batch_;

  // Positions.
  std::uint64_t taken_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t framed_ = 0;         // on the present link
  std::uint64_t written_ = 0;        // likewise
  std::uint64_t asked_ = 0;          // likewise: the end of the last frame that wanted an answer
  std::uint64_t mostFramed_ = 0;     // on any link
  std::uint64_t copiesWritten_ = 0;  // likewise

  std::uint64_t resentBytes_ = 0;
  bool owesAcknowledgement_ = false;
  bool isFinished_ = false;
  bool isBlocked_ = false;
};

}  // namespace wigwag::detail::resume
