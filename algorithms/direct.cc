#include "algorithms/pieces.h"

// A member sends to the others starting from its right, so that they do not all pick on one first.
namespace wigwag::detail {
namespace {

// Ends the round with every other member's `chunks`, and reduces them in the order of the members.
void reduceInOrder(ScheduleBuilder& steps, const Team& team, Chunks chunks) {
  for (int member = 0; member < team.size(); ++member) {
    if (member != team.me()) {
      steps.receiveOperand(team.rankOf(member), chunks);
    }
  }
  steps.nextRound();
  steps.reduce(chunks, team.me());
}

}  // namespace

// Everyone sends everything to everyone. One latency, for size - 1 times the buffer.
void directAllreduce(ScheduleBuilder& steps, const Team& team) {
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(team.me() + distance), team.allChunks());
  }
  reduceInOrder(steps, team, team.allChunks());
}

// Each share goes straight to its owner. A ring's traffic, and each result is one reduction of the
// raw inputs, in order: the same bits however the buffer was cut, and rounded once.
void directReduceScatter(ScheduleBuilder& steps, const Team& team) {
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(team.me() + distance), team.shareOf(team.me() + distance));
  }
  reduceInOrder(steps, team, team.shareOf(team.me()));
}

void directAllgather(ScheduleBuilder& steps, const Team& team) {
  const int me = team.me();
  for (int distance = 1; distance < team.size(); ++distance) {
    steps.send(team.rankOf(me + distance), team.shareOf(me));
    steps.receive(team.rankOf(me - distance), team.shareOf(me - distance));
  }
  steps.nextRound();
}

void directGather(ScheduleBuilder& steps, const Team& team) {
  const int root = team.root();
  if (team.me() == root) {
    for (int distance = 1; distance < team.size(); ++distance) {
      steps.receive(team.rankOf(root + distance), team.shareOf(root + distance));
    }
  } else {
    steps.send(team.rankOf(root), team.shareOf(team.me()));
  }
  steps.nextRound();
}

void directScatter(ScheduleBuilder& steps, const Team& team) {
  const int root = team.root();
  if (team.me() == root) {
    for (int distance = 1; distance < team.size(); ++distance) {
      steps.send(team.rankOf(root + distance), team.shareOf(root + distance));
    }
  } else {
    steps.receive(team.rankOf(root), team.shareOf(team.me()));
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

}  // namespace wigwag::detail
