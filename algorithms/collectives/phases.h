#pragma once

#include <bit>

#include "algorithms/schedule/schedule_builder.h"
#include "algorithms/schedule/team.h"

// The algorithms. Each adds this rank's steps for one phase of a collective, among any team of one
// member or more, and takes the same number of rounds on every member. algorithm_table.cc
// puts them together.
namespace wigwag::detail::collectives {

using schedule::Chunks;
using schedule::ScheduleBuilder;
using schedule::Team;

constexpr int floorLog2(int value) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(value))) - 1;
}

constexpr int ceilLog2(int value) { return floorLog2(value - 1) + 1; }

// How many members exchange with each other at the next level of a BCube of `size` members, two or
// more.
int bcubeRadix(int size);

// ring.cc: one neighbour, or one partner, at a time.
void ringReduceScatter(ScheduleBuilder& steps, const Team& team);
void ringAllgather(ScheduleBuilder& steps, const Team& team);
void pairwiseReduceScatter(ScheduleBuilder& steps, const Team& team);
void pairwiseAllgather(ScheduleBuilder& steps, const Team& team);
void pairwiseAlltoall(ScheduleBuilder& steps, const Team& team);

// doubling.cc: a logarithmic number of rounds, in which every member is busy.
void recursiveDoublingAllreduce(ScheduleBuilder& steps, const Team& team);
void halvingReduceScatter(ScheduleBuilder& steps, const Team& team);
void bruckAllgather(ScheduleBuilder& steps, const Team& team);
void bruckAlltoall(ScheduleBuilder& steps, const Team& team);
void disseminationBarrier(ScheduleBuilder& steps, const Team& team);
void bcubeReduceScatter(ScheduleBuilder& steps, const Team& team);
void bcubeAllgather(ScheduleBuilder& steps, const Team& team);

// trees.cc: to and from the team's root.
void binomialReduce(ScheduleBuilder& steps, const Team& team);
void binomialBroadcast(ScheduleBuilder& steps, const Team& team);
void binomialGather(ScheduleBuilder& steps, const Team& team);
void binomialScatter(ScheduleBuilder& steps, const Team& team);
void twoTreeReduce(ScheduleBuilder& steps, const Team& team);
void twoTreeBroadcast(ScheduleBuilder& steps, const Team& team);

// direct.cc: one round, with no forwarding.
void directAllreduce(ScheduleBuilder& steps, const Team& team);
void directReduceScatter(ScheduleBuilder& steps, const Team& team);
void directAllgather(ScheduleBuilder& steps, const Team& team);
void directGather(ScheduleBuilder& steps, const Team& team);
void directScatter(ScheduleBuilder& steps, const Team& team);
void directAlltoall(ScheduleBuilder& steps, const Team& team);

}  // namespace wigwag::detail::collectives
