#pragma once

#include <functional>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu {

// Does on this thread what block `index` of a kernel of `blocks` does. `beforeAccess`, if given,
// runs before each access to memory that another block or rank can see.
void runBlockOnHost(const Launch& launch, int index, int blocks,
                    const std::function<void()>& beforeAccess = {});

}  // namespace wigwag::detail::gpu
