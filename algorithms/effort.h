#pragma once

namespace wigwag::detail {

// What one piece of an algorithm asks of the network, in closed form. Amounts of data are in units
// of all the team's chunks together.
struct Effort {
  int rounds = 0;    // exact: ranks outside the team wait this long
  int hops = 0;      // latencies, one after another
  int messages = 0;  // sent, or received, by the busiest member
  double path = 0;   // data that crosses links one after another: the cost of a lone slice
  double volume =
      0;  // data through the busiest link, in one direction: the cost of each further one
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
