#pragma once

#include <algorithm>
#include <cmath>

#include "algorithms/schedule/schedule.h"
#include "core/data_path.h"

// What the closed forms and the simulator both assume. Times are in seconds.
namespace wigwag::detail::cost {

// A link's cost, in the terms of LinkCost, and its flow control.
struct LinkModel {
  static LinkModel of(const LinkCost& cost, double window) {
    return {cost.latency, cost.overhead, cost.bandwidth, window};
  }

  double latency = 0;
  double overhead = 0;
  double bandwidth = 0;
  double window = 0;  // bytes that a sender can be ahead of its receiver

  double flightTime() const { return std::max(0.0, latency - 2 * overhead); }
};

// The defaults are for TCP between hosts.
struct NetworkModel {
  // Each host has one link, with this bandwidth each way, to a switch that never blocks.
  LinkModel remote = LinkModel::of(kSocketCost, kLaneCreditBytes);

  // Shared memory. Each end's processor is busy for as long as it copies.
  LinkModel local = LinkModel::of(kSharedMemoryCost, kShmRingBytes);

  // Operand bytes a second, for a reduction that is not part of a receive.
  double reduceRate = 16e9;

  double scratchBytes = HostWorkspace::preferred(1, /*isReproducible=*/false).scratchBytes();

  // Reproducible mode has more, up to about what the default memory limit grants.
  void takeReproducibleScratch(int ranks) {
    constexpr std::size_t kMostGranted = std::size_t{16} << 20;
    const HostWorkspace workspace{
        std::min(HostWorkspace::preferred(ranks, true).bytes, kMostGranted)};
    scratchBytes = static_cast<double>(workspace.scratchBytes());
  }
};

// Every chunk of a transfer travels under a header of its own.
inline constexpr double kModelHeaderBytes = kWireHeaderBytes;

// A wide value over a narrow one, in bytes. Floats of 8 bits are priced like those of 16.
inline constexpr int kModelWidening = 2;

// How the executor cuts up a call: slice s runs the schedule on the s-th range of every chunk, and
// starts `stride` stages after the slice before it. The shorter slices of slow links are left out.
struct ModelSlices {
  ModelSlices(double bytes, int chunks, int rounds, int scratchSlots, bool wide, bool hierarchical,
              double scratchBytes) {
    const int width = wide ? kModelWidening : 1;
    const double scratchPerSlot = scratchBytes / std::max(1, scratchSlots * width);
    const double chunkBytes = bytes / chunks;
    const std::size_t most = schedule::longestSlice(wide, hierarchical, rounds,
                                                    static_cast<std::size_t>(scratchPerSlot));
    const double longest = std::min(static_cast<double>(most), scratchPerSlot);
    count = std::max(1.0, std::ceil(chunkBytes / longest));
    segmentBytes = std::min(longest, chunkBytes);
    lastSegmentBytes = chunkBytes - (count - 1) * longest;
    if (scratchSlots > 0) {
      stride = static_cast<int>(std::ceil(rounds / std::floor(scratchPerSlot / longest)));
    }
    inFlight = static_cast<double>(rounds) / stride;
  }

  double count;
  double segmentBytes;  // of each chunk
  double lastSegmentBytes;
  int stride = 1;
  double inFlight;
};

}  // namespace wigwag::detail::cost
