#include "algorithms/collectives/phases.h"
#include "algorithms/schedule/geometry.h"

// With one slice and no slots, directAllreduce is the one-shot allreduce of geometry.h, and
// directReduceScatter followed by directAllgather is the two-shot one. Both take their orders from
// there, so a reduction has the same bits here as in shared memory and on a GPU.
namespace wigwag::detail::collectives {
namespace {

// Sends `chunksOf(member)` to each other member, and reduces what they all have for this one.
template <class ChunksOf>
void exchangeAndReduce(ScheduleBuilder& steps, const Team& team, ChunksOf chunksOf) {
  const schedule::RankOrder order{team.size()};
  for (int distance = 1; distance < team.size(); ++distance) {
    const int peer = order.peer(team.me(), distance);
    steps.send(team.rankOf(peer), chunksOf(peer));
  }
  int ownPosition = 0;
  for (int position = 0; position < team.size(); ++position) {
    if (const int member = order.contributor(position); member == team.me()) {
      ownPosition = position;
    } else {
      steps.receiveOperand(team.rankOf(member), chunksOf(team.me()));
    }
  }
  steps.nextRound();
  steps.reduce(chunksOf(team.me()), ownPosition);
}

}  // namespace

// Everyone sends everything to everyone. One latency, for size - 1 times the buffer.
void directAllreduce(ScheduleBuilder& steps, const Team& team) {
  exchangeAndReduce(steps, team, [&](int /*member*/) { return team.allChunks(); });
}

// Each part goes straight to its owner. A ring's traffic, and each result is one reduction of the
// raw inputs, in order: the same bits however the buffer was cut, and rounded once.
void directReduceScatter(ScheduleBuilder& steps, const Team& team) {
  exchangeAndReduce(steps, team, [&](int member) { return team.partOf(member); });
}

void directAllgather(ScheduleBuilder& steps, const Team& team) {
  const schedule::RankOrder order{team.size()};
  for (int distance = 1; distance < team.size(); ++distance) {
    const int sender = order.peer(team.me(), team.size() - distance);
    steps.send(team.rankOf(order.peer(team.me(), distance)), team.partOf(team.me()));
    steps.receive(team.rankOf(sender), team.partOf(sender));
  }
  steps.nextRound();
}

void directGather(ScheduleBuilder& steps, const Team& team) {
  const int root = team.root();
  if (team.me() == root) {
    for (int distance = 1; distance < team.size(); ++distance) {
      steps.receive(team.rankOf(root + distance), team.partOf(root + distance));
    }
  } else {
    steps.send(team.rankOf(root), team.partOf(team.me()));
  }
  steps.nextRound();
}

void directScatter(ScheduleBuilder& steps, const Team& team) {
  const int root = team.root();
  if (team.me() == root) {
    for (int distance = 1; distance < team.size(); ++distance) {
      steps.send(team.rankOf(root + distance), team.partOf(root + distance));
    }
  } else {
    steps.receive(team.rankOf(root), team.partOf(team.me()));
  }
  steps.nextRound();
}

void directAlltoall(ScheduleBuilder& steps, const Team& team) {
  for (int distance = 1; distance < team.size(); ++distance) {
    const Chunks chunk(&distance, 1);
    steps.send(team.rankOf(team.me() + distance), chunk);
    steps.receive(team.rankOf(team.me() - distance), chunk);
  }
  steps.nextRound();
}

}  // namespace wigwag::detail::collectives
