#pragma once

// The geometry of the one-shot and the two-shot allreduce: which rank owns which bytes, how they
// are cut into slices, where each slice is staged, and in which order contributions are folded.
// The direct schedules, the shared-memory engine and the GPU kernels all take it from here, and
// test/algorithms/geometry_test.cc puts it through the verifier. Everything is constexpr, and
// nothing allocates or throws, so that device code can use it.
//
// A staged collective is a series of steps. In step s every rank fills its slot (staging memory
// that the others can read), waits at a barrier, and then reads the others' slots of step s. A rank
// has two slots and uses them in turn, so it may fill that of step s + 1 while step s is being
// read.

#include <algorithm>
#include <cstddef>
#include <numeric>

namespace wigwag::detail::schedule {

constexpr std::size_t divideRoundingUp(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::size_t roundUp(std::size_t value, std::size_t unit) {
  return divideRoundingUp(value, unit) * unit;
}

// Rounds down to a multiple of `unit` or, if `value` is less than that, of `smallUnit`.
constexpr std::size_t roundDown(std::size_t value, std::size_t unit, std::size_t smallUnit) {
  return value - value % (value >= unit ? unit : smallUnit);
}

// The most bytes, up to `limit`, that are whole elements and, if there is room, whole cache lines.
constexpr std::size_t wholeElementsWithin(std::size_t limit, std::size_t elementSize) {
  return std::max(roundDown(limit, 64 * elementSize, elementSize), elementSize);
}

// A range of bytes in a buffer.
struct Extent {
  std::size_t offset = 0;
  std::size_t bytes = 0;

  // Slice number `index`, when this is cut into slices of `length`. Empty past the end.
  constexpr Extent slice(std::size_t index, std::size_t length) const {
    const std::size_t skipped = std::min(bytes, index * length);
    return {offset + skipped, std::min(length, bytes - skipped)};
  }
};

// The order in which each of `ranks` ranks deals with the others.
struct RankOrder {
  int ranks = 1;

  // The peers of `rank`, for `distance` from 1 to ranks - 1; at 0, itself. Each rank starts on its
  // right, so that they do not all turn to the same peer first.
  constexpr int peer(int rank, int distance) const {
    return rank + distance - (rank + distance < ranks ? 0 : ranks);
  }

  // Whose contribution is operand number `position` of a reduction. All are folded at once and in
  // rank order, so a result has the same bits whoever computes it and however the buffer was cut.
  constexpr int contributor(int position) const { return position; }
};

// A slice on its way through a slot. Its writer and its readers get this from the same function.
struct StagedSlice {
  Extent data;  // in the call's input and output; may be empty
  std::size_t step = 0;
  std::size_t offsetInSlot = 0;
};

// Every rank stages its whole input, and every rank reduces all of it. It takes the fewest steps,
// but a rank reads ranks - 1 times the buffer.
struct OneShot : RankOrder {
  std::size_t bytes = 0;
  std::size_t sliceBytes = 0;

  constexpr std::size_t slices() const { return divideRoundingUp(bytes, sliceBytes); }
  constexpr std::size_t steps() const { return slices(); }
  constexpr std::size_t slotBytes() const { return sliceBytes; }  // the most that a step fills

  // Slice `index` of a rank's input, in that rank's slot. All others read it.
  constexpr StagedSlice contribution(std::size_t index) const {
    return {Extent{0, bytes}.slice(index, sliceBytes), index, 0};
  }
};

// Every rank reduces one part, and the others fetch the result: a reduce-scatter and an allgather.
// A rank reads less than twice the buffer, however many ranks there are, for one step more.
//
// The parts are interleaved: the buffer holds slice 0 of every part, then slice 1 of every part,
// and so on. A slot has a place for each part. A rank puts its contributions into the others'
// places and its result into its own, so one step is both the reduce-scatter of one slice and the
// allgather of the slice before.
struct TwoShot : RankOrder {
  std::size_t bytes = 0;
  std::size_t sliceBytes = 0;

  constexpr std::size_t slices() const { return divideRoundingUp(bytes, slotBytes()); }  // a part
  constexpr std::size_t steps() const { return slices() + 1; }
  constexpr std::size_t slotBytes() const { return sliceBytes * ranks; }

  // Slice `index` of `owner`'s part of a rank's input, in that rank's slot. Only `owner` reads it.
  constexpr StagedSlice contribution(std::size_t index, int owner) const {
    return {Extent{0, bytes}.slice(index * ranks + owner, sliceBytes), index, owner * sliceBytes};
  }

  // The same slice once it is reduced, in `owner`'s slot. Every rank with an output reads it.
  constexpr StagedSlice result(std::size_t index, int owner) const {
    const StagedSlice input = contribution(index, owner);
    return {input.data, input.step + 1, input.offsetInSlot};
  }
};

// How the shared-memory engine cuts a buffer.
struct HostSlicing {
  std::size_t elementSize = 1;
  std::size_t slotBytes = 0;  // the most that a step may fill

  // For a slot that holds a slice of each of `parts` parts.
  constexpr std::size_t sliceBytes(std::size_t partBytes, int parts) const {
    return std::min(partBytes, wholeElementsWithin(slotBytes / parts, elementSize));
  }

  // Only for a buffer that fits a slot.
  constexpr OneShot oneShot(int ranks, std::size_t bytes) const { return {{ranks}, bytes, bytes}; }

  constexpr TwoShot twoShot(int ranks, std::size_t bytes) const {
    // Parts of whole vectors keep the arithmetic out of its slow loop for the last few elements.
    const std::size_t vectorBytes = 16 * elementSize;
    const std::size_t partBytes = divideRoundingUp(bytes, vectorBytes * ranks) * vectorBytes;
    return {{ranks}, bytes, sliceBytes(partBytes, ranks)};
  }
};

// How the GPU kernels cut a buffer.
struct DeviceSlicing {
  // What a thread moves at once. It holds whole elements of any built-in type.
  static constexpr std::size_t kPackBytes = 16;
  // What a warp moves at once, and the bus in whole lines.
  static constexpr std::size_t kWarpBytes = 512;
  // A pipelined call has this many slices, while its steps are long enough to hide their barriers.
  static constexpr std::size_t kPipelineSlices = 16;
  static constexpr std::size_t kLeastPipelinedStep = 512 << 10;

  std::size_t elementSize = 1;  // may be 1 for any built-in type
  std::size_t slotBytes = 0;
  // Cuts finer than the slots demand, so that writing one slice overlaps reading the one before.
  bool pipelines = false;

  // For a slot that holds a slice of each of `parts` parts.
  constexpr std::size_t sliceBytes(std::size_t partBytes, int parts) const {
    return aligned(std::min(slotBytes / parts, pipelined(partBytes, parts)));
  }

  // The longest slice that keeps a pipeline going, if that is wanted.
  constexpr std::size_t pipelined(std::size_t partBytes, int parts) const {
    return pipelines ? std::max(kLeastPipelinedStep / parts, partBytes / kPipelineSlices)
                     : slotBytes;
  }

  // The most of `bytes` that is whole elements and, as far as there is room, whole packs and warps.
  constexpr std::size_t aligned(std::size_t bytes) const {
    return roundDown(roundDown(bytes, kWarpBytes, kPackBytes), std::lcm(elementSize, kPackBytes),
                     elementSize);
  }

  constexpr OneShot oneShot(int ranks, std::size_t bytes) const {
    return {{ranks}, bytes, sliceBytes(bytes, 1)};
  }

  constexpr TwoShot twoShot(int ranks, std::size_t bytes) const {
    return {{ranks}, bytes, sliceBytes(zeroCopy(ranks, bytes).sliceBytes, ranks)};
  }

  // Ranks that read and write each other's buffers need no slots, so each part is a single slice.
  constexpr TwoShot zeroCopy(int ranks, std::size_t bytes) const {
    const std::size_t unit = std::lcm(kWarpBytes, elementSize);
    return {{ranks}, bytes, roundUp(divideRoundingUp(bytes, ranks), unit)};
  }
};

}  // namespace wigwag::detail::schedule
