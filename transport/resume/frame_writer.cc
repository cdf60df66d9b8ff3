#include "transport/resume/frame_writer.h"

#include <algorithm>
#include <utility>

#include "core/crypto/checksum.h"
#include "core/data_path.h"

namespace wigwag::detail::resume {
namespace {

// A slice and its headers. They are still in the cache when the kernel copies them.
constexpr std::size_t kBatchBytes = kSliceBytes + 1024;
constexpr std::size_t kMostBorrowedBytes = std::size_t{1} << 30;
// Acknowledgements mostly ride on the peer's own frames. With this much outstanding, one is asked
// for, early enough to arrive before the buffer is full.
constexpr std::size_t kAskEveryBytes = std::size_t{1} << 20;

}  // namespace

void FrameWriter::restart(const transport::Link& link) noexcept {
  leastBorrowed_ = link.leastZeroCopyBytes();
  frames_.clear();
  frontWritten_ = 0;
  dropAcknowledged();
  framed_ = written_ = asked_ = acknowledged_;
  isBlocked_ = false;
}

void FrameWriter::write(transport::Link& link, const transport::GatherCursor& offered,
                        std::uint64_t received) {
  do {
    if (frames_.empty()) makeFrames(offered, received);
  } while (!frames_.empty() && writeFrames(link, offered));
}

void FrameWriter::makeFrames(const transport::GatherCursor& offered, std::uint64_t received) {
  framed_ = std::max(framed_, acknowledged_);
  const std::uint64_t offeredEnd = taken_ + offered.size();
  std::size_t borrowed = 0;
  if (framed_ == buffer_.end() && framed_ < offeredEnd) {
    transport::GatherCursor rest = offered;
    rest.skip(framed_ - taken_);
    borrowed = copyNext(rest);
  }
  // A copy must not be so long that the link would go on using the buffer's memory.
  const std::size_t longest = leastBorrowed_ ? *leastBorrowed_ - 1 : kMostCopiedBytes;
  for (const std::uint64_t end = std::min(endOfCopies(), framed_ + kBatchBytes); framed_ < end;) {
    transport::Bytes copy = buffer_.at(framed_);
    copy = copy.first(std::min({copy.size(), longest, endOfCopies() - framed_}));
    addFrame(copy, copy.size(), received);
  }
  if (borrowed > 0) addFrame({}, borrowed, received);
  if (!frames_.empty()) return;
  if (offered.size() > 0) isBlocked_ = buffer_.end() < offeredEnd;
  if (owesAcknowledgement_ || mustAsk()) addFrame({}, 0, received);
}

std::size_t FrameWriter::copyNext(transport::GatherCursor rest) {
  std::size_t small = rest.size();
  std::size_t large = 0;
  if (leastBorrowed_) {
    small = 0;
    rest.visitFront(rest.size(), [&](transport::Bytes span) {
      if (large == 0) (span.size() < *leastBorrowed_ ? small : large) += span.size();
    });
  }
  const bool areAllCopied = buffer_.append(rest, std::min(small, kBatchBytes)) == small;
  return areAllCopied ? std::min(large, kMostBorrowedBytes) : 0;
}

bool FrameWriter::mustAsk() const noexcept {
  return (isBlocked_ || isFinished_) && std::max(asked_, acknowledged_) < framed_;
}

void FrameWriter::addFrame(transport::Bytes copy, std::size_t bytes, std::uint64_t received) {
  Frame& frame =
      frames_.emplace_back(Frame{{framed_, received, static_cast<std::uint32_t>(bytes)}, copy});
  resentBytes_ += std::min(framed_ + bytes, mostFramed_) - framed_;
  framed_ += bytes;
  mostFramed_ = std::max(mostFramed_, framed_);
  if (frame.isBorrowed() || mustAsk() ||
      framed_ - std::max(asked_, acknowledged_) >= kAskEveryBytes) {
    frame.header.wantsAcknowledgement = 1;
    asked_ = framed_;
  }
  if (!leastBorrowed_) frame.header.payloadChecksum = crypto::checksumOf(copy);
  frame.header.checksum = crypto::checksumOfHeader(frame.header);
  owesAcknowledgement_ = false;
}

bool FrameWriter::writeFrames(transport::Link& link, const transport::GatherCursor& offered) {
  batch_.clear();
  std::size_t skipped = frontWritten_;
  const auto add = [&](transport::Bytes bytes) {
    const std::size_t done = std::min(skipped, bytes.size());
    skipped -= done;
    if (done < bytes.size()) batch_.push_back(bytes.subspan(done));
  };
  for (const Frame& frame : frames_) {
    add(std::as_bytes(std::span(&frame.header, 1)));
    add(frame.copy);
    if (!frame.isBorrowed()) continue;
    transport::GatherCursor rest = offered;
    rest.skip(std::min<std::uint64_t>(frame.header.position - taken_, rest.size()));
    rest.visitFront(frame.header.bytes, add);
  }
  if (batch_.empty()) return false;

  frontWritten_ += link.send(batch_);
  auto next = frames_.begin();
  for (; next != frames_.end() && frontWritten_ >= sizeof(FrameHeader) + next->header.bytes;
       ++next) {
    frontWritten_ -= sizeof(FrameHeader) + next->header.bytes;
    written_ = next->header.position + next->header.bytes;
    if (!next->copy.empty()) copiesWritten_ = std::max(copiesWritten_, written_);
  }
  frames_.erase(frames_.begin(), next);
  dropAcknowledged();
  return frames_.empty();
}

std::size_t FrameWriter::takeable(bool isEnded) const noexcept {
  std::uint64_t end = std::max({acknowledged_, copiesWritten_, isEnded ? written_ : 0, taken_});
  // After a restart, the peer may acknowledge borrowed bytes that this link has yet to be given.
  if (isBorrowing() && !isEnded) end = std::min(end, frames_.back().header.position);
  return end - taken_;
}

void FrameWriter::acknowledge(std::uint64_t position) {
  if (position <= acknowledged_) return;
  if (position > mostFramed_) throw transport::LinkClosed("it speaks another protocol");
  acknowledged_ = position;
  isBlocked_ = false;
  dropAcknowledged();
}

void FrameWriter::dropAcknowledged() noexcept {
  buffer_.dropUpTo(frames_.empty() ? acknowledged_
                                   : std::min(acknowledged_, frames_.front().header.position));
}

bool FrameWriter::hasBacklog() const noexcept {
  if (!frames_.empty()) {
    const FrameHeader& next = frames_.front().header;
    return !frames_.front().isBorrowed() && next.position + next.bytes <= endOfCopies();
  }
  return owesAcknowledgement_ || mustAsk() || std::max(framed_, acknowledged_) < endOfCopies();
}

}  // namespace wigwag::detail::resume
