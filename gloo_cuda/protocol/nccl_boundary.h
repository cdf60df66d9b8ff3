#pragma once

#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::protocol {

// The kernels before and after NCCL's. The first is for calls that a graph may replay unseen by the
// host: it tells the host which call has begun, by the plan's stamp. The second waits until the
// host has verified the call. nccl/nccl_path.h has the whole protocol.
struct NcclBoundary : AlgorithmDefaults {
  static constexpr BarrierScope kScope = BarrierScope::kNone;

  static void cut(KernelPlan& /*plan*/, const PlanLimits& /*limits*/) {}

  static constexpr PhaseShape shape(const KernelPlan& /*plan*/, int /*ranks*/,
                                    std::uint32_t /*phase*/) {
    return {};
  }

  WIGWAG_PROTOCOL static DeviceError admit(auto& io) {
    HostControl& control = io.at.control();
    NcclProgress& progress = control.nccl;
    const Word begun = io.block.peek(progress.begun);
    const bool ends = io.plan.algorithm == KernelAlgorithm::kNcclEnd;
    // The host has the deadline. It sets `stop` before it raises `verified` for a failure, and
    // before it aborts NCCL, whose kernel then ends as if it had done its work.
    while (ends && io.block.load(progress.verified) < begun) io.block.pause();
    if (io.block.load(control.stop) != kNoError) return kStopped;
    if (ends) {
      io.block.store(progress.ended, begun);
      return kNoError;
    }
    if (io.block.peek(progress.ended) != begun) return kOverlapped;
    io.block.store(progress.doorbell, io.plan.stamp);
    io.block.fenceForHost();  // pairs with the load in CallVerifier::takeNext
    io.block.store(progress.begun, begun + 1);
    return kNoError;
  }

  WIGWAG_PROTOCOL static void put(auto& /*io*/, std::uint32_t /*phase*/) {}
  WIGWAG_PROTOCOL static void get(auto& /*io*/, std::uint32_t /*barrier*/) {}
};

}  // namespace wigwag::detail::gpu::protocol
