#pragma once

// The labels that Wigwag gives to its own calls. A framework's labels count up from 0.

#include <wigwag/call_label.h>

namespace wigwag::detail {

// A call on the host that stands for a call on GPU arrays. A peer that passes host arrays in its
// place gets a mismatch.
inline constexpr CallLabel kGpuCallLabel{.type = ~std::uint32_t{0}};

// The allgathers that make up an allreduce of sparse tensors. Errors name that.
inline constexpr CallLabel kSparseCallLabel{.type = ~std::uint32_t{1}};

// The header, the chunks and the reply that make up a large tagged message on GPU buffers.
inline constexpr CallLabel kGpuHeaderLabel{.type = ~std::uint32_t{2}};

}  // namespace wigwag::detail
