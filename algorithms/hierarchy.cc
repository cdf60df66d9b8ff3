#include "algorithms/hierarchy.h"

#include <algorithm>
#include <utility>

#include "algorithms/pieces.h"

namespace wigwag::detail {
namespace {

// The teams that one rank works in.
class HierarchyTeams {
 public:
  HierarchyTeams(const Method& method, const HostMap& hosts, int lanes, int host, int rank,
                 int root)
      : method_(method), hosts_(hosts), lanes_(lanes), host_(host), rank_(rank), root_(root) {}

  // This host's ranks, where each leader's share is its whole lane.
  Team withinHost() const {
    Team team(rank_, root_);
    for (const int rank : hosts_.ranksOn(host_)) {
      team.addMember(rank);
      if (const int lane = laneLedBy(rank); lane >= 0) {
        for (int host = 0; host < hosts_.shape().hosts; ++host) {
          addShare(team, lane, host);
        }
      }
    }
    return team;
  }

  // The leaders of the lane that this rank leads. Empty if it leads none.
  Team betweenHosts() const {
    Team team(rank_, root_);
    if (const int lane = laneLedBy(rank_); lane >= 0) {
      for (int host = 0; host < hosts_.shape().hosts; ++host) {
        team.addMember(leaderOf(lane, host));
        addShare(team, lane, host);
      }
    }
    return team;
  }

  // The ranks of this host whose own parts travel in the same lane as this rank's, leader first.
  Team withinLane() const {
    const std::span<const int> ranks = hosts_.ranksOn(host_);
    const auto position = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
    Team team(rank_, ranks[position % lanes_]);
    for (auto index = position % lanes_; index < std::ssize(ranks); index += lanes_) {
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

  int leaderOf(int lane, int host) const {
    return hasRoot(method_.collective) && holdsRoot(host) ? root_ : hosts_.ranksOn(host)[lane];
  }

  int laneLedBy(int rank) const {
    for (int lane = 0; lane < lanes_; ++lane) {
      if (leaderOf(lane, host_) == rank) {
        return lane;
      }
    }
    return -1;
  }

  // Gives the newest member of `team` the chunks of `lane` that are the share of `host`.
  void addShare(Team& team, int lane, int host) const {
    const int perLane = method_.chunks(hosts_.shape().hosts);
    if (hasRankParts(method_.collective)) {
      const std::span<const int> ranks = hosts_.ranksOn(host);
      for (int index = lane; index < std::ssize(ranks); index += lanes_) {
        team.addChunk(ranks[index]);
      }
    } else if (method_.cut == ChunkCut::kShares) {
      team.addChunk(lane * perLane + host);
    } else if (holdsRoot(host)) {
      for (int chunk = 0; chunk < perLane; ++chunk) {
        team.addChunk(lane * perLane + chunk);
      }
    }
  }

  const Method& method_;
  const HostMap& hosts_;
  int lanes_;
  int host_;
  int rank_;
  int root_;
};

}  // namespace

Hierarchy::Hierarchy(const Method& method, const HostShape& shape) {
  const Collective collective = method.collective;
  // A method that does not cut its buffer is for small ones, where more lanes are only more
  // messages.
  const bool oneLane = hasRoot(collective) || method.cut == ChunkCut::kWhole;
  lanes = oneLane ? 1 : shape.fewestPerHost;
  chunks = hasRankParts(collective) ? shape.ranks : lanes * method.chunks(shape.hosts);

  // Without an output, a host's partial sums are in scratch too, beside any operands.
  scratchSlots = method.scratchSlots(shape.hosts);
  if (collective == Collective::kReduce || collective == Collective::kReduceScatter) {
    const int longestShare = hasRankParts(collective) ? (shape.mostPerHost + lanes - 1) / lanes : 1;
    const bool keepsOperands = method.first.effort(shape.hosts, 1).operands > 0;
    scratchSlots = chunks + (keepsOperands ? scratchSlots * longestShare : 0);
  }

  // With one lane, halving and doubling are binomial trees. Those make the leader copy the data
  // several times, so a pipeline between the hosts goes on as a chain within them.
  const bool pipelined = hasRoot(collective) && (method.algorithm == Algorithm::kRing ||
                                                 method.algorithm == Algorithm::kPipelinedTree);
  const EffortFormula effort = lanes == 1 ? binomialEffort : halvingEffort;
  if (reduces(collective) || collective == Collective::kBarrier) {
    merge = pipelined ? Piece{ringReduceScatter, chainEffort} : Piece{halvingReduceScatter, effort};
  }
  if (collective != Collective::kReduce && collective != Collective::kReduceScatter) {
    handOut = pipelined ? Piece{ringAllgather, chainEffort} : Piece{bruckAllgather, effort};
  }
}

Schedule buildHierarchical(const Method& method, const HostMap& hosts, int host, int rank,
                           int root) {
  const HostShape& shape = hosts.shape();
  const Hierarchy hierarchy(method, shape);
  const HierarchyTeams teams(method, hosts, hierarchy.lanes, host, rank, root);
  const Team local = teams.withinHost();
  const Team leaders = teams.betweenHosts();
  const bool someLeadNoLane = shape.mostPerHost > hierarchy.lanes;
  ScheduleBuilder steps(method.collective, hierarchy.chunks, rank, root);

  // A phase lasts as long as it does on the largest host.
  const auto withinHost = [&](const Piece& piece) {
    if (piece) {
      const int end = steps.round() + piece.effort(shape.mostPerHost, 1).rounds;
      piece.addSteps(steps, local);
      steps.skipToRound(end);
    }
  };

  if (method.collective == Collective::kAllgather && someLeadNoLane) {
    directGather(steps, teams.withinLane());
  }
  withinHost(hierarchy.merge);

  const int end = steps.round() + method.rounds(shape.hosts);
  if (leaders.includesMe()) {
    method.addSteps(steps, leaders);
  }
  steps.skipToRound(end);

  withinHost(hierarchy.handOut);
  if (method.collective == Collective::kReduceScatter && someLeadNoLane) {
    directScatter(steps, teams.withinLane());
  }
  return std::move(steps).build(hierarchy.scratchSlots);
}

}  // namespace wigwag::detail
