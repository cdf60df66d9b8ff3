#pragma once

// Copying and reducing on the host, for operands that may be strided. Each works on `range` of
// their bytes.

#include "algorithms/schedule/geometry.h"
#include "core/reduce/reducer.h"
#include "gloo_cuda/protocol/reduce_task.h"

namespace wigwag::detail::gpu::devices {

void copyOnHost(protocol::Operand to, protocol::Operand from, schedule::Extent range);

void reduceOnHost(const protocol::ReduceTask& task, const reduce::Reducer& reducer,
                  schedule::Extent range);

}  // namespace wigwag::detail::gpu::devices
