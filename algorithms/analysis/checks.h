#pragma once

// The two checks that `findFault` makes, and what they share.

#include <fmt/core.h>

#include <span>
#include <stdexcept>
#include <string_view>

#include "algorithms/schedule/schedule.h"
#include "core/collective.h"

namespace wigwag::detail::analysis {

// Ends a verification. It never leaves findFault.
struct ScheduleFault : std::runtime_error {
  ScheduleFault(int rank, int round, std::string_view what)
      : std::runtime_error(fmt::format("rank {}, round {}: {}", rank, round, what)) {}
};

// Which buffers a collective gives each rank. It does not ask the builder, whose mistakes it would
// then share.
struct BufferRules {
  Collective collective;
  int size;
  int root;
  CollectiveTraits traits = traitsOf(collective);

  bool holds(BufferShape shape, int rank, int chunk) const {
    if (shape == BufferShape::kWholeAtRoot) return rank == root;
    return shape != BufferShape::kOwnPart || chunk == rank;
  }
  bool hasInput(int rank, int chunk) const { return holds(traits.input, rank, chunk); }
  bool hasOutput(int rank, int chunk) const { return holds(traits.output, rank, chunk); }

  bool allowsChunks(int chunks) const {
    if (traits.gathers() || traits.scatters() || traits.exchanges()) return chunks == size;
    return traits.movesData() ? chunks >= 1 : chunks == 1;
  }
};

// The rules that need no data: order, ranges, and who may touch what. Throws ScheduleFault.
void checkForm(std::span<const schedule::Schedule> schedules, const BufferRules& rules);

// What the schedules compute. They must have passed `checkForm`. Throws ScheduleFault.
void checkResults(std::span<const schedule::Schedule> schedules, const BufferRules& rules,
                  bool inRankOrder, int mostRoundings);

}  // namespace wigwag::detail::analysis
