#pragma once

#include <algorithm>
#include <cmath>

// What the closed forms and the simulator both assume. Times are in seconds.
namespace wigwag::detail {

struct LinkModel {
  double latency = 0;    // of an empty message, from the sender's call to the receiver's return
  double overhead = 0;   // the part of that for which the processor at each end is busy
  double bandwidth = 0;  // bytes a second
  double window = 0;     // bytes that a sender can be ahead of its receiver

  double flightTime() const { return std::max(0.0, latency - 2 * overhead); }
};

// The defaults are what selection assumes.
struct NetworkModel {
  // Each host has one link, with this bandwidth each way, to a switch that never blocks.
  LinkModel remote{.latency = 15e-6, .overhead = 3e-6, .bandwidth = 3e9, .window = 576 << 10};

  // Shared memory. Each end's processor is busy for as long as it copies.
  LinkModel local{.latency = 0.5e-6, .overhead = 0.1e-6, .bandwidth = 8e9, .window = 256 << 10};

  // Operand bytes a second, for a reduction that is not part of a receive.
  double reduceRate = 16e9;

  double scratchBytes = 1536 << 10;  // what the executor has

  // With no wire, all of a message's time is the processors', and none overlaps another's.
  void takeLoopback() {
    remote.latency = 8e-6;
    remote.overhead = 4e-6;
  }

  // Reproducible mode has more, since it keeps a segment from every rank.
  void takeReproducibleScratch(int ranks) {
    scratchBytes = std::clamp(ranks * 96.0 * 1024, scratchBytes, 12.0 * (1 << 20));
  }
};

// Every chunk of a transfer travels under a header of its own.
inline constexpr double kModelHeaderBytes = 32;

// How the executor cuts up a call: slice s runs the schedule on segment s of every chunk, and
// starts `stride` ticks after the slice before it.
struct ModelSlices {
  ModelSlices(double bytes, int chunks, int rounds, int scratchSlots, double scratchBytes) {
    constexpr double kLongestSegment = 256 << 10;
    const double scratchPerSlot = scratchBytes / std::max(1, scratchSlots);
    const double chunkBytes = bytes / chunks;
    const double longest = std::min(kLongestSegment, scratchPerSlot);
    count = std::max(1.0, std::ceil(chunkBytes / longest));
    segmentBytes = std::min(longest, chunkBytes);
    lastSegmentBytes = chunkBytes - (count - 1) * longest;
    if (scratchSlots > 0) {
      stride = static_cast<int>(std::ceil(rounds / std::floor(scratchPerSlot / longest)));
    }
    inFlight = static_cast<double>(rounds) / stride;
  }

  double count;
  double segmentBytes;
  double lastSegmentBytes;
  int stride = 1;
  double inFlight;
};

}  // namespace wigwag::detail
