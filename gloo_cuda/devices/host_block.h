#pragma once

#include <functional>

#include "gloo_cuda/gpu.h"

namespace wigwag::detail::gpu::devices {

// Does on this thread what block `index` of a kernel of `blocks` does. `beforeAccess`, if given,
// runs before each access to memory that another block or rank can see.
void runBlockOnHost(const KernelLaunch& launch, int index, int blocks,
                    const std::function<void()>& beforeAccess = {});

}  // namespace wigwag::detail::gpu::devices
