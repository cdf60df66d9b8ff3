#pragma once

// The algorithms, and the table of those that serve each collective. A `Phase` adds the steps of
// one textbook algorithm (phases.h) for a team of ranks. An `AlgorithmEntry` is a row of the table:
// one phase or two, which make a whole collective. An `AlgorithmId` names a row, either as it is or
// between the hosts of a `Hierarchy`. Nothing here has state, so any thread may call it.

#include <cstdint>
#include <vector>

#include "algorithms/collectives/algorithm_id.h"
#include "algorithms/collectives/phases.h"
#include "algorithms/cost/cost_terms.h"
#include "algorithms/hosts.h"
#include "core/collective.h"

namespace wigwag::detail::collectives {

// One phase of a collective: its steps, and what they cost.
struct Phase {
  void (*addSteps)(ScheduleBuilder&, const Team&) = nullptr;
  cost::CostFormula costTerms = nullptr;

  explicit operator bool() const { return addSteps != nullptr; }
};

// How a team cuts its data into chunks, and who owns them.
enum class ChunkCut : std::uint8_t {
  kWhole,   // one chunk, the root's
  kHalves,  // two chunks, both the root's
  kShares,  // one chunk for each member
};

// One way to do one collective: one phase, or two in a row. In a reduction the first does all the
// arithmetic.
struct AlgorithmEntry {
  Collective collective{};
  Algorithm algorithm{};
  ChunkCut cut{};
  int (*scratchSlots)(int size) = nullptr;
  Phase first;
  Phase second;

  int chunks(int size) const;
  int rounds(int size) const;
  void addSteps(ScheduleBuilder& steps, const Team& team) const;
};

// Every schedule that `collective` has.
std::vector<AlgorithmId> algorithmsFor(Collective collective);

// Throws ArgumentError unless `id` is one of algorithmsFor(collective).
const AlgorithmEntry& methodOf(Collective collective, AlgorithmId id);

// Whether chunk r is rank r's part of the buffer, rather than a cut of the schedule's choosing.
constexpr bool hasRankParts(Collective collective) {
  const CollectiveTraits traits = traitsOf(collective);
  return traits.gathers() || traits.scatters() || traits.exchanges();
}

}  // namespace wigwag::detail::collectives
