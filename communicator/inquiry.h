#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "communicator/call_history.h"
#include "communicator/failure.h"
#include "communicator/roster.h"
#include "communicator/signature.h"
#include "core/clock.h"

namespace wigwag::detail {

// What one rank says about the call under inquiry.
struct Testimony {
  int rank = 0;
  std::uint64_t sequence = 0;          // the call in question; kNever if it is about a message
  std::optional<Signature> signature;  // what this rank passed to it, if it got that far
  std::uint64_t entered = 0;
  std::uint64_t finished = 0;
  Signature latest;         // of call `entered`
  std::vector<int> absent;  // ranks that it knows to have left, and that will not testify

  void write(WireWriter& writer) const;
  static Testimony read(WireReader& reader);
};

// Finds the guilty rank. One rank sees only that a call went wrong; every rank then tells all the
// others where it stands, and whoever first holds enough of that gives the verdict.
class Inquiry {
 public:
  // What made a rank open it: the verdict if the testimonies show nothing better.
  struct Suspicion {
    Failure fallback;
    std::string preamble;  // for a timeout, "nothing moved for 5 s: "; otherwise empty
  };

  // For some ranks, the number and signature of the last call that they told of.
  using LatestCalls = std::map<int, std::pair<std::uint64_t, Signature>>;

  Inquiry(const Roster& roster, const CallHistory& ownCalls, std::uint64_t sequence,
          Clock::time_point now);

  std::uint64_t sequence() const { return sequence_; }

  // Starts over with an earlier call. A suspicion stays.
  void turnTo(std::uint64_t sequence);

  // Only ranks that have a suspicion of their own ever accuse another of being late or silent.
  void suspect(Suspicion suspicion);

  // False if it says nothing new, so that it need not be passed on.
  bool hear(const Testimony& testimony);

  // `rank` has left: it will not testify, and that its link for messages has ended is no fault.
  void excuse(int rank);

  // Once, before the verdict on a timeout: the silent ranks, to be asked directly. They may only
  // have left, or have lost all their neighbours.
  std::vector<int> summon(Clock::time_point now);

  // Whether two ranks are known to have passed different arguments.
  bool showsMismatch() const;

  std::optional<Failure> verdict(Clock::time_point now, const LatestCalls& latest) const;

  // Whoever opened it has had time to give a verdict, and has not.
  bool isStale(Clock::time_point now) const;

 private:
  std::optional<Failure> judgeSignatures(bool timeIsUp) const;
  std::optional<Failure> judgeSilence(const std::vector<int>& silent,
                                      const LatestCalls& latest) const;
  std::optional<Failure> judgeLateness() const;
  std::vector<int> silentRanks() const;
  std::string lastCallOf(const std::vector<int>& silent, const LatestCalls& latest) const;

  const Roster& roster_;
  const CallHistory& ownCalls_;
  std::uint64_t sequence_;
  Clock::time_point opened_;
  std::optional<Suspicion> suspicion_;
  std::map<int, Testimony> testimonies_;
  std::set<int> absent_;
  bool hasSummoned_ = false;
};

}  // namespace wigwag::detail
