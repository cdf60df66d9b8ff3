#pragma once

// The host's way through operands that may be strided. Each works on `part` of their bytes.

#include "communicator/layout.h"
#include "core/reducer.h"
#include "gloo_cuda/protocol/order.h"

namespace wigwag::detail::gpu {

void copyOnHost(Operand to, Operand from, Extent part);

void carryOutOnHost(const Order& order, const Reducer& reducer, Extent part);

}  // namespace wigwag::detail::gpu
