#include "algorithms/cost/cost_terms.h"

#include <algorithm>

#include "algorithms/collectives/phases.h"

namespace wigwag::detail::cost {
namespace {

int hostsOf(int size, int perHost) { return (size + perHost - 1) / perHost; }

// Of hops at distances 1, 2, 4, ..., those that are shorter than a host leave it once at most.
int remoteHops(int size, int perHost) {
  return std::min(collectives::ceilLog2(size), collectives::ceilLog2(hostsOf(size, perHost)) + 1);
}

// The members of a host whose hop round the circle takes them to another host.
double membersLeavingHost(int hop, int size, int perHost) {
  return std::min({hop, size - hop, perHost});
}

// The fraction of the buffer that belongs to others than `some` of the members.
double allBut(int some, int size) { return static_cast<double>(size - some) / size; }

// All members send and receive all the time.
CostTerms exchange(int rounds, int hops, int messages, double volume, double operands = 0,
                   double raw = 0) {
  return {rounds, hops, messages, volume, volume, operands, Pacing::kInStep, raw};
}

// The root is busy all the time, and the others seldom.
CostTerms rooted(int rounds, int hops, int messages, double volume, double operands = 0) {
  return {rounds, hops, messages, volume, volume, operands, Pacing::kFree};
}

}  // namespace

// Neighbours share a host where they can, so a ring or a chain enters and leaves each host once.
CostTerms ringCost(int size, int perHost) {
  const int hops = std::min(size - 1, hostsOf(size, perHost));
  return exchange(size - 1, hops, size - 1, allBut(1, size));
}

CostTerms chainCost(int size, int perHost) {
  const int hops = std::min(size - 1, hostsOf(size, perHost));
  // A hop in shared memory takes about a third of the time.
  return {.rounds = size - 1,
          .hops = hops,
          .messages = 1,
          .path = hops + (size - 1 - hops) / 3.0,
          .volume = 1};
}

CostTerms pairwiseCost(int size, int perHost) {
  return exchange(size - 1, size - 1, size - 1, perHost * allBut(perHost, size), 0, 1);
}

CostTerms recursiveDoublingCost(int size, int perHost) {
  const int swaps = collectives::floorLog2(size);
  const int rounds = swaps + 2 * (collectives::ceilLog2(size) - swaps);
  return exchange(rounds, rounds, rounds, static_cast<double>(perHost) * rounds, 2 * swaps);
}

CostTerms halvingCost(int size, int perHost) {
  double partsLeaving = 0;
  for (int hop = 1; hop < size; hop *= 2) {
    partsLeaving += membersLeavingHost(hop, size, perHost) * std::min(hop, size - hop);
  }
  const int rounds = collectives::ceilLog2(size);
  return exchange(rounds, rounds, rounds, partsLeaving / size, 0, 0.5);
}

CostTerms bruckAlltoallCost(int size, int perHost) {
  double chunksLeaving = 0;
  for (int hop = 1; hop < size; hop *= 2) {
    const int chunks = size / (2 * hop) * hop + std::max(0, size % (2 * hop) - hop);
    chunksLeaving += membersLeavingHost(hop, size, perHost) * chunks;
  }
  const int rounds = collectives::ceilLog2(size);
  const int hops = remoteHops(size, perHost);
  return exchange(rounds, hops, hops, chunksLeaving / size);
}

CostTerms bcubeCost(int size, int perHost) {
  int levels = 0;
  int messages = 0;
  double operands = 0;
  for (int block = size; block > 1; ++levels) {
    const int radix = collectives::bcubeRadix(block);
    messages += radix - 1;
    operands += static_cast<double>(block) / size;
    block /= radix;
  }
  const double raw = levels > 1 ? allBut(1, collectives::bcubeRadix(size)) / allBut(1, size) : 1;
  return exchange(levels, levels, messages, perHost * allBut(1, size), operands, raw);
}

CostTerms binomialCost(int size, int /*perHost*/) {
  const int rounds = collectives::ceilLog2(size);
  return rooted(rounds, collectives::floorLog2(size), rounds, rounds);
}

CostTerms binomialPartsCost(int size, int perHost) {
  const int rounds = collectives::ceilLog2(size);
  const int remote = remoteHops(size, perHost);
  return rooted(rounds, std::min(collectives::floorLog2(size), remote), remote, allBut(1, size));
}

CostTerms twoTreeBroadcastCost(int size, int perHost) {
  const int depth = collectives::ceilLog2(size);
  return {.rounds = depth,
          .hops = depth,
          .messages = std::min(size - 1, 2 * depth - 1),
          .path = static_cast<double>(perHost) * depth,
          .volume = static_cast<double>(perHost),
          .pacing = Pacing::kCoupled};
}

CostTerms twoTreeReduceCost(int size, int perHost) {
  CostTerms terms = twoTreeBroadcastCost(size, perHost);
  terms.rounds *= 2;
  return terms;
}

CostTerms directCost(int size, int perHost) {
  return exchange(1, 1, size - perHost, static_cast<double>(perHost) * (size - perHost), size);
}

CostTerms directPartsCost(int size, int perHost) {
  return exchange(1, 1, size - perHost, perHost * allBut(perHost, size), 1);
}

CostTerms starCost(int size, int perHost) {
  return rooted(1, 1, size - perHost, size - perHost, size);
}

CostTerms starPartsCost(int size, int perHost) {
  return rooted(1, 1, size - perHost, allBut(perHost, size));
}

}  // namespace wigwag::detail::cost
