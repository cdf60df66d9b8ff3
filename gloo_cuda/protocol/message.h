#pragma once

#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::protocol {

// One message out and one in, each through its sender's slot. No other rank takes part.
struct MessageAlgorithm : AlgorithmDefaults {
  static constexpr BarrierScope kScope = BarrierScope::kPairs;

  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    plan.sliceBytes = limits.slotBytes / 2;
    plan.slices =
        schedule::divideRoundingUp(std::max(plan.sendBytes, plan.receiveBytes), plan.sliceBytes);
    plan.barriers = plan.slices + 1;
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t phase) {
    const schedule::Extent slice = io.plan.sliceOf(io.plan.sendBytes, phase);
    io.put(stagedAt(io, io.at.rank, phase), io.plan.input + slice.offset, slice.bytes);
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t barrier) {
    if (io.plan.source == kNoPeer) return;
    const schedule::Extent slice = io.plan.sliceOf(io.plan.receiveBytes, barrier);
    io.get(io.plan.output + slice.offset, stagedAt(io, io.plan.source, barrier), slice.bytes);
  }

 private:
  // Slices alternate between the halves of the slot that the last collective has left free. Both
  // ranks have finished the same collectives, so they agree on which slot that is.
  WIGWAG_PROTOCOL static std::byte* stagedAt(auto& io, int sender, std::uint32_t slice) {
    return io.slot(sender, 0) + (slice & 1) * io.plan.sliceBytes;
  }
};

}  // namespace wigwag::detail::gpu::protocol
