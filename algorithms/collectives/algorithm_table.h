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
  int (*wideSlots)(int size) = nullptr;  // if it reduces: its scratch, with wide partial sums

  explicit operator bool() const { return addSteps != nullptr; }

  // Whether any of `size` members passes on a sum that it has made. None does in the first round.
  bool forwards(int size) const { return costTerms(size, 1).forwarded() > 0; }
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

  // Whether all members finish all chunks, and not each its own part.
  bool finishesEverywhere() const {
    return traitsOf(collective).output == BufferShape::kWhole && !second;
  }

  // Whether `size` ranks with no hierarchy need wide values. One round has no partial sums.
  bool isWide(Rounding rounding, int size) const {
    return rounding != Rounding::kAtEachStep && first.costTerms(size, 1).rounds > 1;
  }
  int slots(Rounding rounding, int size) const {
    return isWide(rounding, size) ? first.wideSlots(size) : scratchSlots(size);
  }

  void addSteps(ScheduleBuilder& steps, const Team& team) const;
};

// Every schedule that `collective` has. Only a reduction has any that round less than at each step.
std::vector<AlgorithmId> algorithmsFor(Collective collective,
                                       Rounding rounding = Rounding::kAtEachStep);

// Throws ArgumentError unless `id` is one of algorithmsFor(collective).
const AlgorithmEntry& methodOf(Collective collective, AlgorithmId id);

// Whether chunk r is rank r's part of the buffer, rather than a cut of the schedule's choosing.
constexpr bool hasRankParts(Collective collective) {
  const CollectiveTraits traits = traitsOf(collective);
  return traits.gathers() || traits.scatters() || traits.exchanges();
}

}  // namespace wigwag::detail::collectives
