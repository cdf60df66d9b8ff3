#pragma once

#include <wigwag/call_label.h>

namespace wigwag::detail {

// The label of the allgathers that make up an allreduce of sparse tensors. Errors name that.
inline constexpr CallLabel kSparseCallLabel{.type = ~std::uint32_t{1}};

}  // namespace wigwag::detail
