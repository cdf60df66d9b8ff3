#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "communicator/call/call_history.h"
#include "communicator/call/signature.h"
#include "communicator/fault/failure.h"
#include "communicator/setup/roster.h"
#include "core/clock.h"
#include "core/timing.h"

namespace wigwag::detail::fault {

// Whether `rank` can finish the call only after every other rank has entered it.
bool needsAllRanks(const call::Signature& call, int rank);

// What one rank reports about the call that is being diagnosed.
struct RankStatus {
  int rank = 0;
  std::uint64_t sequence = 0;  // the call in question; kNever if it is about a message
  std::optional<call::Signature> signature;  // what this rank passed to it, if it got that far
  std::uint64_t entered = 0;
  std::uint64_t finished = 0;
  call::Signature latest;   // of call `entered`
  std::vector<int> absent;  // ranks that it knows to have left, and that will not report

  void write(WireWriter& writer) const;
  static RankStatus read(WireReader& reader);
};

// Finds the rank to blame. One rank sees only that a call went wrong. Every rank then sends its
// status to all the others, and the first that holds enough of them concludes.
class FaultDiagnosis {
 public:
  // What made a rank open it: `fallback` is the result if the statuses show nothing better.
  struct Suspicion {
    Failure fallback;
    std::string preamble;  // for a timeout, "nothing moved for 5 s: "; otherwise empty
  };

  // For some ranks, the number and signature of the last call that they have shown in a probe.
  using LatestCalls = std::map<int, std::pair<std::uint64_t, call::Signature>>;

  FaultDiagnosis(const setup::Roster& roster, const call::CallHistory& ownCalls,
                 std::uint64_t sequence, Clock::time_point opened = Clock::now())
      : roster_(roster), ownCalls_(ownCalls), sequence_(sequence), opened_(opened) {}

  std::uint64_t sequence() const { return sequence_; }

  // Starts over with an earlier call. A suspicion stays.
  void restartWith(std::uint64_t sequence);

  // Only ranks that have a suspicion of their own ever blame another for being late or silent.
  void suspect(Suspicion suspicion);

  // False if it says nothing new, so that it need not be passed on.
  bool add(const RankStatus& status);

  // `rank` has left: it will not report, and the end of its link for messages is no fault.
  void markAbsent(int rank);

  // Once, before a timeout is concluded: the silent ranks, to be asked directly. They may only
  // have left, or have lost all their neighbours.
  std::vector<int> ranksToQuery(Clock::time_point now);

  // Whether two ranks are known to have passed different arguments.
  bool showsMismatch() const;

  std::optional<Failure> conclude(Clock::time_point now, const LatestCalls& latest) const;

  // Whoever opened it has had time to conclude, and has not.
  bool hasExpired(Clock::time_point now) const { return now > opened_ + timing::kDiagnosisExpiry; }

 private:
  std::optional<Failure> blameMismatch(bool timeIsUp) const;
  std::optional<Failure> blameSilent(const std::vector<int>& silent,
                                     const LatestCalls& latest) const;
  std::optional<Failure> blameLate() const;
  std::vector<int> silentRanks() const;
  std::string lastCallOf(const std::vector<int>& silent, const LatestCalls& latest) const;

  const setup::Roster& roster_;
  const call::CallHistory& ownCalls_;
  std::uint64_t sequence_;
  Clock::time_point opened_;
  std::optional<Suspicion> suspicion_;
  std::map<int, RankStatus> statuses_;
  std::set<int> absent_;
  bool hasQueried_ = false;
};

}  // namespace wigwag::detail::fault
