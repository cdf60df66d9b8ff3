#pragma once

#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::protocol {

// One phase, with no other rank. It reduces the plan's replicas or, if there are none, copies the
// input, with the factor of a premultiplied sum.
struct LocalAlgorithm : AlgorithmDefaults {
  static constexpr BarrierScope kScope = BarrierScope::kNone;

  static void cut(KernelPlan& plan, const PlanLimits& /*limits*/) { plan.slices = 1; }

  static constexpr PhaseShape shape(const KernelPlan& plan, int /*ranks*/,
                                    std::uint32_t /*phase*/) {
    return {.bytes = plan.partBytes, .reduceTasks = 1};
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t /*phase*/) {
    const KernelPlan& plan = io.plan;
    if (plan.replicas > 0) {
      const auto sourceAt = [&](int i) -> const std::byte* {
        return plan.spacing != 0 ? plan.input + i * plan.spacing : io.addressIn(io.at.table[i]);
      };
      io.reduce(plan.replicas, sourceAt, 1, [&](int) { return plan.output; }, plan.partBytes);
    } else if (plan.premultiplies()) {
      io.putScaled(plan.output, plan.input, plan.partBytes);
    } else {
      io.put(plan.output, plan.input, plan.partBytes);
    }
  }

  WIGWAG_PROTOCOL static void get(auto& /*io*/, std::uint32_t /*barrier*/) {}
};

}  // namespace wigwag::detail::gpu::protocol
