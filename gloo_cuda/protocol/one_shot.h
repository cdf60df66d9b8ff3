#pragma once

#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::protocol {

// Any collective. Each rank puts its input in its slot, and gets what it needs from the others'. A
// slot holds one slice, or one of each part. It takes the fewest barriers, but each byte crosses
// the bus once for every rank that needs it.
struct OneShotAlgorithm : AlgorithmDefaults {
  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    const int parts = plan.inputHasParts ? limits.ranks : 1;
    plan.sliceBytes = limits.slicingOf(plan).sliceBytes(plan.partBytes, parts);
    const schedule::OneShot geometry{{limits.ranks}, plan.partBytes, plan.sliceBytes};
    plan.slices = geometry.slices();
    plan.barriers = std::max<std::size_t>(1, geometry.steps());  // an empty call is still compared
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t phase) {
    putSlice<OneShotAlgorithm>(io, phase);
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t barrier) {
    if (barrier < io.plan.slices) getSlice<OneShotAlgorithm>(io, barrier);
  }

  // The rest also serves variants, which replace `slotOf` or `sourceOf` to keep the data elsewhere.

  WIGWAG_PROTOCOL static std::byte* slotOf(auto& io, int sender, std::size_t step) {
    return io.slot(sender, step);
  }

  // Where this rank reads `slice` of what `sender` has for it, which is part `part` of its input.
  template <class Variant>
  WIGWAG_PROTOCOL static const std::byte* sourceOf(auto& io, int sender, int part,
                                                   const schedule::StagedSlice& slice) {
    if (sender == io.at.rank && !io.plan.premultiplies()) {
      return io.plan.input + io.startOf(part) + slice.data.offset;
    }
    return stagedAt<Variant>(io, sender, part, slice);
  }

  template <class Variant>
  WIGWAG_PROTOCOL static void putSlice(auto& io, std::uint32_t index) {
    const KernelPlan& plan = io.plan;
    const int rank = io.at.rank;
    if (!plan.hasInput(rank)) return;
    const bool isReadByOthers = io.at.size > 1 && !(plan.onlyRootHasOutput && plan.hasOutput(rank));
    WIGWAG_NO_UNROLL
    for (int part = 0; part < (plan.inputHasParts ? io.at.size : 1); ++part) {
      const schedule::StagedSlice slice = sliceOf(io, plan.inputHasParts ? part : rank, index);
      std::byte* const to = stagedAt<Variant>(io, rank, part, slice);
      const std::byte* const from = plan.input + io.startOf(part) + slice.data.offset;
      if (plan.premultiplies()) {
        io.putScaled(to, from, slice.data.bytes);
      } else if (plan.inputHasParts ? part != rank : isReadByOthers) {
        io.put(to, from, slice.data.bytes, part);
      }
    }
  }

  template <class Variant>
  WIGWAG_PROTOCOL static void getSlice(auto& io, std::uint32_t index) {
    const KernelPlan& plan = io.plan;
    const int rank = io.at.rank;
    if (!plan.hasOutput(rank)) return;
    const schedule::RankOrder order{io.at.size};
    const int part = plan.inputHasParts ? rank : 0;
    if (plan.reduces) {
      const schedule::StagedSlice slice = sliceOf(io, rank, index);
      const auto sourceAt = [&](int i) {
        return Variant::template sourceOf<Variant>(io, order.contributor(i), part, slice);
      };
      const auto targetAt = [&](int) { return plan.output + slice.data.offset; };
      return io.reduce(order.ranks, sourceAt, 1, targetAt, slice.data.bytes);
    }
    WIGWAG_NO_UNROLL
    for (int distance = 0; distance < order.ranks; ++distance) {
      const int sender = order.peer(rank, distance);
      if (!plan.hasInput(sender)) continue;
      const schedule::StagedSlice slice = sliceOf(io, plan.outputHasParts ? sender : rank, index);
      io.get(plan.output + (plan.outputHasParts ? io.startOf(sender) : 0) + slice.data.offset,
             Variant::template sourceOf<Variant>(io, sender, part, slice), slice.data.bytes,
             distance);
    }
  }

 private:
  WIGWAG_PROTOCOL static schedule::StagedSlice sliceOf(auto& io, int part, std::uint32_t index) {
    const schedule::OneShot geometry{{io.at.size}, io.bytesOf(part), io.plan.sliceBytes};
    return geometry.contribution(index);
  }

  template <class Variant>
  WIGWAG_PROTOCOL static std::byte* stagedAt(auto& io, int sender, int part,
                                             const schedule::StagedSlice& slice) {
    return Variant::slotOf(io, sender, slice.step) + part * io.plan.sliceBytes + slice.offsetInSlot;
  }
};

// A one-shot allreduce of a single slice, the call whose latency matters most. Most of its time
// goes on fetching instructions, so KernelLoop::runInOneStep runs it with no loop and no test of
// the plan.
struct ShortAllreduce : AlgorithmDefaults {
  static constexpr bool serves(const KernelLaunch& launch) {
    const KernelPlan& plan = launch.plan;
    return launch.kind == KernelLaunch::Kind::kWhole &&
           plan.algorithm == KernelAlgorithm::kOneShot && plan.slices == 1 && plan.isAllreduce() &&
           !plan.premultiplies();
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t /*phase*/) {
    io.put(io.slot(io.at.rank, 0), io.plan.input, io.plan.partBytes);
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t /*barrier*/) {
    const auto sourceAt = [&](int i) -> const std::byte* {
      const int sender = schedule::RankOrder{io.at.size}.contributor(i);
      return sender == io.at.rank ? io.plan.input : io.slot(sender, 0);
    };
    io.reduce(io.at.size, sourceAt, 1, [&](int) { return io.plan.output; }, io.plan.partBytes);
  }
};

}  // namespace wigwag::detail::gpu::protocol
