#pragma once

#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::protocol {

// The first slice of each part of an alltoallv. Only the two ranks of a pair know its count, so the
// group cannot agree on a number of slices, and the rest of a longer part follows as a message.
//
// The table holds the bounds of the input's parts, and then those of the output's. A rank puts it
// at the front of its slot, so every rank compares every pair, and none succeeds if one disagrees.
struct AlltoallvAlgorithm : AlgorithmDefaults {
  static constexpr std::size_t tableBytes(int ranks) { return 2 * (ranks + 1) * sizeof(Word); }

  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    plan.sliceBytes =
        (limits.slotBytes - tableBytes(limits.ranks)) / limits.ranks / kPackBytes * kPackBytes;
    plan.slices = plan.barriers = 1;
  }

  static constexpr PhaseShape shape(const KernelPlan& plan, int ranks, std::uint32_t /*phase*/) {
    return {.bytes = std::min(plan.sliceBytes, plan.partBytes) * ranks};
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t /*phase*/) {
    const int rank = io.at.rank;
    const Word* const bounds = io.at.table;
    io.put(io.slot(rank, 0), reinterpret_cast<const std::byte*>(bounds), tableBytes(io.at.size));
    WIGWAG_NO_UNROLL
    for (int peer = 0; peer < io.at.size; ++peer) {
      if (peer == rank) continue;
      io.put(stagedAt(io, rank, peer), io.plan.input + bounds[peer],
             io.plan.sliceOf(bounds[peer + 1] - bounds[peer], 0).bytes, peer + 1);
    }
  }

  WIGWAG_PROTOCOL static bool mayProceed(auto& io) {
    const int ranks = io.at.size;
    bool differs = false;
    WIGWAG_NO_UNROLL
    for (int pair = io.block.thread(); io.block.index() == 0 && pair < ranks * ranks && !differs;
         pair += io.block.threads()) {
      const int sender = pair / ranks;
      const int receiver = pair % ranks;
      const PairCounts counts{sender, receiver, bytesIn(io, sender, receiver),
                              bytesIn(io, receiver, ranks + 1 + sender)};
      differs = counts.sent != counts.expected;
      if (WIGWAG_RARELY(differs)) io.fail(kMismatched, 0, counts);
    }
    return !io.block.syncAny(differs);
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t /*barrier*/) {
    const int rank = io.at.rank;
    const Word* const bounds = io.at.table + io.at.size + 1;
    WIGWAG_NO_UNROLL
    for (int peer = 0; peer < io.at.size; ++peer) {
      io.get(io.plan.output + bounds[peer],
             peer == rank ? io.plan.input + io.at.table[rank] : stagedAt(io, peer, rank),
             io.plan.sliceOf(bounds[peer + 1] - bounds[peer], 0).bytes, peer);
    }
  }

 private:
  WIGWAG_PROTOCOL static std::byte* stagedAt(auto& io, int sender, int receiver) {
    return io.slot(sender, 0) + tableBytes(io.at.size) + receiver * io.plan.sliceBytes;
  }

  // Of the part that starts at bound number `index` of that rank's table. A rank does not read its
  // own slot, into which the peer's next call may swap.
  WIGWAG_PROTOCOL static Word bytesIn(auto& io, int rank, int index) {
    const Word* const table =
        rank == io.at.rank ? io.at.table : reinterpret_cast<const Word*>(io.slot(rank, 0));
    return io.block.load(table[index + 1]) - io.block.load(table[index]);
  }
};

}  // namespace wigwag::detail::gpu::protocol
