#include "algorithms/cost/selection.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <limits>
#include <utility>

#include "algorithms/collectives/algorithm_table.h"
#include "algorithms/collectives/hierarchy.h"
#include "algorithms/cost/cost.h"
#include "core/reduce/float_mode.h"

namespace wigwag::detail::cost {
namespace {

// A schedule displaces an earlier one only below this fraction of its cost. With much data the
// margin is wider: the closed forms leave out what congestion control takes from flows that meet on
// one link, and the earlier schedules have fewer of those.
constexpr double clearlyCheaper(double bytes) { return bytes < (1 << 20) ? 0.98 : 0.95; }

// A schedule that forwards no partial sums sends nothing wide, and so would win among any number of
// hosts. But it connects each to all the others, so narrow floats use it only among this many.
constexpr int kMostConnected = 32;

// From this size, bfloat16 takes such a schedule even where a wide one is faster on an idle
// network. Below it, their many messages would take up to several times as long.
constexpr double kLeastBytesKeptNarrow = 256 << 10;

bool needsTooManyPeers(const collectives::AlgorithmEntry& entry, collectives::AlgorithmId id,
                       const algorithms::HostShape& shape) {
  // Only a ring has many messages for one peer.
  const int messages =
      entry.first.costTerms(id.hierarchical ? shape.hosts : shape.ranks, 1).messages;
  return id.rounding != collectives::Rounding::kAtEachStep && id.algorithm != Algorithm::kRing &&
         messages >= kMostConnected;
}

// Whether bfloat16 would put more bytes on the network than it has to.
bool wastesBytes(const collectives::AlgorithmEntry& entry, collectives::AlgorithmId id,
                 const algorithms::HostShape& shape) {
  if (id.rounding != collectives::Rounding::kPerHost || shape.hosts == 1 ||
      shape.hosts > kMostConnected)
    return false;
  return id.hierarchical ? collectives::Hierarchy(entry, id.rounding, shape).wideHostSums
                         : shape.mostPerHost > 1 || entry.first.forwards(shape.ranks);
}

std::vector<collectives::AlgorithmId> candidatesFor(Collective collective,
                                                    collectives::Rounding rounding,
                                                    const Topology& topology,
                                                    const algorithms::HostShape& shape) {
  std::vector<collectives::AlgorithmId> candidates =
      collectives::algorithmsFor(collective, rounding);
  const Algorithm wanted =
      topology.reproducible && reduces(collective) ? Algorithm::kDirect : topology.forced;
  const auto isWanted = [&](collectives::AlgorithmId id) { return id.family() == wanted; };
  if (std::any_of(candidates.begin(), candidates.end(), isWanted)) {
    std::erase_if(candidates, [&](collectives::AlgorithmId id) { return !isWanted(id); });
  } else {
    const bool isFlat = shape.hosts == 1 || shape.mostPerHost == 1;
    std::erase_if(candidates, [&](collectives::AlgorithmId id) {
      return (isFlat && id.hierarchical) ||
             needsTooManyPeers(collectives::methodOf(collective, id), id, shape);
    });
  }
  return candidates;
}

// All ranks as one team. Those of a host are neighbours, which keeps short hops in shared memory.
// But a direct reduction promises rank order, and an alltoall counts its distances in ranks.
schedule::Team wholeTeam(const collectives::AlgorithmEntry& entry, const algorithms::HostMap& hosts,
                         int self, int root) {
  const bool inRankOrder =
      entry.algorithm == Algorithm::kDirect || traitsOf(entry.collective).exchanges();
  const int size = hosts.shape().ranks;
  schedule::Team team(self, root);
  for (int member = 0; member < size; ++member) {
    const int rank = inRankOrder ? member : hosts.ranks()[member];
    team.addMember(rank);
    if (entry.cut == collectives::ChunkCut::kShares) {
      team.addChunk(rank);
    } else if (rank == root) {
      for (int chunk = 0; chunk < entry.chunks(size); ++chunk) {
        team.addChunk(chunk);
      }
    }
  }
  return team;
}

}  // namespace

Selector::Selector(const Topology& topology, collectives::Rounding rounding) {
  // All ranks must choose alike, so their costs must round alike.
  const reduce::DefaultFloatMode mode;
  const algorithms::HostShape shape = algorithms::HostMap(topology.hostOf).shape();
  NetworkModel network;
  network.remote = LinkModel::of(topology.remote, kLaneCreditBytes);
  if (topology.reproducible) network.takeReproducibleScratch(shape.ranks);
  for (std::size_t index = 0; index < choices_.size(); ++index) {
    const auto collective = static_cast<Collective>(index);
    // The ranks of an alltoallv pass different sizes, and must still choose alike.
    const bool sized = traitsOf(collective).movesData() && !traitsOf(collective).hasOwnCounts;
    std::array<double, kSizes> least{};
    least.fill(std::numeric_limits<double>::infinity());

    for (const collectives::AlgorithmId id : candidatesFor(collective, rounding, topology, shape)) {
      const collectives::AlgorithmEntry& entry = collectives::methodOf(collective, id);
      const double penalty = wastesBytes(entry, id, shape) ? 1e6 : 1;  // a forced one still serves
      for (std::size_t size = 0; size < kSizes; ++size) {
        const double bytes = sized ? static_cast<double>(std::size_t{1} << size) : 0;
        const double seconds = estimateSeconds(entry, id, shape, bytes, network) *
                               (bytes < kLeastBytesKeptNarrow ? 1 : penalty);
        if (seconds < clearlyCheaper(bytes) * least[size]) {
          least[size] = seconds;
          choices_[index][size] = id;
        }
      }
    }
  }
}

schedule::Schedule buildSchedule(const Topology& topology, Collective collective,
                                 collectives::AlgorithmId id, int rank, int root) {
  const int size = topology.size();
  root = hasRoot(collective) ? root : 0;
  if (rank < 0 || rank >= size || root < 0 || root >= size) {
    throw ArgumentError(
        fmt::format("no schedule for rank {} and root {} among {} ranks", rank, root, size));
  }
  const collectives::AlgorithmEntry& entry = collectives::methodOf(collective, id);
  const algorithms::HostMap hosts(topology.hostOf);
  if (id.hierarchical) {
    return collectives::buildHierarchical(entry, id.rounding, hosts, topology.hostOf[rank], rank,
                                          root);
  }
  schedule::ScheduleBuilder steps(collective, entry.chunks(size), rank, root,
                                  entry.isWide(id.rounding, size));
  entry.addSteps(steps, wholeTeam(entry, hosts, rank, root));
  return std::move(steps).build(entry.slots(id.rounding, size));
}

}  // namespace wigwag::detail::cost
