#include <algorithm>
#include <vector>

#include "algorithms/collectives/phases.h"

namespace wigwag::detail::collectives {
namespace {

// The teams that this member joins in a BCube. At each level its block of members splits into
// `radix` smaller blocks, and it exchanges with the member at its own position in each, who stands
// for that block's parts.
std::vector<Team> bcubeLevels(const Team& team) {
  const int self = team.rankOf(team.me());
  std::vector<Team> levels;
  for (int block = team.size(); block > 1; block /= bcubeRadix(block)) {
    const int start = team.me() / block * block;
    const int stride = block / bcubeRadix(block);
    Team& level = levels.emplace_back(self, self);
    for (int first = start; first < start + block; first += stride) {
      level.addMember(team.rankOf(first + team.me() % stride));
      for (const int chunk : team.partsOf(first, stride)) {
        level.addChunk(chunk);
      }
    }
  }
  return levels;
}

}  // namespace

// Partners at distances 1, 2, 4, ... swap everything and both reduce it. The fewest rounds, but the
// whole buffer travels in each. Members beyond the largest power of two first hand their input to
// one below it, and get the result back: two more rounds.
void recursiveDoublingAllreduce(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  const int core = 1 << floorLog2(team.size());
  const bool hasSurplus = core < team.size();
  const Chunks all = team.allChunks();

  if (hasSurplus) {
    if (me >= core) {
      steps.send(team.rankOf(me - core), all);
    } else if (me + core < team.size()) {
      steps.receiveReduce(team.rankOf(me + core), all);
    }
    steps.nextRound();
  }
  for (int distance = 1; distance < core; distance *= 2) {
    const int partner = me ^ distance;
    if (me < core) {
      steps.send(team.rankOf(partner), all);
      steps.receiveOperand(team.rankOf(partner), all);
    }
    steps.nextRound();
    steps.reduce(all, me < partner ? 0 : 1);
  }
  if (me < core) steps.markFinished(all);
  if (hasSurplus) {
    if (me >= core) {
      steps.receive(team.rankOf(me - core), all);
    } else if (me + core < team.size()) {
      steps.send(team.rankOf(me + core), all);
    }
    steps.nextRound();
  }
}

// A member holds partial sums for the parts that start at its own. Each round it passes the far
// half of them to the member whose near half they are. Counting around a circle, not by the bits of
// a number, gives a ring's traffic in ceil(log2(size)) rounds for any size.
void halvingReduceScatter(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int held = team.size(); held > 1; held = (held + 1) / 2) {
    const int kept = (held + 1) / 2;
    for (int part = 0; part < held - kept; ++part) {
      steps.send(team.rankOf(me + kept), team.partOf(me + kept + part));
      steps.receiveReduce(team.rankOf(me - kept), team.partOf(me + part));
    }
    steps.nextRound();
  }
}

// A member holds the parts that start at its own, and doubles them each round from the member that
// holds the next ones. A ring's traffic in ceil(log2(size)) rounds, for any size.
void bruckAllgather(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int held = 1; held < team.size(); held *= 2) {
    for (int part = 0; part < std::min(held, team.size() - held); ++part) {
      steps.send(team.rankOf(me - held), team.partOf(me + part));
      steps.receive(team.rankOf(me + held), team.partOf(me + held + part));
    }
    steps.nextRound();
  }
}

// A chunk makes one hop for each bit of its distance: ceil(log2(size)) messages, each with half the
// buffer. It rests in scratch and in the output by turns, so that it never lands where its
// predecessor is leaving from, and its last hop ends in the output.
void bruckAlltoall(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int hop = 1; hop < team.size(); hop *= 2) {
    for (int distance = hop; distance < team.size(); distance = (distance + 1) | hop) {
      const Chunks chunk(&distance, 1);
      const int laterHops = std::popcount(static_cast<unsigned>(distance / hop / 2));
      steps.send(team.rankOf(me + hop), chunk);
      if (laterHops % 2 == 0) {
        steps.receive(team.rankOf(me - hop), chunk);
      } else {
        steps.receiveInTransit(team.rankOf(me - hop), chunk);
      }
    }
    steps.nextRound();
  }
}

// Signals at distances 1, 2, 4, ... double the number of members that each one knows to be there.
void disseminationBarrier(ScheduleBuilder& steps, const Team& team) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    steps.send(team.rankOf(team.me() + distance), team.allChunks());
    steps.receive(team.rankOf(team.me() - distance), team.allChunks());
    steps.nextRound();
  }
}

int bcubeRadix(int size) {
  if (size % 4 == 0) {
    return 4;
  }
  for (int factor = 2; factor * factor <= size; ++factor) {
    if (size % factor == 0) {
      return factor;
    }
  }
  return size;
}

// A direct reduce-scatter along each dimension of a grid, whose sides are the factors of the size.
// A ring's traffic; with sides of 4, half the rounds of halving for three times the messages in
// each.
void bcubeReduceScatter(ScheduleBuilder& steps, const Team& team) {
  for (const Team& level : bcubeLevels(team)) {
    directReduceScatter(steps, level);
  }
}

void bcubeAllgather(ScheduleBuilder& steps, const Team& team) {
  const std::vector<Team> levels = bcubeLevels(team);
  for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
    directAllgather(steps, *level);
  }
}

}  // namespace wigwag::detail::collectives
