#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "communicator/correspondent.h"
#include "communicator/roster.h"

namespace wigwag::detail {

// How the survivors of a failed group agree on who is left, with no store and no leader.
//
// Each rank tells all others the set that it holds to be out. The sets only grow, by union, and a
// rank no longer listens to one that it holds to be out. A rank decides once all the rest report
// the very set that it has, and everyone passes a decision on before acting on it. So two ranks
// that decide differently have not both been heard by the others, and at most one has a majority.
class Recovery {
 public:
  explicit Recovery(const Roster& roster) : roster_(roster) {}

  // On the mesh's thread. It answers for this rank also before the rank has asked to shrink.
  void hear(int sender, WireReader& body);
  void hearRollCall(int sender, WireReader& body);
  // `other` is out of reach. If it `isGone`, it has died or left, and can be in no other job.
  void noteLoss(int other, bool isGone);

  // Blocks until the survivors are known. Ranks that do not answer are left out within seconds, as
  // are `overdue` ones that have not asked to shrink; others are waited for until the deadline.
  // Throws PeerError if this rank is left out or lacks a majority. `whileWaiting` may throw.
  std::vector<int> agree(const std::vector<int>& overdue, Deadline deadline,
                         const std::function<void()>& whileWaiting);

  // Fences out the members that are not in `successor`. A rank that was frozen may know only this
  // group, and none of those that have followed it.
  void fenceAllBut(const Roster& successor);

  // Then an allgather among the survivors, with which they form their group. It ends early only by
  // what `whileWaiting` throws.
  std::vector<std::string> exchange(const std::string& part,
                                    const std::function<void()>& whileWaiting);

  // For a group that is being formed, to be called while waiting: a member that has not answered
  // for seconds.
  std::optional<int> findAbsentee();

  // Throws PeerError if the others have gone on without this rank.
  void checkNotFenced();

 private:
  enum class Word : std::uint8_t { kQuestion, kReport, kNotYet, kDecision, kFence, kPart };

  struct Member {
    std::optional<std::set<int>> report;
    int unanswered = 0;  // questions; counted, not timed, in case it is this rank that was frozen
    std::vector<std::string> parts;
  };

  // These need mutex_ held.
  void leaveOutTheLost(const std::vector<int>& overdue, bool timeIsUp);
  void ask();
  void decide(const std::set<int>& out);
  void tell(int other, Word word);
  void throwIfFenced() const;
  bool hasMajority() const;
  std::vector<int> survivors() const;

  const Roster& roster_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Member> members_;
  std::set<int> out_;
  std::set<int> gone_;  // those of out_ that are proved so
  std::set<int> told_;  // out_, as the others last heard it
  bool hasJoined_ = false;
  bool isDecided_ = false;
  bool isFenced_ = false;
  std::size_t round_ = 0;
  Deadline nextRollCall_;
};

}  // namespace wigwag::detail
