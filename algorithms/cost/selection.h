#pragma once

// cost/ chooses the algorithm for a call. `estimateSeconds` (cost.h) prices one algorithm from its
// `CostTerms` and a `NetworkModel`. A `Selector` does that for all of them when a group forms, from
// the `Topology` that the ranks have agreed on. These are pure functions, with no threads or locks.

#include <wigwag/options.h>
#include <wigwag/reduction.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "algorithms/collectives/algorithm_id.h"
#include "algorithms/schedule/schedule.h"
#include "core/collective.h"
#include "core/data_path.h"
#include "core/data_type.h"

namespace wigwag::detail::cost {

// What the ranks agreed on at set-up. Every choice comes from this, so all ranks choose alike.
struct Topology {
  // For each rank, its host, numbered from 0 in order of first appearance. Ranks of one host talk
  // through shared memory. They need not be adjacent, nor equally many on each host.
  std::vector<int> hostOf;
  Algorithm forced = Algorithm::kAuto;
  bool reproducible = false;
  LinkCost remote = kSocketCost;  // of the slowest link that any rank has
  // Several ranks share a host's link to the network, and its wire is the limit.
  bool sharesSlowLinks = false;

  int size() const { return static_cast<int>(hostOf.size()); }
};

// How a reduction of `type` with `op` rounds. Only bfloat16 has the range of float32, so only its
// partial sums can be rounded without overflowing. A partial product could still underflow.
constexpr collectives::Rounding roundingOf(DataType type, ReduceOp op) {
  const bool rounds = op == ReduceOp::kSum || op == ReduceOp::kAverage ||
                      op == ReduceOp::kPremultipliedSum || op == ReduceOp::kProduct;
  if (!rounds || !isNarrowFloat(type)) return collectives::Rounding::kAtEachStep;
  return type == DataType::kBFloat16 && op != ReduceOp::kProduct ? collectives::Rounding::kPerHost
                                                                 : collectives::Rounding::kOnce;
}

// Prices every schedule at every power of two, once, so that a call only looks its choice up.
class Selector {
 public:
  // With a `rounding` other than the default, it chooses only for reductions.
  explicit Selector(const Topology& topology,
                    collectives::Rounding rounding = collectives::Rounding::kAtEachStep);

  // The cheapest schedule: of the forced algorithm, if that serves `collective`. Reproducible mode
  // overrules it for a reduction. `bytes` is the whole of the larger buffer at the root, and is
  // ignored for alltoallv.
  collectives::AlgorithmId choose(Collective collective, std::size_t bytes) const noexcept {
    // The nearest power of two.
    const std::size_t capped = std::min(bytes, std::size_t{1} << (kSizes - 1));
    return choices_[static_cast<std::size_t>(collective)]
                   [std::bit_width((capped + capped / 3) / 2)];
  }

 private:
  static constexpr std::size_t kSizes = 37;

  std::array<std::array<collectives::AlgorithmId, kSizes>, kCollectiveCount> choices_;
};

// The steps of `rank`. Throws ArgumentError if `collective` has no such algorithm, or there is no
// such rank or root. A collective without a root ignores `root`.
schedule::Schedule buildSchedule(const Topology& topology, Collective collective,
                                 collectives::AlgorithmId id, int rank, int root);

}  // namespace wigwag::detail::cost
