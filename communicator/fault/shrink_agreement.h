#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "communicator/fault/control_handler.h"
#include "communicator/setup/roster.h"
#include "core/mutex.h"

namespace wigwag::detail::fault {

// How the survivors of a failed group agree on who is left, with no store and no leader.
//
// Each rank sends all others the set of ranks that it excludes. The sets only grow, by union, and a
// rank ignores the messages of one that it excludes. A rank decides once all the rest report the
// same set as its own, and everyone passes a decision on before acting on it. So two ranks that
// decide differently have not both been listened to by the others, and at most one has a majority.
// That is more than half of the ranks that are not gone, or exactly half with the lowest of them.
//
// A rank that is gone may first have helped others to decide. So a report is also a *vote*, which
// the ranks that it excludes are told of, and for them the voter never counts as gone.
class ShrinkAgreement {
 public:
  explicit ShrinkAgreement(const setup::Roster& roster) : roster_(roster) {}

  // On the mesh thread. It answers for this rank also before the rank has asked to shrink.
  void onMessage(int sender, WireReader& body);
  void onPing(int sender, WireReader& body);
  // `other` is out of reach. If it `isGone`, it has died or left, and can be in no other job.
  void noteLoss(int other, bool isGone);

  // Blocks until the survivors are known. Ranks that do not answer are left out within seconds, as
  // are `overdue` ones that have not asked to shrink; others are waited for until the deadline.
  // Throws PeerError if this rank is left out or lacks a majority. `whileWaiting` may throw.
  std::vector<int> agree(const std::vector<int>& overdue, Deadline deadline,
                         const std::function<void()>& whileWaiting);

  // Fences out the members that are not in `successor`. A rank that was frozen may know only this
  // group, and none of those that have followed it.
  void fenceAllBut(const setup::Roster& successor);

  // Then an allgather among the survivors, with which they form their group. It ends early only by
  // what `whileWaiting` throws, which is told whether a rank is gone without having sent its part.
  std::vector<std::string> exchange(const std::string& part,
                                    const std::function<void(bool isPartLost)>& whileWaiting);

  // For a group that is being formed, to be called while waiting: a member that has not answered
  // for seconds.
  std::optional<int> findSilentMember();

  // Throws PeerError if the others have gone on without this rank.
  void checkNotFenced();

 private:
  enum class Kind : std::uint8_t { kQuestion, kReport, kNotYet, kDecision, kFence, kPart, kVote };

  struct Member {
    std::optional<std::set<int>> report;
    int unanswered = 0;  // questions; counted, not timed, in case it is this rank that was frozen
    std::vector<std::string> parts;
    std::set<int> votedAgainst;
    bool isVotePassedOn = false;
  };

  void excludeSilent(const std::vector<int>& overdue, bool timeIsUp) WIGWAG_REQUIRES(mutex_);
  bool doAllAgree() WIGWAG_REQUIRES(mutex_);
  void decide(const std::set<int>& excluded) WIGWAG_REQUIRES(mutex_);
  void send(int other, Kind kind) WIGWAG_REQUIRES(mutex_);
  void vote() WIGWAG_REQUIRES(mutex_);
  void takeVote(WireReader& body) WIGWAG_REQUIRES(mutex_);
  void sendVoteOf(int voter, bool isPassedOn) WIGWAG_REQUIRES(mutex_);
  // The excluded ranks that may be, or may have been, in another job.
  std::vector<int> rivals() const WIGWAG_REQUIRES(mutex_);
  void throwIfFenced() const WIGWAG_REQUIRES(mutex_);
  bool hasMajority() const WIGWAG_REQUIRES(mutex_);
  std::vector<int> survivors() const WIGWAG_REQUIRES(mutex_);

  const setup::Roster& roster_;
  Mutex mutex_;
  ConditionVariable changed_;
  std::map<int, Member> members_ WIGWAG_GUARDED_BY(mutex_);
  std::set<int> excluded_ WIGWAG_GUARDED_BY(mutex_);
  std::set<int> gone_ WIGWAG_GUARDED_BY(mutex_);  // those of excluded_ that have died or left
  bool hasJoined_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool isDecided_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool isFenced_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::size_t round_ WIGWAG_GUARDED_BY(mutex_) = 0;
  Deadline nextPing_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::fault
