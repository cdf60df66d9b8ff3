#pragma once

// The figures of the host data path that the cost model (algorithms/cost/) has to know as well.

#include <algorithm>
#include <cstddef>

namespace wigwag::detail {

// What a message costs on a link. Times are in seconds.
struct LinkCost {
  double latency = 0;    // of an empty message, from the sender's call to the receiver's return
  double overhead = 0;   // the part of that for which the processor at each end is busy
  double bandwidth = 0;  // bytes a second
};

// Typical figures, which stand in for a measurement. Over loopback there is no wire, so all of a
// message's time is the processors'.
inline constexpr LinkCost kSocketCost{15e-6, 3e-6, 3e9};
inline constexpr LinkCost kLoopbackCost{8e-6, 4e-6, 3e9};
inline constexpr LinkCost kSharedMemoryCost{0.5e-6, 0.1e-6, 8e9};

// How much of each chunk goes into one slice. Large enough that a system call and a round trip are
// small beside it, and small enough to stay in L2.
inline constexpr std::size_t kSliceBytes = std::size_t{256} << 10;

// The headers of a message and of its frame together.
inline constexpr std::size_t kWireHeaderBytes = 32;

// A stream may run this far ahead of the receives that its peer has posted. So the peer can always
// empty the link, and a group that is not being served never blocks another.
inline constexpr std::size_t kLaneCreditBytes = std::size_t{576} << 10;

// One direction of a shared-memory link.
inline constexpr std::size_t kShmRingBytes = std::size_t{256} << 10;

// A group's host memory. It follows from the smallest grant of any rank, so all have the same.
struct HostWorkspace {
  // What a group asks for. A reduction in rank order holds a slice from every rank at once.
  static constexpr HostWorkspace preferred(int ranks, bool isReproducible) {
    const std::size_t perRank = isReproducible ? kSliceBytes / 2 : 0;
    return {std::max(std::size_t{2} << 20, perRank * static_cast<std::size_t>(ranks))};
  }

  std::size_t bytes = 0;

  // A group has either two slots for each rank in shared memory, or scratch for schedules.
  constexpr std::size_t slotBytes() const { return bytes * 3 / 8 / 128 * 128; }
  constexpr std::size_t scratchBytes() const { return bytes * 3 / 4; }
  constexpr std::size_t fusionBytes() const { return bytes / 4; }
};

}  // namespace wigwag::detail
