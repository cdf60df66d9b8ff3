#pragma once

#include <algorithm>
#include <cstdint>

namespace wigwag::detail::cost {

// What keeps a member from running ahead of the others.
enum class Pacing : std::uint8_t {
  kFree,     // nothing: data flows one way
  kCoupled,  // it is both early in one flow and late in another
  kInStep,   // it waits, in each round, for a member that is in the same round
};

// What one phase of an algorithm asks of the network, in closed form. Amounts of data are in units
// of all the team's chunks together.
struct CostTerms {
  int rounds = 0;       // exact: ranks outside the team wait this long
  int hops = 0;         // latencies, one after another
  int messages = 0;     // sent, or received, one after another
  double path = 0;      // data that crosses links one after another: the cost of a lone slice
  double volume = 0;    // data through the busiest link, one way: the cost of each further slice
  double operands = 0;  // data that goes through separate reductions, if the phase reduces
  Pacing pacing = Pacing::kFree;
  double raw = 0;  // the share of the data that travels unreduced, if more than one round's

  // The share of a reduction's data that is partial sums. Exact as to whether there are any.
  double forwarded() const { return 1 - std::max(raw, 1.0 / std::max(1, rounds)); }
};

// For `size` members, `perHost` of which share each link.
using CostFormula = CostTerms (*)(int size, int perHost);

CostTerms ringCost(int size, int perHost);
CostTerms chainCost(int size, int perHost);
CostTerms pairwiseCost(int size, int perHost);
CostTerms recursiveDoublingCost(int size, int perHost);
CostTerms halvingCost(int size, int perHost);
CostTerms bruckAlltoallCost(int size, int perHost);
CostTerms bcubeCost(int size, int perHost);
CostTerms binomialCost(int size, int perHost);
CostTerms binomialPartsCost(int size, int perHost);
CostTerms twoTreeReduceCost(int size, int perHost);
CostTerms twoTreeBroadcastCost(int size, int perHost);
CostTerms directCost(int size, int perHost);
CostTerms directPartsCost(int size, int perHost);
CostTerms starCost(int size, int perHost);
CostTerms starPartsCost(int size, int perHost);

}  // namespace wigwag::detail::cost
