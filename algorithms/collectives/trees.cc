#include <algorithm>

#include "algorithms/collectives/phases.h"

namespace wigwag::detail::collectives {
namespace {

// One round of a binomial tree, whose nodes are counted from the root. It joins each multiple of
// 2 * `distance` to its child, `distance` further on, and that child heads `distance` nodes.
struct BinomialEdge {
  BinomialEdge(const Team& team, int distance) {
    const int node = team.wrap(team.me() - team.root());
    const int childNode = node | distance;
    const bool exists = node % distance == 0 && childNode < team.size();
    isChild = exists && node == childNode;
    isParent = exists && node != childNode;
    if (exists) {
      peer = team.rankOf(team.root() + (node ^ distance));
      subtreeBegin = team.root() + childNode;
      subtreeEnd = team.root() + std::min(childNode + distance, team.size());
    }
  }

  bool isChild = false;
  bool isParent = false;
  int peer = -1;
  int subtreeBegin = 0;  // the members below the edge
  int subtreeEnd = 0;
};

int longestBinomialEdge(const Team& team) { return (1 << ceilLog2(team.size())) / 2; }

// One of two binary trees below the root, each of which carries half of the chunks. Node 0 is the
// root, node 1 its only child, and node k has the children 2k and 2k + 1. The second tree counts
// the members backwards, so the inner nodes of one tree are leaves of the other.
class HalfTree {
 public:
  HalfTree(const Team& team, int half) : team_(team), direction_(half == 0 ? 1 : -1) {
    const Chunks all = team.allChunks();
    chunks_ = half == 0 ? all.first(all.size() / 2) : all.subspan(all.size() / 2);
  }

  Chunks chunks() const { return chunks_; }
  int node() const { return team_.wrap(direction_ * (team_.me() - team_.root())); }
  int rankOf(int node) const { return team_.rankOf(team_.root() + direction_ * node); }

  // Whether `node` is in the tree, `depth` edges from the root.
  bool has(int node, int depth) const { return node < team_.size() && ceilLog2(node + 1) == depth; }

 private:
  const Team& team_;
  int direction_;
  Chunks chunks_;
};

}  // namespace

// Each round, half of the members that are left pass their partial sum to the other half.
// ceil(log2(size)) rounds, and the root receives the whole buffer in each.
void binomialReduce(ScheduleBuilder& steps, const Team& team) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const BinomialEdge edge(team, distance);
    if (edge.isChild) {
      steps.send(edge.peer, team.allChunks());
    } else if (edge.isParent) {
      steps.receiveReduce(edge.peer, team.allChunks());
    }
    steps.nextRound();
  }
}

// Each round, every member that has the data passes it to one that has not.
void binomialBroadcast(ScheduleBuilder& steps, const Team& team) {
  for (int distance = longestBinomialEdge(team); distance > 0; distance /= 2) {
    const BinomialEdge edge(team, distance);
    if (edge.isChild) {
      steps.receive(edge.peer, team.allChunks());
    } else if (edge.isParent) {
      steps.send(edge.peer, team.allChunks());
    }
    steps.nextRound();
  }
}

// A child passes up the parts of its whole subtree. The root receives each part once, in
// ceil(log2(size)) messages.
void binomialGather(ScheduleBuilder& steps, const Team& team) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const BinomialEdge edge(team, distance);
    for (int member = edge.subtreeBegin; member < edge.subtreeEnd; ++member) {
      if (edge.isChild) {
        steps.send(edge.peer, team.partOf(member));
      } else {
        steps.receive(edge.peer, team.partOf(member));
      }
    }
    steps.nextRound();
  }
}

void binomialScatter(ScheduleBuilder& steps, const Team& team) {
  for (int distance = longestBinomialEdge(team); distance > 0; distance /= 2) {
    const BinomialEdge edge(team, distance);
    for (int member = edge.subtreeBegin; member < edge.subtreeEnd; ++member) {
      if (edge.isChild) {
        steps.receive(edge.peer, team.partOf(member));
      } else {
        steps.send(edge.peer, team.partOf(member));
      }
    }
    steps.nextRound();
  }
}

// Partial sums climb both trees, a level at a time. No member receives or sends more than one
// buffer's worth, so once the executor's slices fill the trees they run at the full rate of a link,
// after a delay that is only logarithmic. Two children add to one sum, so they take turns.
void twoTreeReduce(ScheduleBuilder& steps, const Team& team) {
  for (int depth = ceilLog2(team.size()); depth > 0; --depth) {
    for (const int side : {0, 1}) {
      for (const HalfTree& tree : {HalfTree(team, 0), HalfTree(team, 1)}) {
        const int child = 2 * tree.node() + side;
        if (tree.has(tree.node(), depth) && tree.node() % 2 == side) {
          steps.send(tree.rankOf(tree.node() / 2), tree.chunks());
        } else if (tree.has(child, depth)) {
          steps.receiveReduce(tree.rankOf(child), tree.chunks());
        }
      }
      steps.nextRound();
    }
  }
}

void twoTreeBroadcast(ScheduleBuilder& steps, const Team& team) {
  for (int depth = 1; depth <= ceilLog2(team.size()); ++depth) {
    for (const HalfTree& tree : {HalfTree(team, 0), HalfTree(team, 1)}) {
      if (tree.has(tree.node(), depth)) {
        steps.receive(tree.rankOf(tree.node() / 2), tree.chunks());
      }
      for (const int child : {2 * tree.node(), 2 * tree.node() + 1}) {
        if (tree.has(child, depth)) {
          steps.send(tree.rankOf(child), tree.chunks());
        }
      }
    }
    steps.nextRound();
  }
}

}  // namespace wigwag::detail::collectives
