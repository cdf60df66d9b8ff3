#pragma once

#include <wigwag/array.h>
#include <wigwag/buffer.h>

#include <array>
#include <span>
#include <string_view>

#include "core/strided_array.h"
#include "gloo_cuda/gpu.h"

namespace wigwag::detail::gpu::api {

// A descriptor, checked and turned into what the protocol takes: see protocol/strided.h.
class DeviceArray {
 public:
  // Throws ArgumentError. `where` begins the message.
  DeviceArray(const ConstArrayDescriptor& descriptor, Access access, std::string_view where,
              int rank, const protocol::Addresses& at);

  // Its elements in a row, at a tagged address unless they are contiguous.
  Buffer view() const { return view_; }

  // What the table must hold while the view is in use. Empty if the array is contiguous.
  std::span<const Word> layout() const { return std::span(layout_).first(layoutWords_); }

  // The lowest and the highest of its bytes, if it has any.
  std::span<const std::byte* const> ends() const {
    return std::span(ends_).first(view_.count() > 0 ? 2 : 0);
  }

 private:
  Buffer view_;
  std::array<Word, sizeof(protocol::StridedLayout) / sizeof(Word)> layout_{};
  std::size_t layoutWords_ = 0;
  std::array<const std::byte*, 2> ends_{};
};

}  // namespace wigwag::detail::gpu::api
