#pragma once

#include "gloo_cuda/protocol/one_shot.h"

namespace wigwag::detail::gpu::protocol {

// One-shot for two ranks, with two slices to a barrier. Each is the only reader of the other's
// slots, so it fills, besides its own free slot, the other's that it has just read.
struct SwapAlgorithm : OneShotAlgorithm {
  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    OneShotAlgorithm::cut(plan, limits);
    plan.barriers = schedule::divideRoundingUp(plan.slices, 2);
  }

  static constexpr PhaseShape shape(const KernelPlan& plan, int ranks, std::uint32_t phase) {
    return {.bytes = OneShotAlgorithm::shape(plan, ranks, phase).bytes,
            .reduceTasks = phase > 0 ? 2 : 0,
            .refills = phase > 0 && phase < plan.barriers};
  }

  WIGWAG_PROTOCOL static void put(auto& /*io*/, std::uint32_t /*phase*/) {}

  WIGWAG_PROTOCOL static void refill(auto& io, std::uint32_t phase) {
    const std::uint32_t end = std::min(2 * phase + 2, io.plan.slices);
    WIGWAG_NO_UNROLL
    for (std::uint32_t slice = 2 * phase; slice < end; ++slice) putSlice<SwapAlgorithm>(io, slice);
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t barrier) {
    const std::uint32_t end = std::min(2 * barrier + 2, io.plan.slices);
    WIGWAG_NO_UNROLL
    for (std::uint32_t slice = 2 * barrier; slice < end; ++slice)
      getSlice<SwapAlgorithm>(io, slice);
  }

  WIGWAG_PROTOCOL static std::byte* slotOf(auto& io, int sender, std::size_t step) {
    const int isSecond = static_cast<int>(step & 1);
    return io.slot(sender ^ isSecond, step / 2 + isSecond);
  }
};

}  // namespace wigwag::detail::gpu::protocol
