#pragma once

#include "core/timing.h"
#include "gloo_cuda/protocol/one_shot.h"

namespace wigwag::detail::gpu::protocol {

// Any collective, for ranks of one CUDA context, which can use each other's buffers. They publish
// the addresses, all data moves in phase 1, and a second barrier keeps each buffer until the others
// are done with it. An allreduce reads each input once and writes each output once.
struct ZeroCopyAlgorithm : OneShotAlgorithm {
  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    plan.sliceBytes = plan.isAllreduce()
                          ? limits.slicingOf(plan).zeroCopy(limits.ranks, plan.partBytes).sliceBytes
                          : plan.partBytes;
    plan.slices = 1;
    plan.barriers = 2;
  }

  static constexpr PhaseShape shape(const KernelPlan& plan, int ranks, std::uint32_t phase) {
    return {.bytes = OneShotAlgorithm::shape(plan, ranks, phase).bytes,
            .reduceTasks = phase == 1 ? 1 : 0,
            .isLight = phase != 1 || plan.hasReduceTasks()};
  }

  WIGWAG_PROTOCOL static void begin(auto& io) {
    if (io.block.thread() != 0) return;
    AreaHeader& own = io.at.header(io.at.self);
    io.block.store(own.input, reinterpret_cast<Word>(io.plan.input));
    io.block.store(own.output, reinterpret_cast<Word>(io.plan.output));
    io.block.store(own.table, reinterpret_cast<Word>(io.at.table));
  }

  WIGWAG_PROTOCOL static void put(auto& /*io*/, std::uint32_t /*phase*/) {}

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t barrier) {
    if (barrier != 0) return;
    if (!io.plan.isAllreduce()) return getSlice<ZeroCopyAlgorithm>(io, 0);
    const schedule::TwoShot geometry{{io.at.size}, io.plan.partBytes, io.plan.sliceBytes};
    const schedule::Extent own = geometry.contribution(0, io.at.rank).data;
    const auto sourceAt = [&](int i) {
      return io.addressIn(io.at.header(geometry.contributor(i)).input) + own.offset;
    };
    const auto targetAt = [&](int i) { return io.addressIn(io.at.header(i).output) + own.offset; };
    io.reduce(geometry.ranks, sourceAt, geometry.ranks, targetAt, own.bytes);
  }

  template <class Variant>
  WIGWAG_PROTOCOL static const std::byte* sourceOf(auto& io, int sender, int part,
                                                   const schedule::StagedSlice& /*slice*/) {
    return io.addressIn(io.at.header(sender).input) + io.startOf(part);
  }

  // The fence pairs with the one in `abandon`: either this rank sees that a peer has withdrawn its
  // buffers, or the peer sees this rank's flag and waits for it. That wait has a limit, so this is
  // asked again after the second barrier.
  WIGWAG_PROTOCOL static bool mayProceed(auto& io) {
    bool isWithdrawn = false;
    WIGWAG_NO_UNROLL
    for (int peer = io.block.thread(); peer < io.at.peers; peer += io.block.threads()) {
      io.block.fenceForDevice();
      if (io.block.load(io.at.header(peer).withdrawn) != 0) isWithdrawn = true;
    }
    if (isWithdrawn) io.fail(kStopped, 0);
    return !io.block.syncAny(isWithdrawn);
  }

  // The stream may free the buffers after this kernel, so no peer must be at work in them. None can
  // be unless all had reached the call, and none starts after the first withdrawal.
  WIGWAG_PROTOCOL static void abandon(auto& io) {
    auto& block = io.block;
    const Addresses& at = io.at;
    Word& own = at.header(at.self).withdrawn;
    if (block.load(own) == 0) block.store(own, block.now());
    block.fenceForDevice();
    const auto opening = io.barrier(0, 0);
    const auto closing = io.barrier(0, 1);
    Word first = block.load(own);
    WIGWAG_NO_UNROLL
    for (int peer = 0; peer < at.peers; ++peer) {
      if (block.load(opening.flagOf(peer)) != opening.flag()) return;
      const Word theirs = block.load(at.header(peer).withdrawn);
      if (theirs != 0 && theirs < first) first = theirs;
    }
    WIGWAG_NO_UNROLL
    for (int peer = 0; peer < at.peers; ++peer) {
      while (block.load(closing.flagOf(peer)) != closing.flag() &&
             block.load(at.header(peer).withdrawn) == 0 &&
             block.now() < first + kWithdrawalNanoseconds) {
        block.pause();
      }
    }
  }

 private:
  static constexpr Word kWithdrawalNanoseconds = timing::kGpuWithdrawalTimeout.count();
};

}  // namespace wigwag::detail::gpu::protocol
