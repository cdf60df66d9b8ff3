#include "algorithms/collectives/phases.h"

namespace wigwag::detail::collectives {

// Each hop passes one partial sum to the right, so after size - 1 hops a member holds its finished
// part. Least possible traffic, but latency grows with the number of members. If one member's
// part is everything, this is a reduction along a chain.
void ringReduceScatter(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int hop = 1; hop < team.size(); ++hop) {
    steps.send(team.rankOf(me + 1), team.partOf(me - hop));
    steps.receiveReduce(team.rankOf(me - 1), team.partOf(me - hop - 1));
    steps.nextRound();
  }
}

// Each hop passes on the part that arrived last. If one member's part is everything, this is a
// broadcast along a chain.
void ringAllgather(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int hop = 1; hop < team.size(); ++hop) {
    steps.send(team.rankOf(me + 1), team.partOf(me - hop + 1));
    steps.receive(team.rankOf(me - 1), team.partOf(me - hop));
    steps.nextRound();
  }
}

// In round d a member sends to the one d places to its right. The cost of a ring, but nothing is
// forwarded, so there are no partial sums to keep; the price is a connection to every member.
void pairwiseReduceScatter(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(me + distance), team.partOf(me + distance));
    steps.receiveReduce(team.rankOf(me - distance), team.partOf(me));
    steps.nextRound();
  }
}

void pairwiseAllgather(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(me + distance), team.partOf(me));
    steps.receive(team.rankOf(me - distance), team.partOf(me - distance));
    steps.nextRound();
  }
}

// No member ever has two senders at once, which keeps the switches' queues short.
void pairwiseAlltoall(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    const Chunks chunk(&distance, 1);
    steps.send(team.rankOf(me + distance), chunk);
    steps.receive(team.rankOf(me - distance), chunk);
    steps.nextRound();
  }
}

}  // namespace wigwag::detail::collectives
