#include "algorithms/collectives/hierarchy.h"

#include <algorithm>
#include <utility>

namespace wigwag::detail::collectives {
namespace {

// The teams that one rank works in.
class HierarchyTeams {
 public:
  HierarchyTeams(const AlgorithmEntry& entry, const algorithms::HostMap& hosts, int lanes, int host,
                 int rank, int root)
      : entry_(entry), hosts_(hosts), rails_(lanes), host_(host), rank_(rank), root_(root) {}

  // This host's ranks, where each leader's part is its whole rail.
  Team withinHost() const {
    Team team(rank_, root_);
    for (const int rank : hosts_.ranksOn(host_)) {
      team.addMember(rank);
      if (const int rail = railLedBy(rank); rail >= 0) {
        for (int host = 0; host < hosts_.shape().hosts; ++host) {
          addPart(team, rail, host);
        }
      }
    }
    return team;
  }

  // The leaders of the rail that this rank leads. Empty if it leads none.
  Team betweenHosts() const {
    Team team(rank_, root_);
    if (const int rail = railLedBy(rank_); rail >= 0) {
      for (int host = 0; host < hosts_.shape().hosts; ++host) {
        team.addMember(leaderOf(rail, host));
        addPart(team, rail, host);
      }
    }
    return team;
  }

  // The ranks of this host whose own parts travel in the same rail as this rank's, leader first.
  Team withinRail() const {
    const std::span<const int> ranks = hosts_.ranksOn(host_);
    const auto position = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
    Team team(rank_, ranks[position % rails_]);
    for (auto index = position % rails_; index < std::ssize(ranks); index += rails_) {
      team.addMember(ranks[index]);
      team.addChunk(ranks[index]);
    }
    return team;
  }

 private:
  bool holdsRoot(int host) const {
    const std::span<const int> ranks = hosts_.ranksOn(host);
    return std::binary_search(ranks.begin(), ranks.end(), root_);
  }

  int leaderOf(int rail, int host) const {
    return hasRoot(entry_.collective) && holdsRoot(host) ? root_ : hosts_.ranksOn(host)[rail];
  }

  int railLedBy(int rank) const {
    for (int rail = 0; rail < rails_; ++rail) {
      if (leaderOf(rail, host_) == rank) {
        return rail;
      }
    }
    return -1;
  }

  // Gives the newest member of `team` the chunks of `rail` that are the part of `host`.
  void addPart(Team& team, int rail, int host) const {
    const int perRail = entry_.chunks(hosts_.shape().hosts);
    if (hasRankParts(entry_.collective)) {
      const std::span<const int> ranks = hosts_.ranksOn(host);
      for (int index = rail; index < std::ssize(ranks); index += rails_) {
        team.addChunk(ranks[index]);
      }
    } else if (entry_.cut == ChunkCut::kShares) {
      team.addChunk(rail * perRail + host);
    } else if (holdsRoot(host)) {
      for (int chunk = 0; chunk < perRail; ++chunk) {
        team.addChunk(rail * perRail + chunk);
      }
    }
  }

