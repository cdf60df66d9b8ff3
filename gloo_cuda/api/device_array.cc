#include "gloo_cuda/api/device_array.h"

#include <bit>

#include "communicator/call/call.h"

namespace wigwag::detail::gpu::api {

DeviceArray::DeviceArray(const ConstArrayDescriptor& descriptor, Access access,
                         std::string_view where, int rank, const protocol::Addresses& at) {
  const StridedArray array(descriptor, access, where, rank);
  view_ = array.asBuffer();
  call::checkBuffer(where, rank, "array", view_);  // so an offset fits kOffsetBits
  if (view_.count() == 0) return;

  protocol::StridedLayout layout{};
  layout.base = static_cast<char*>(view_.data());
  layout.runBytes = array.runBytes();
  layout.runReciprocal = protocol::StridedLayout::reciprocalOf(layout.runBytes);
  auto lowest = reinterpret_cast<Word>(layout.base);
  Word highest = lowest + layout.runBytes - 1;
  Word misalignments = lowest | layout.runBytes | sizeof(Word);
  for (const auto [extent, stride] : array.dimensions()) {
    layout.axes[layout.axisCount++] = {extent, stride,
                                       protocol::StridedLayout::reciprocalOf(extent)};
    (stride < 0 ? lowest : highest) += (extent - 1) * static_cast<Word>(stride);
    misalignments |= static_cast<Word>(stride);
  }
  ends_ = {std::bit_cast<std::byte*>(lowest), std::bit_cast<std::byte*>(highest)};
  if (array.isContiguous()) return;

  layout.grain = 1U << std::countr_zero(misalignments);
  layout_ = std::bit_cast<decltype(layout_)>(layout);
  layoutWords_ = layout_.size();
  const Word tagged = protocol::kStridedBit | static_cast<Word>(at.self) << protocol::kOffsetBits;
  view_ = {std::bit_cast<void*>(tagged), view_.count(), view_.type(), view_.elementSize()};
}

}  // namespace wigwag::detail::gpu::api
