#include "algorithms/effort.h"

#include "algorithms/pieces.h"

namespace wigwag::detail {
namespace {

int hostsOf(int size, int perHost) { return (size + perHost - 1) / perHost; }

// The part of the buffer that belongs to others than `some` of the members.
double allBut(int some, int size) { return static_cast<double>(size - some) / size; }

// For a piece in which the busiest link is busy all the time, so that slices cannot overlap.
Effort steady(int rounds, int hops, int messages, double volume) {
  return {rounds, hops, messages, volume, volume};
}

}  // namespace

// Neighbours share a host where they can, so a ring or a chain enters and leaves each host once.
Effort ringEffort(int size, int perHost) {
  const int hops = perHost == 1 ? size - 1 : hostsOf(size, perHost);
  return steady(size - 1, hops, size - 1, allBut(1, size));
}

Effort chainEffort(int size, int perHost) {
  const int hops = hostsOf(size, perHost) - 1;
  return {size - 1, hops, 1, static_cast<double>(hops), 1};
}

Effort pairwiseEffort(int size, int perHost) {
  return steady(size - 1, size - 1, size - 1, perHost * allBut(perHost, size));
}

Effort recursiveDoublingEffort(int size, int perHost) {
  const int swaps = floorLog2(size);
  const int folds = ceilLog2(size) - swaps;
  const int rounds = swaps + 2 * folds;
  return {rounds, rounds, swaps + folds, static_cast<double>(perHost) * rounds,
          static_cast<double>(perHost) * (swaps + folds)};
}

Effort halvingEffort(int size, int perHost) {
  const int rounds = ceilLog2(size);
  return steady(rounds, rounds, rounds, perHost * allBut(1, size));
}

Effort bruckAlltoallEffort(int size, int perHost) {
  const int rounds = ceilLog2(size);
  return steady(rounds, rounds, rounds, perHost * rounds / 2.0);
}

Effort bcubeEffort(int size, int perHost) {
  int levels = 0;
  int messages = 0;
  for (int block = size; block > 1; block /= bcubeRadix(block)) {
    ++levels;
    messages += bcubeRadix(block) - 1;
  }
  return steady(levels, levels, messages, perHost * allBut(1, size));
}

Effort binomialEffort(int size, int /*perHost*/) {
  const int rounds = ceilLog2(size);
  return steady(rounds, floorLog2(size), rounds, rounds);
}

Effort binomialSharesEffort(int size, int /*perHost*/) {
  const int rounds = ceilLog2(size);
  return steady(rounds, floorLog2(size), rounds, allBut(1, size));
}

Effort twoTreeBroadcastEffort(int size, int perHost) {
  const int depth = ceilLog2(size);
  return {depth, depth, 2, static_cast<double>(perHost) * depth, static_cast<double>(perHost)};
}

Effort twoTreeReduceEffort(int size, int perHost) {
  Effort effort = twoTreeBroadcastEffort(size, perHost);
  effort.rounds *= 2;
  return effort;
}

Effort directEffort(int size, int perHost) {
  return steady(1, 1, size - 1, static_cast<double>(perHost) * (size - perHost));
}

Effort directSharesEffort(int size, int perHost) {
  return steady(1, 1, size - 1, perHost * allBut(perHost, size));
}

Effort starEffort(int size, int /*perHost*/) { return steady(1, 1, size - 1, size - 1); }

Effort starSharesEffort(int size, int /*perHost*/) {
  return steady(1, 1, size - 1, allBut(1, size));
}

}  // namespace wigwag::detail
