#pragma once

#include <cstdint>

namespace wigwag::detail {

// What keeps a member from running ahead of the others.
enum class Pacing : std::uint8_t {
  kFree,     // nothing: data flows one way
  kCoupled,  // it is both early in one flow and late in another
  kInStep,   // it waits, in each round, for a member that is in the same round
};

// What one piece of an algorithm asks of the network, in closed form. Amounts of data are in units
// of all the team's chunks together.
struct Effort {
  int rounds = 0;       // exact: ranks outside the team wait this long
  int hops = 0;         // latencies, one after another
  int messages = 0;     // sent, or received, one after another
  double path = 0;      // data that crosses links one after another: the cost of a lone slice
  double volume = 0;    // data through the busiest link, one way: the cost of each further slice
  double operands = 0;  // data that goes through separate reductions, if the piece reduces
  Pacing pacing = Pacing::kFree;
};

// For `size` members, `perHost` of which share each link.
using EffortFormula = Effort (*)(int size, int perHost);

Effort ringEffort(int size, int perHost);
Effort chainEffort(int size, int perHost);
Effort pairwiseEffort(int size, int perHost);
Effort recursiveDoublingEffort(int size, int perHost);
Effort halvingEffort(int size, int perHost);
Effort bruckAlltoallEffort(int size, int perHost);
Effort bcubeEffort(int size, int perHost);
Effort binomialEffort(int size, int perHost);
Effort binomialSharesEffort(int size, int perHost);
Effort twoTreeReduceEffort(int size, int perHost);
Effort twoTreeBroadcastEffort(int size, int perHost);
Effort directEffort(int size, int perHost);
Effort directSharesEffort(int size, int perHost);
Effort starEffort(int size, int perHost);
Effort starSharesEffort(int size, int perHost);

}  // namespace wigwag::detail
