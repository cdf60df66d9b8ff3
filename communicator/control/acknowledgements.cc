#include "communicator/control/acknowledgements.h"

#include <utility>

namespace wigwag::detail::control {

Gossip& Acknowledgements::gossip() { return gossip_ ? *gossip_ : gossip_.emplace(rank_, size_); }

void Acknowledgements::acknowledge() { receive(rank_, {rank_}); }

void Acknowledgements::receive(int sender, const RankSet& theirs) {
  if (acknowledged_.merge(theirs)) {
    hasNews_ = true;
    gossip().noteChange();
  }
  if (sender != rank_) gossip().noteSender(sender, theirs == acknowledged_, time_.elapsed());
}

Output<RankSet> Acknowledgements::tick(Clock::time_point now) {
  Output<RankSet> output;
  if (!gossip_) return output;
  time_.advanceTo(now);
  if (std::exchange(hasNews_, false)) newsAt_ = time_.elapsed();
  output.send(gossip_->takeDue(excused_, time_.elapsed()), acknowledged_);
  output.nextTick = gossip_->nextDue(now);
  const bool isQuiet = time_.elapsed() - newsAt_ >= timing::kAnswerTime;
  isOver_ |=
      acknowledged_.contains(rank_) && (isQuiet || (acknowledged_ | excused_).size() == size_);
  return output;
}

}  // namespace wigwag::detail::control
