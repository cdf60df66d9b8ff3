#pragma once

#include <wigwag/buffer.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "algorithms/schedule/geometry.h"

namespace wigwag::detail::call {

// Maps chunks to bytes, which is all that tells an uneven collective from an even one. It is reused
// from call to call, so that it does not allocate.
class Layout {
 public:
  // By `counts` or, if there are none, `count` elements in `chunks` nearly equal parts.
  void assign(Counts counts, std::size_t count, int chunks, std::size_t elementSize) {
    const auto parts = static_cast<std::size_t>(chunks);
    const std::size_t each = count / parts;
    const std::size_t longer = count % parts;
    ends_.resize(parts + 1);
    longest_ = 0;
    for (std::size_t i = 0; i < parts; ++i) {
      const std::size_t bytes =
          (counts.empty() ? each + (i < longer ? 1 : 0) : counts[i]) * elementSize;
      ends_[i + 1] = ends_[i] + bytes;
      longest_ = std::max(longest_, bytes);
    }
  }

  schedule::Extent operator[](int chunk) const {
    const auto index = static_cast<std::size_t>(chunk);
    return {ends_[index], ends_[index + 1] - ends_[index]};
  }

  std::size_t total() const { return ends_.back(); }
  std::size_t longest() const { return longest_; }

 private:
  std::vector<std::size_t> ends_;
  std::size_t longest_ = 0;
};

}  // namespace wigwag::detail::call
