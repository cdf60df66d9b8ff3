#include "communicator/stream.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cstring>

namespace wigwag::detail {
namespace {

constexpr std::size_t kHeaderBytes = sizeof(MessageHeader);
constexpr std::size_t kMostPieces = 64;
constexpr std::size_t kEarlyBytesKept = 8192;

}  // namespace

std::size_t OutStream::gather(std::vector<Bytes>& pieces, std::size_t limit) const {
  std::size_t total = 0;
  const auto add = [&](Bytes piece) {
    piece = piece.first(std::min(piece.size(), limit - total));
    if (!piece.empty()) pieces.push_back(piece);
    total += piece.size();
  };
  for (const Transfer* transfer = queue_.front();
       transfer != nullptr && total < limit && pieces.size() + 2 <= kMostPieces;
       transfer = transfer->next) {
    const std::size_t ofHeader = std::min(transfer->moved, kHeaderBytes);
    add(std::as_bytes(std::span(&transfer->header, 1)).subspan(ofHeader));
    add(Bytes(transfer->source, transfer->header.bytes).subspan(transfer->moved - ofHeader));
  }
  return total;
}

void OutStream::markSent(std::size_t bytes) {
  sent_ += bytes;
  while (bytes > 0) {
    Transfer& transfer = *queue_.front();
    const std::size_t part = std::min(bytes, transfer.total() - transfer.moved);
    transfer.moved += part;
    bytes -= part;
    if (transfer.moved == transfer.total()) queue_.pop();
  }
}

void InStream::post(Transfer& transfer) {
  queue_.push(transfer);
  owed_ += transfer.total();
  if (early_.empty()) return;
  earlyTaken_ += deliver(Bytes(early_).subspan(earlyTaken_));
  if (earlyTaken_ < early_.size()) return;
  earlyTaken_ = 0;
  early_.clear();
  if (early_.capacity() > kEarlyBytesKept) early_.shrink_to_fit();
}

void InStream::accept(Bytes bytes) {
  bytes = bytes.subspan(deliver(bytes));
  if (bytes.empty()) return;
  try {
    if (early_.size() - earlyTaken_ + bytes.size() > kStreamWindow) {
      throw Error("a peer sent more than its credit allows");
    }
    if (early_.size() + bytes.size() > early_.capacity()) {
      early_.erase(early_.begin(), early_.begin() + static_cast<std::ptrdiff_t>(earlyTaken_));
      earlyTaken_ = 0;
    }
    early_.insert(early_.end(), bytes.begin(), bytes.end());
  } catch (...) {
    error_ = std::current_exception();
  }
}

std::span<std::byte> InStream::directTarget() const {
  const Transfer* transfer = queue_.front();
  if (transfer == nullptr || transfer->reducer != nullptr || transfer->moved < kHeaderBytes ||
      error_) {
    return {};
  }
  return std::span(transfer->target, transfer->header.bytes)
      .subspan(transfer->moved - kHeaderBytes);
}

void InStream::markPlaced(std::size_t bytes) {
  Transfer& transfer = *queue_.front();
  transfer.moved += bytes;
  delivered_ += bytes;
  if (transfer.moved == transfer.total()) queue_.pop();
}

std::size_t InStream::wanted() const {
  const Transfer* transfer = queue_.front();
  if (transfer == nullptr) return kStreamWindow;
  const bool goesDirect = transfer->reducer == nullptr && transfer->moved < kHeaderBytes;
  return (goesDirect ? kHeaderBytes : transfer->total()) - transfer->moved;
}

// Returns how many bytes the posted receives took. It may run on a thread that serves another
// group, so what a user's reduction throws is kept for this stream's owner.
std::size_t InStream::deliver(Bytes bytes) noexcept {
  const std::size_t offered = bytes.size();
  try {
    while (!unexpected_ && !error_) {
      if (bytes.empty() || queue_.front() == nullptr) return offered - bytes.size();
      Transfer& transfer = *queue_.front();
      const bool inHeader = transfer.moved < kHeaderBytes;
      const Bytes part = bytes.first(
          std::min(bytes.size(), (inHeader ? kHeaderBytes : transfer.total()) - transfer.moved));
      if (inHeader) {
        std::memcpy(partial_.data() + transfer.moved, part.data(), part.size());
        if (transfer.moved + part.size() == kHeaderBytes) {
          MessageHeader arrived;
          std::memcpy(static_cast<void*>(&arrived), partial_.data(), kHeaderBytes);
          if (arrived != transfer.header) {
            unexpected_ = arrived;
            break;
          }
        }
      } else if (transfer.reducer != nullptr) {
        reduce(transfer, part);
      } else {
        std::memcpy(transfer.target + (transfer.moved - kHeaderBytes), part.data(), part.size());
      }
      markPlaced(part.size());
      bytes = bytes.subspan(part.size());
    }
  } catch (...) {
    error_ = std::current_exception();
  }
  return offered;
}

void InStream::reduce(Transfer& transfer, Bytes bytes) {
  const std::size_t elementSize = transfer.reducer->elementSize();
  const auto combine = [&](std::size_t offset, const std::byte* arrived, std::size_t count) {
    const std::array<const void*, 2> sources = {transfer.source + offset, arrived};
    transfer.reducer->combine(transfer.target + offset, sources, count, transfer.finishes);
  };
  std::size_t offset = transfer.moved - kHeaderBytes;
  if (const std::size_t begun = offset % elementSize; begun != 0) {
    const std::size_t more = std::min(bytes.size(), elementSize - begun);
    std::memcpy(partial_.data() + begun, bytes.data(), more);
    if (begun + more < elementSize) return;
    combine(offset - begun, partial_.data(), 1);
    offset += more;
    bytes = bytes.subspan(more);
  }
  const std::size_t count = bytes.size() / elementSize;
  if (count > 0) combine(offset, bytes.data(), count);
  const Bytes rest = bytes.subspan(count * elementSize);
  std::ranges::copy(rest, partial_.begin());
}

}  // namespace wigwag::detail
