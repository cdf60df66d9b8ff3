#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "transport/link.h"

namespace wigwag::detail::transport {

// What is left of several buffers, seen as one run of bytes.
class GatherCursor {
 public:
  explicit GatherCursor(std::span<const Bytes> buffers) : buffers_(buffers) {
    for (const Bytes buffer : buffers) size_ += buffer.size();
  }

  std::size_t size() const { return size_; }

  // Calls `visit` with the spans that hold the next `limit` bytes, and returns how many bytes they
  // are.
  template <class Visit>
  std::size_t visitFront(std::size_t limit, const Visit& visit) const {
    const std::size_t bytes = std::min(limit, size_);
    for (std::size_t index = 0, left = bytes; left > 0; ++index) {
      const Bytes buffer = buffers_[index].subspan(index == 0 ? offset_ : 0);
      const Bytes span = buffer.first(std::min(left, buffer.size()));
      if (!span.empty()) visit(span);
      left -= span.size();
    }
    return bytes;
  }

  // Returns how many bytes fitted.
  std::size_t copyFront(std::span<std::byte> target) const {
    std::byte* end = target.data();
    return visitFront(target.size(),
                      [&](Bytes span) { end = std::copy(span.begin(), span.end(), end); });
  }

  // At most `size()` bytes.
  void skip(std::size_t bytes) {
    size_ -= bytes;
    offset_ += bytes;
    while (!buffers_.empty() && offset_ >= buffers_.front().size()) {
      offset_ -= buffers_.front().size();
      buffers_ = buffers_.subspan(1);
    }
  }

 private:
  std::span<const Bytes> buffers_;
  std::size_t offset_ = 0;  // into the first buffer
  std::size_t size_ = 0;
};

}  // namespace wigwag::detail::transport
