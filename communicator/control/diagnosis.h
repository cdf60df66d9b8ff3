#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "communicator/call/call_history.h"
#include "communicator/control/call_probes.h"
#include "communicator/control/gossip.h"

namespace wigwag::detail::control {

// Finds the ranks to blame when a call times out or ranks disagree on it.
//
// One rank sees only that a call went wrong. It starts a round, in which every rank's mesh thread
// adds where that rank stands. Ranks with the same answer share one set, so the state stays small.
//
// A rank is blamed for what it reports itself, or for what a neighbour has seen of it. That its
// answer has not arrived here says nothing, since any rank on the way may be slow.
//
// The rank for which one waits may itself be waiting for a message. So each *awaited* rank adds
// those that it waits for, and the ranks at the end of that chain are named. That gets none of them
// left out, since the thread that waits may not be the one that should have made the call.
class Diagnosis {
 public:
  // Where a rank stands with respect to the call in question.
  struct Position {
    // The order is that of blame. A rank that is stuck in an earlier call is only held up.
    enum class Stage : std::uint8_t { kBetweenCalls, kInEarlierCall, kEntered, kLongPast };

    Stage stage = Stage::kBetweenCalls;
    std::uint64_t call = 0;  // the one in question, or the latest if it has not got that far
    call::Signature::Words signature{};  // of `call`

    auto operator<=>(const Position&) const = default;
  };

  struct State {
    // A later round replaces an earlier one. Within a round, the earlier call does, since a later
    // fault follows from it.
    std::uint32_t round = 0;
    std::uint64_t sequence = 0;

    std::map<Position, RankSet> positions;
    RankSet absent;       // have left or died, and will not answer
    RankSet shown;        // a neighbour knows that they have made the call
    RankSet silent;       // a contact has waited for their answer
    RankSet missing;      // silent, and that contact is a neighbour who has not been shown the call
    RankSet unreachable;  // silent, and so is their host

    // Only after a timeout.
    Duration timeout = Duration::max();  // the shortest that has passed
    RankSet awaited;
    RankSet waiting;                // those of `awaited` that wait for others
    RankSet busy;                   // and those that do not
    std::uint64_t awaitedCall = 0;  // a rank waits in it, for all that have not entered it

    void write(WireWriter& writer) const;
    static State read(WireReader& reader, int size);
  };

  struct Suspicion {
    enum class Kind : std::uint8_t {
      kMismatch,
      kCallTimeout,     // any rank may be holding the call up
      kMessageTimeout,  // only one of `awaited` can be
    };

    Kind kind = Kind::kMismatch;
    // Beyond all calls, for a wait that has no number in the group's history.
    std::uint64_t sequence = 0;
    RankSet awaited{};
    Duration timeout{};
  };

  // What a rank's callers have long been blocked in.
  struct Waits {
    RankSet peers;  // of messages
    bool isInCollective = false;
  };

  // What it asks of its own rank.
  struct Queries {
    std::function<bool(int)> isUnreachable;  // whether the host of a silent contact is silent too
    std::function<Waits(Duration)> waitsLongerThan;
  };

  // Who has passed which arguments to one call.
  using Versions = std::map<call::Signature::Words, RankSet>;

  // With all of it empty, the round has shown nothing to explain the suspicion.
  struct Finding {
    std::uint64_t sequence = 0;
    Versions versions{};  // if ranks disagree
    RankSet late{};       // they answer, and stand at `latePosition`
    Position latePosition{};
    RankSet silent{};
    RankSet busy{};    // they hold things up through other ranks, and wait for none themselves
    RankSet heldUp{};  // the first ranks of that chain
    bool isUnreachable = false;  // of any of `silent`
    // Those that have provably made the others wait out the timeout.
    RankSet overdue{};
  };

  Diagnosis(int rank, int size, Duration linkTimeout, const call::CallHistory& history,
            const CallProbes& probes, Queries queries);

  // Only a rank with a suspicion of its own finds others late or silent. It replaces any earlier.
  void suspect(Suspicion suspicion);
  void noteAbsent(int other);
  // Where this rank's GPU stands. That is the rank's position for a later call that its host has
  // finished.
  void noteDevicePosition(const Position& position) { onDevice_ = position; }
  void receive(int sender, const State& theirs);

  // Due after each batch of the calls above, and every timing::kGroupTick while it is active.
  Output<State> tick(Clock::time_point now);
  std::optional<Finding> takeFinding() { return std::exchange(finding_, std::nullopt); }

  bool isActive() const { return isActive_; }
  std::uint64_t sequence() const { return state_.sequence; }
  // Whether two ranks are known to have passed different arguments.
  bool showsMismatch() const;
  // Ends this rank's part, until it has a new suspicion or hears of another round.
  void stop();

 private:
  void restart(std::uint32_t round, std::uint64_t sequence);
  void noteNews();
  Position ownPosition() const;
  void report(Clock::time_point now);
  bool reportWaits();
  std::optional<Finding> conclude() const;
  bool followWaits(Finding& finding, const RankSet& silent, const RankSet& innocent) const;
  RankSet entered() const;
  std::optional<Finding> concludeMismatch(bool isOver, bool isQuiet) const;
  void findLate(Finding& finding) const;

  const int rank_;
  const int size_;
  const Duration linkTimeout_;
  const call::CallHistory& history_;
  const CallProbes& probes_;
  const Queries queries_;

  RunningTime time_;
  std::optional<Gossip> gossip_;  // from the first round on
  RankSet absent_;
  std::optional<Position> onDevice_;
  State state_;
  RankSet answered_;  // all ranks in the state's positions
  bool isActive_ = false;
  bool hasRestarted_ = false;  // since the last tick
  Duration startedAt_{};
  Duration newsAt_{};
  std::optional<Suspicion> suspicion_;
  std::optional<Finding> finding_;
};

}  // namespace wigwag::detail::control
