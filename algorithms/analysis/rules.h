#pragma once

#include <stdexcept>
#include <string_view>

#include "algorithms/schedule.h"
#include "core/collective.h"

namespace wigwag::detail {

// Ends a verification. It never leaves findFault.
class ScheduleFault : public std::runtime_error {
 public:
  ScheduleFault(int rank, int round, std::string_view what);
};

// Which buffers a collective gives each rank. This repeats schedule.h on purpose: a verifier that
// asked the builder would share its mistakes.
struct BufferRules {
  Collective collective;
  int size;
  int root;

  bool isAlltoall() const {
    return collective == Collective::kAlltoall || collective == Collective::kAlltoallv;
  }

  bool hasInput(int rank, int chunk) const {
    if (collective == Collective::kBroadcast || collective == Collective::kScatter) {
      return rank == root;
    }
    const bool onlyOwn = collective == Collective::kAllgather || collective == Collective::kGather;
    return !onlyOwn || chunk == rank;
  }

  bool hasOutput(int rank, int chunk) const {
    if (collective == Collective::kReduce || collective == Collective::kGather) {
      return rank == root;
    }
    const bool onlyOwn =
        collective == Collective::kReduceScatter || collective == Collective::kScatter;
    return !onlyOwn || chunk == rank;
  }
};

// The rules that need no data: order, ranges, and who may touch what. `model` is another rank's
// schedule, with which this one must agree. Throws ScheduleFault.
void checkForm(const BufferRules& rules, int rank, const Schedule& schedule, const Schedule& model);

constexpr bool isTransfer(StepKind kind) {
  return kind != StepKind::kCopy && kind != StepKind::kReduce;
}

}  // namespace wigwag::detail
