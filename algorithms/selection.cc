#include "algorithms/selection.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <limits>
#include <utility>

#include "algorithms/cost.h"
#include "algorithms/hierarchy.h"
#include "algorithms/methods.h"

namespace wigwag::detail {
namespace {

// A schedule displaces an earlier one only below this fraction of its cost. With much data the
// margin is wider: the closed forms leave out what congestion control takes from flows that meet on
// one link, and the earlier schedules have fewer of those.
constexpr double clearlyCheaper(double bytes) { return bytes < (1 << 20) ? 0.98 : 0.95; }

std::vector<Recipe> candidatesFor(Collective collective, const Topology& topology,
                                  const HostShape& shape) {
  std::vector<Recipe> recipes = recipesFor(collective);
  const Algorithm wanted =
      topology.reproducible && reduces(collective) ? Algorithm::kDirect : topology.forced;
  const auto isWanted = [&](Recipe recipe) { return recipe.family() == wanted; };
  if (std::any_of(recipes.begin(), recipes.end(), isWanted)) {
    std::erase_if(recipes, [&](Recipe recipe) { return !isWanted(recipe); });
  } else if (shape.hosts == 1 || shape.mostPerHost == 1) {
    std::erase_if(recipes, [](Recipe recipe) { return recipe.hierarchical; });
  }
  return recipes;
}

// All ranks as one team. Those of a host are neighbours, which keeps short hops in shared memory.
// But a direct reduction promises rank order, and an alltoall counts its distances in ranks.
Team wholeTeam(const Method& method, const HostMap& hosts, int self, int root) {
  const bool inRankOrder = method.algorithm == Algorithm::kDirect ||
                           method.collective == Collective::kAlltoall ||
                           method.collective == Collective::kAlltoallv;
  const int size = hosts.shape().ranks;
  Team team(self, root);
  for (int member = 0; member < size; ++member) {
    const int rank = inRankOrder ? member : hosts.ranks()[member];
    team.addMember(rank);
    if (method.cut == ChunkCut::kShares) {
      team.addChunk(rank);
    } else if (rank == root) {
      for (int chunk = 0; chunk < method.chunks(size); ++chunk) {
        team.addChunk(chunk);
      }
    }
  }
  return team;
}

}  // namespace

Selector::Selector(const Topology& topology) {
  const HostShape shape = HostMap(topology.hostOf).shape();
  NetworkModel network;
  if (topology.isLoopback) network.takeLoopback();
  if (topology.reproducible) network.takeReproducibleScratch(shape.ranks);
  for (std::size_t index = 0; index < kCollectives; ++index) {
    const auto collective = static_cast<Collective>(index);
    // The ranks of an alltoallv pass different sizes, and must still choose alike.
    const bool sized = collective != Collective::kAlltoallv && collective != Collective::kBarrier;
    std::array<double, kSizes> least{};
    least.fill(std::numeric_limits<double>::infinity());

    for (const Recipe recipe : candidatesFor(collective, topology, shape)) {
      const Method& method = methodOf(collective, recipe);
      for (std::size_t size = 0; size < kSizes; ++size) {
        const double bytes = sized ? static_cast<double>(std::size_t{1} << size) : 0;
        const double seconds = estimateSeconds(method, recipe.hierarchical, shape, bytes, network);
        if (seconds < clearlyCheaper(bytes) * least[size]) {
          least[size] = seconds;
          choices_[index][size] = recipe;
        }
      }
    }
  }
}

Schedule buildSchedule(const Topology& topology, Collective collective, Recipe recipe, int rank,
                       int root) {
  const int size = topology.size();
  root = hasRoot(collective) ? root : 0;
  if (rank < 0 || rank >= size || root < 0 || root >= size) {
    throw ArgumentError(
        fmt::format("no schedule for rank {} and root {} among {} ranks", rank, root, size));
  }
  const Method& method = methodOf(collective, recipe);
  const HostMap hosts(topology.hostOf);
  if (recipe.hierarchical) {
    return buildHierarchical(method, hosts, topology.hostOf[rank], rank, root);
  }
  ScheduleBuilder steps(collective, method.chunks(size), rank, root);
  method.addSteps(steps, wholeTeam(method, hosts, rank, root));
  return std::move(steps).build(method.scratchSlots(size));
}

}  // namespace wigwag::detail
