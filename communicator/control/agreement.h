#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "communicator/control/gossip.h"

namespace wigwag::detail::control {

// How the survivors of a failed group agree on who is left, with no store and no leader.
//
// The ranks gossip the set of those that are *excluded*, which only grows. A rank that has called
// shrink *votes* for the set that it has. Whoever holds the votes of all the rest for one set
// decides on it. While they wait, they hold one liveness round after another, and exclude a rank
// that does not answer one within the link timeout. Four rules keep this from making two jobs:
//
// 1. A rank votes only if the rest are a *quorum*: more than their *rivals*, or as many and with
//    the lowest rank. A rival is an excluded rank that may be in another job.
// 2. A rank ignores one that it has excluded. So if two decisions differ, either they share no
//    rank, or all that hold one of them are excluded from the other and cannot form their group.
// 3. A rank stops once it hears that anyone has excluded it.
// 4. Before a rank votes against a live one, it sends that set to all its neighbours. Only a
//    neighbour that has then seen it end says that it is no rival. So the news of its end travels
//    with all that it has voted for, and rule 3 stops those that it has voted against. That takes
//    a rank which is known to have entered this group: another has voted only in the one before.
//
// If every excluded rank has ended, none is a rival, since none of them can be running a job.
class Agreement {
 public:
  struct State {
    RankSet excluded;
    RankSet ended;      // of those, the ones that have died, left or withdrawn
    RankSet witnessed;  // of those, the ones that are no rivals, by rule 4
    RankSet joined;     // have called shrink
    RankSet busy;       // had not, a while after they heard of it

    // The liveness round. Answers and votes count for one only, and votes only for this `excluded`.
    std::uint32_t round = 0;
    RankSet answered;
    RankSet voted;
    std::uint64_t finished = std::numeric_limits<std::uint64_t>::max();  // the voters' least
    bool isDecided = false;

    friend bool operator==(const State&, const State&) = default;

    void write(WireWriter& writer) const;
    static State read(WireReader& reader, int size);
  };

  enum class Outcome : std::uint8_t { kOpen, kDecided, kFenced, kMinority, kWithdrawn };

  Agreement(int rank, int size, Duration linkTimeout);

  // This rank has called shrink, and has `finished` so many collectives. Ranks that are busy are
  // waited for until the `timeout`. The `overdue` ones have only timing::kShrinkOverdueLimit,
  // if the rest are a quorum.
  void join(std::uint64_t finished, const RankSet& overdue, Duration timeout);
  // This rank gives up, unless there is a decision.
  void withdraw();

  // `other` has greeted this rank in this group.
  void noteEntered(int other);
  // All ranks have.
  void noteFormed() { entered_.reset(); }
  // `other` has died or left. That `isWitnessed` if all that it sent to this rank has arrived.
  void noteEnded(int other, bool isWitnessed);
  // No connection to `other` can be had.
  void noteUnreachable(int other) { suspects_.insert(other); }
  // `other` has gone on to a later group of this job. It stays a rival, even if it ends.
  void noteMovedOn(int other);
  void receive(int sender, const State& theirs);

  // Due after each batch of the calls above, and at least every timing::kGroupTick. What it returns
  // must be sent before anyone acts on the outcome.
  Output<State> tick(Clock::time_point now);

  // A decision can turn into kFenced, if its group has not been formed.
  Outcome outcome() const { return outcome_; }
  bool hasJoined() const { return timeout_.has_value(); }
  const State& state() const { return state_; }
  // Of the decision or, in a minority, of what this rank would have voted for.
  RankSet survivors() const { return RankSet::all(size_) - refused_.value_or(state_.excluded); }
  RankSet rivals() const { return rivalsAmong(refused_.value_or(state_.excluded)); }

 private:
  void open();
  bool exclude(const RankSet& ranks);
  void startRound(std::uint32_t round);
  bool merge(const State& theirs);
  RankSet rivalsAmong(const RankSet& excluded) const;
  bool hasQuorum(const RankSet& excluded) const;
  RankSet suspects() const;
  bool takePart(Output<State>& output);
  void end(Outcome outcome);

  const int rank_;
  const int size_;
  const Duration linkTimeout_;

  RunningTime time_;              // since it was opened
  std::optional<Gossip> gossip_;  // likewise
  State state_;
  Outcome outcome_ = Outcome::kOpen;
  std::vector<int> mustTell_;  // get the state with the next tick, whatever the rate
  Duration roundAt_{};

  std::optional<RankSet> entered_{std::in_place};  // until all have
  RankSet suspects_;   // this rank cannot go on with them, and has not said so yet
  RankSet movedOn_;    // their end counts for nothing
  RankSet announced_;  // the live ranks that the neighbours know this rank to vote against
  std::optional<RankSet> refused_;  // the ranks whose exclusion would leave no quorum
  std::optional<Duration> lacksQuorumSince_;

  std::optional<Duration> timeout_;  // set by `join`, like the three below
  Duration joinedAt_{};
  std::uint64_t finished_ = 0;
  RankSet overdue_;
};

}  // namespace wigwag::detail::control
