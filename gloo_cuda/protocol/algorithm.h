#pragma once

// A GPU algorithm is a struct of static members that derives from AlgorithmDefaults. It defines:
//
//   cut(plan, limits)           on the host: sets the plan's sliceBytes, slices and barriers
//   shape(plan, ranks, phase)   on the host: what the launcher must know of a phase
//   put(io, phase)              in the kernel: what it writes in a phase, while phase < slices
//   get(io, barrier)            in the kernel: what it reads in the phase after a barrier
//
// `io` is the Primitives. As a rule a phase fills one slot and reads the peers' other ones, so the
// bus is busy in both directions.
//
// To add one, write its struct in a file of its own, list it in KernelAlgorithm and in
// algorithms.h, and say in the Planner when it is chosen.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gloo_cuda/protocol/barrier.h"

namespace wigwag::detail::gpu::protocol {

// What a plan must fit. All ranks have the same.
struct PlanLimits {
  int ranks = 1;
  std::size_t slotBytes = 0;
  bool pipelines = false;  // as in DeviceSlicing

  constexpr schedule::DeviceSlicing slicingOf(const KernelPlan& plan) const {
    return {plan.elementSize, slotBytes, pipelines};
  }
};

struct PhaseShape {
  std::size_t bytes = 0;  // the most that any phase moves to or from one buffer
  int reduceTasks = 0;    // the most that this one leaves, if the reduction is a user's
  bool refills = false;   // it has both a `get` and a `refill`
  bool isLight = false;   // its own kernel moves no data, so one block will do
};

struct AlgorithmDefaults {
  static constexpr BarrierScope kScope = BarrierScope::kAllRanks;

  // One thread calls this first, unless the call has failed already. An error fails it.
  WIGWAG_PROTOCOL static DeviceError admit(auto& /*io*/) { return kNoError; }

  // The first block calls this before the first phase.
  WIGWAG_PROTOCOL static void begin(auto& /*io*/) {}

  // All threads call this after each barrier. If it gives false, it has failed the call.
  WIGWAG_PROTOCOL static bool mayProceed(auto& /*io*/) { return true; }

  // Writes that overwrite what the phase's `get` has read. They run in a launch after it.
  WIGWAG_PROTOCOL static void refill(auto& /*io*/, std::uint32_t /*phase*/) {}

  // One thread calls this after a failure, when the rank's other blocks have ended.
  WIGWAG_PROTOCOL static void abandon(auto& /*io*/) {}

  // For an algorithm that moves one slice of each part in a phase.
  static constexpr PhaseShape shape(const KernelPlan& plan, int ranks, std::uint32_t phase) {
    const std::size_t bytes =
        plan.isMessage() ? std::max(plan.sendBytes, plan.receiveBytes) : plan.partBytes;
    return {.bytes = std::min(plan.sliceBytes, bytes) * (plan.hasParts() ? ranks : 1),
            .reduceTasks = phase > 0 ? 1 : 0};
  }
};

}  // namespace wigwag::detail::gpu::protocol
