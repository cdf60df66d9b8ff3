#pragma once

#include <optional>

#include "communicator/control/gossip.h"

namespace wigwag::detail::control {

// Finds out when all ranks have acted on a group's failure. The state is the set of those that
// have.
//
// A rank that is frozen or cut off never says so. So a rank that has acknowledged stops waiting
// once it has had no news for timing::kAnswerTime.
class Acknowledgements {
 public:
  Acknowledgements(int rank, int size) : rank_(rank), size_(size) {}

  void acknowledge();
  void receive(int sender, const RankSet& theirs);
  // It does not wait for these ranks.
  void excuse(const RankSet& others) { excused_.merge(others); }

  // Due after each batch of the calls above, and every timing::kGroupTick until it is over.
  Output<RankSet> tick(Clock::time_point now);
  bool isOver() const { return isOver_; }

 private:
  Gossip& gossip();

  const int rank_;
  const int size_;
  RunningTime time_;
  std::optional<Gossip> gossip_;  // from the first acknowledgement on
  RankSet acknowledged_;
  RankSet excused_;
  bool hasNews_ = false;  // since the last tick
  Duration newsAt_{};
  bool isOver_ = false;
};

}  // namespace wigwag::detail::control
