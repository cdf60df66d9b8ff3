#pragma once

#include <wigwag/call_label.h>

namespace wigwag::detail {

// The label of a call on the host that stands for a call on GPU arrays. A peer that passes
// host arrays in its place gets a mismatch.
inline constexpr CallLabel kGpuCallLabel{.type = ~std::uint32_t{0}};

// The label of the header that stands for a large tagged message on GPU buffers.
inline constexpr CallLabel kGpuHeaderLabel{.type = kGpuCallLabel.type - 1};

}  // namespace wigwag::detail
