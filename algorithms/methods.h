#pragma once

#include <cstdint>
#include <vector>

#include "algorithms/effort.h"
#include "algorithms/hosts.h"
#include "algorithms/recipe.h"
#include "algorithms/schedule_builder.h"
#include "algorithms/team.h"
#include "core/collective.h"

namespace wigwag::detail {

// One phase of a collective: its steps, and what they cost.
struct Piece {
  void (*addSteps)(ScheduleBuilder&, const Team&) = nullptr;
  EffortFormula effort = nullptr;

  explicit operator bool() const { return addSteps != nullptr; }
};

// How a team cuts its data into chunks, and whose shares they are.
enum class ChunkCut : std::uint8_t {
  kWhole,   // one chunk, the root's
  kHalves,  // two chunks, both the root's
  kShares,  // one chunk for each member
};

// One way to do one collective: one piece, or two in a row. In a reduction the first does all the
// arithmetic.
struct Method {
  Collective collective{};
  Algorithm algorithm{};
  ChunkCut cut{};
  int (*scratchSlots)(int size) = nullptr;
  Piece first;
  Piece second;

  int chunks(int size) const;
  int rounds(int size) const;
  void addSteps(ScheduleBuilder& steps, const Team& team) const;
};

// Every schedule that `collective` has.
std::vector<Recipe> recipesFor(Collective collective);

// Throws ArgumentError unless `recipe` is one of recipesFor(collective).
const Method& methodOf(Collective collective, Recipe recipe);

// Whether chunk r is rank r's part of the buffer, rather than a cut of the schedule's choosing.
constexpr bool hasRankParts(Collective collective) {
  return collective != Collective::kAllreduce && collective != Collective::kReduce &&
         collective != Collective::kBroadcast && collective != Collective::kBarrier;
}

}  // namespace wigwag::detail
