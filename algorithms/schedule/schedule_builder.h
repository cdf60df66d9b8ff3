#pragma once

#include <algorithm>
#include <climits>
#include <vector>

#include "algorithms/schedule/schedule.h"
#include "algorithms/schedule/team.h"
#include "core/collective.h"

namespace wigwag::detail::schedule {

// Writes down one rank's steps. An algorithm names only chunks and peers: the builder follows where
// each chunk's latest value lies. That is the input until something is received, and then the
// output if this rank has one for the chunk, or else scratch. So no algorithm starts with a copy.
//
// In an alltoall, chunk d is the one that travels d ranks to the right. In a barrier, which has
// nothing to combine, every kind of receive is a plain one.
class ScheduleBuilder {
 public:
  // If `wide`, so is the result of each reduction, unless `roundOff` follows it.
  ScheduleBuilder(Collective collective, int chunks, int rank, int root, bool wide = false);

  void send(int peer, Chunks chunks);
  void receive(int peer, Chunks chunks);
  void receiveReduce(int peer, Chunks chunks);

  // Receives into scratch, for chunks that are only passing through.
  void receiveInTransit(int peer, Chunks chunks);

  // Receives beside this rank's own value, for `reduce` in the next round.
  void receiveOperand(int peer, Chunks chunks);

  // Combines the operands in the order that they were listed, with this rank's own value at
  // `position` among them. Ranks that do this to the same values get the same bits.
  void reduce(Chunks chunks, int position);

  // A receiver cannot tell which of a peer's chunks are wide. So from `round` on, all travel wide,
  // and a sender first widens those that are not.
  void carryWideFrom(int round) {
    if (schedule_.wide) wideFrom_ = std::min(wideFrom_, round);
  }

  // Has the latest reductions of these chunks round their results, which must not have been sent.
  // Nothing travels wide any more.
  void roundOff(Chunks chunks);

  // Says that these chunks now hold every rank's contribution, and rounds them off.
  void markFinished(Chunks chunks);

  int round() const { return round_; }
  void nextRound() { ++round_; }

  // Waits for ranks that have more to do, so that all go on with the same round number.
  void skipToRound(int round);

  // Ends with a round that copies the results that never left the input. `scratchSlots` is a bound
  // that all ranks know; a schedule that needs more is an error.
  Schedule build(int scratchSlots) &&;

 private:
  static constexpr int kNever = INT_MAX;

  struct ChunkState {
    Place latest;
    int writer = -1;  // the step that made `latest`
  };

  bool hasOutput(int chunk) const;
  Place outputOf(int chunk) const;
  bool carriesWide() const { return round_ >= wideFrom_; }
  Place newScratch(int chunk, bool wide = false);
  Place targetFor(int chunk, bool wide = false);
  void write(int chunk, Step step);

  CollectiveTraits traits_;
  int rank_;
  int root_;
  int round_ = 0;
  int wideFrom_ = kNever;
  int scratchValues_ = 0;  // until `build`, every value in scratch has a slot to itself
  std::vector<ChunkState> chunks_;
  std::vector<Place> waitingOperands_;
  Schedule schedule_;
};

}  // namespace wigwag::detail::schedule
