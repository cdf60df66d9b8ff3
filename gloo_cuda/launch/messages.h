#pragma once

#include <wigwag/cuda/communicator.h>

#include <span>
#include <vector>

#include "gloo_cuda/launch/planner.h"

namespace wigwag::detail::gpu::launch {

// Puts messages that must move together into a series of plans, each with one out and one in. Every
// rank takes the k-th messages over distance d in the same plan, so no plan waits for a later one.
// Throws ArgumentError if those to and from this rank itself do not pair up.
std::vector<KernelPlan> planMessages(const Planner& planner, int rank, int size,
                                     std::span<const CudaSend> sends,
                                     std::span<const CudaReceive> receives);

}  // namespace wigwag::detail::gpu::launch
