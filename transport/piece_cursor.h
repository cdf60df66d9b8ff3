#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "transport/link.h"

namespace wigwag::detail {

// What is left of several pieces, seen as one run of bytes.
class PieceCursor {
 public:
  explicit PieceCursor(std::span<const Bytes> pieces) : pieces_(pieces) {
    for (const Bytes piece : pieces) size_ += piece.size();
  }

  std::size_t size() const { return size_; }

  // Calls `visit` with the parts of the next `limit` bytes, and returns how many bytes they are.
  template <class Visit>
  std::size_t visitFront(std::size_t limit, const Visit& visit) const {
    const std::size_t bytes = std::min(limit, size_);
    for (std::size_t index = 0, left = bytes; left > 0; ++index) {
      const Bytes piece = pieces_[index].subspan(index == 0 ? offset_ : 0);
      const Bytes part = piece.first(std::min(left, piece.size()));
      if (!part.empty()) visit(part);
      left -= part.size();
    }
    return bytes;
  }

  // Returns how many bytes fitted.
  std::size_t copyFront(std::span<std::byte> target) const {
    std::byte* end = target.data();
    return visitFront(target.size(),
                      [&](Bytes part) { end = std::copy(part.begin(), part.end(), end); });
  }

  // At most `size()` bytes.
  void skip(std::size_t bytes) {
    size_ -= bytes;
    offset_ += bytes;
    while (!pieces_.empty() && offset_ >= pieces_.front().size()) {
      offset_ -= pieces_.front().size();
      pieces_ = pieces_.subspan(1);
    }
  }

 private:
  std::span<const Bytes> pieces_;
  std::size_t offset_ = 0;  // into the first piece
  std::size_t size_ = 0;
};

}  // namespace wigwag::detail