  const AlgorithmEntry& entry_;
  const algorithms::HostMap& hosts_;
  int rails_;
  int host_;
  int rank_;
  int root_;
};

}  // namespace

Hierarchy::Hierarchy(const AlgorithmEntry& entry, Rounding rounding,
                     const algorithms::HostShape& shape) {
  const Collective collective = entry.collective;
  const CollectiveTraits traits = traitsOf(collective);
  const bool someLackOutput = traits.reduces && traits.output != BufferShape::kWhole;
  // An algorithm that does not cut its buffer is for small ones, where more rails are only more
  // messages.
  const bool oneRail = hasRoot(collective) || entry.cut == ChunkCut::kWhole;
  lanes = oneRail ? 1 : shape.fewestPerHost;
  chunks = hasRankParts(collective) ? shape.ranks : lanes * entry.chunks(shape.hosts);

  wide = rounding != Rounding::kAtEachStep;
  // A second rounding is worth its error only where it leaves nothing wide on the network.
  const bool roundsHostSums = rounding == Rounding::kPerHost &&
                              !entry.first.forwards(shape.hosts) && !entry.finishesEverywhere();
  wideHostSums = wide && !roundsHostSums;

  // If they are wide or have no output, a host's partial sums are in scratch, beside any operands.
  scratchSlots = entry.scratchSlots(shape.hosts);
  const int longestPart = hasRankParts(collective) ? (shape.mostPerHost + lanes - 1) / lanes : 1;
  const bool keepsOperands = entry.first.costTerms(shape.hosts, 1).operands > 0;
  const int operands = keepsOperands ? scratchSlots * longestPart : 0;
  if (wide) {
    const int rail = entry.chunks(shape.hosts) * longestPart;
    // A sum that is rounded off moves to the output, or else to one more slot.
    const int rounded = !someLackOutput ? 0 : roundsHostSums ? rail : longestPart;
    scratchSlots = roundsHostSums && !someLackOutput ? std::max(rail, operands + 1)
                                                     : rail + operands + rounded;
  } else if (someLackOutput) {
    scratchSlots = chunks + operands;
  }

  // With one rail, halving and doubling are binomial trees. Those make the leader copy the data
  // several times, so a pipeline between the hosts goes on as a chain within them.
  const bool pipelined = hasRoot(collective) && (entry.algorithm == Algorithm::kRing ||
                                                 entry.algorithm == Algorithm::kPipelinedTree);
  const cost::CostFormula formula = lanes == 1 ? cost::binomialCost : cost::halvingCost;
  if (wide && lanes > 1) {
    merge = {pairwiseReduceScatter, cost::pairwiseCost};  // a rank holds sums of its own rail only
  } else if (traits.reduces || !traits.movesData()) {
    merge = pipelined ? Phase{ringReduceScatter, cost::chainCost}
                      : Phase{halvingReduceScatter, formula};
  }
  if (!someLackOutput) {
    handOut = pipelined ? Phase{ringAllgather, cost::chainCost} : Phase{bruckAllgather, formula};
  }
}

schedule::Schedule buildHierarchical(const AlgorithmEntry& entry, Rounding rounding,
                                     const algorithms::HostMap& hosts, int host, int rank,
                                     int root) {
  const algorithms::HostShape& shape = hosts.shape();
  const Hierarchy hierarchy(entry, rounding, shape);
  const HierarchyTeams teams(entry, hosts, hierarchy.lanes, host, rank, root);
  const Team local = teams.withinHost();
  const Team leaders = teams.betweenHosts();
  const bool someLeadNoRail = shape.mostPerHost > hierarchy.lanes;
  ScheduleBuilder steps(entry.collective, hierarchy.chunks, rank, root, hierarchy.wide);

  // A phase lasts as long as it does on the largest host.
  const auto withinHost = [&](const Phase& phase) {
    if (phase) {
      const int end = steps.round() + phase.costTerms(shape.mostPerHost, 1).rounds;
      phase.addSteps(steps, local);
      steps.skipToRound(end);
    }
  };

  if (traitsOf(entry.collective).gathers() && someLeadNoRail) {
    directGather(steps, teams.withinRail());
  }
  if (hierarchy.wide && hierarchy.merge.forwards(shape.mostPerHost)) steps.carryWideFrom(1);
  withinHost(hierarchy.merge);
  if (hierarchy.wideHostSums) steps.carryWideFrom(steps.round());
  for (int other = 1; !hierarchy.wideHostSums && other < leaders.size(); ++other) {
    steps.roundOff(leaders.partOf(leaders.me() + other));
  }

  const int end = steps.round() + entry.rounds(shape.hosts);
  if (leaders.includesMe()) {
    entry.addSteps(steps, leaders);
  }
  steps.skipToRound(end);
  steps.roundOff({});  // nothing travels wide from here on, also on a rank that leads no rail

  withinHost(hierarchy.handOut);
  if (traitsOf(entry.collective).scatters() && someLeadNoRail) {
    directScatter(steps, teams.withinRail());
  }
  return std::move(steps).build(hierarchy.scratchSlots);
}

}  // namespace wigwag::detail::collectives
