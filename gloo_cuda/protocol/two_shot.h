#pragma once

#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::protocol {

// An allreduce in which each rank reduces one part, and the others fetch the result. A rank reads
// less than twice its buffer however many ranks there are, for one barrier more than one-shot.
struct TwoShotAlgorithm : AlgorithmDefaults {
  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    const schedule::TwoShot geometry = limits.slicingOf(plan).twoShot(limits.ranks, plan.partBytes);
    plan.sliceBytes = geometry.sliceBytes;
    plan.slices = geometry.slices();
    plan.barriers = geometry.steps();
  }

  static constexpr PhaseShape shape(const KernelPlan& plan, int ranks, std::uint32_t phase) {
    return {.bytes = std::min(plan.sliceBytes, plan.partBytes) * ranks,
            .reduceTasks = phase > 0 ? 1 : 0};
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t phase) {
    const schedule::TwoShot geometry = geometryOf(io);
    WIGWAG_NO_UNROLL
    for (int distance = 1; distance < geometry.ranks; ++distance) {
      const auto slice = geometry.contribution(phase, geometry.peer(io.at.rank, distance));
      io.put(stagedAt(io, io.at.rank, slice), io.plan.input + slice.data.offset, slice.data.bytes,
             distance);
    }
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t barrier) {
    if (barrier < io.plan.slices) reduceOwnPart(io, barrier);
    if (barrier > 0) gatherOtherParts(io, barrier - 1);
  }

 private:
  WIGWAG_PROTOCOL static schedule::TwoShot geometryOf(auto& io) {
    return {{io.at.size}, io.plan.partBytes, io.plan.sliceBytes};
  }

  WIGWAG_PROTOCOL static std::byte* stagedAt(auto& io, int holder,
                                             const schedule::StagedSlice& slice) {
    return io.slot(holder, slice.step) + slice.offsetInSlot;
  }

  WIGWAG_PROTOCOL static void reduceOwnPart(auto& io, std::uint32_t index) {
    const schedule::TwoShot geometry = geometryOf(io);
    const int rank = io.at.rank;
    const schedule::StagedSlice slice = geometry.contribution(index, rank);
    const auto sourceAt = [&](int i) -> const std::byte* {
      const int sender = geometry.contributor(i);
      return sender == rank ? io.plan.input + slice.data.offset : stagedAt(io, sender, slice);
    };
    const auto targetAt = [&](int i) {
      return i == 0 ? io.plan.output + slice.data.offset
                    : stagedAt(io, rank, geometry.result(index, rank));
    };
    io.reduce(geometry.ranks, sourceAt, 2, targetAt, slice.data.bytes);
  }

  WIGWAG_PROTOCOL static void gatherOtherParts(auto& io, std::uint32_t index) {
    const schedule::TwoShot geometry = geometryOf(io);
    WIGWAG_NO_UNROLL
    for (int distance = 1; distance < geometry.ranks; ++distance) {
      const int owner = geometry.peer(io.at.rank, distance);
      const schedule::StagedSlice slice = geometry.result(index, owner);
      io.get(io.plan.output + slice.data.offset, stagedAt(io, owner, slice), slice.data.bytes,
             distance);
    }
  }
};

}  // namespace wigwag::detail::gpu::protocol
