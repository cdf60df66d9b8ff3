#include "algorithms/pieces.h"

namespace wigwag::detail {

// Each hop passes one partial sum to the right, so after size - 1 hops a member holds its finished
// share. Least possible traffic, but latency grows with the number of members. If one member's
// share is everything, this is a reduction along a chain.
void ringReduceScatter(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int hop = 1; hop < team.size(); ++hop) {
    steps.send(team.rankOf(me + 1), team.shareOf(me - hop));
    steps.receiveReduce(team.rankOf(me - 1), team.shareOf(me - hop - 1));
    steps.nextRound();
  }
}

// Each hop passes on the share that arrived last. If one member's share is everything, this is a
// broadcast along a chain.
void ringAllgather(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int hop = 1; hop < team.size(); ++hop) {
    steps.send(team.rankOf(me + 1), team.shareOf(me - hop + 1));
    steps.receive(team.rankOf(me - 1), team.shareOf(me - hop));
    steps.nextRound();
  }
}

// In round d a member sends to the one d places to its right. The cost of a ring, but nothing is
// forwarded, so there are no partial sums to keep; the price is a connection to every member.
void pairwiseReduceScatter(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(me + distance), team.shareOf(me + distance));
    steps.receiveReduce(team.rankOf(me - distance), team.shareOf(me));
    steps.nextRound();
  }
}

void pairwiseAllgather(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(me + distance), team.shareOf(me));
    steps.receive(team.rankOf(me - distance), team.shareOf(me - distance));
    steps.nextRound();
  }
}

// No member ever has two senders at once, which spares the switches' queues.
void pairwiseAlltoall(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    const Chunks chunk(&distance, 1);
    steps.send(team.rankOf(me + distance), chunk);
    steps.receive(team.rankOf(me - distance), chunk);
    steps.nextRound();
  }
}

}  // namespace wigwag::detail
