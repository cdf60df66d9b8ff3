#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "communicator/status/report.h"

namespace wigwag::detail::status {

// The reports of a job's ranks, put together.
struct JobReport {
  struct Rank : RankReport {
    int rank =
        0;  // its global rank, in the largest of its groups that has not failed. -1 if it has none.

    bool isRunning() const { return numbers.state == RankState::kRunning; }
    // Of the time, lately. Calls that overlap count twice, up to all of it.
    double shareInCalls() const { return std::min(numbers.inCalls / numbers.window, 1.0); }
    double delayInAll() const;
    double delayLately() const;
    // "rank 2 (node-b, pid 4711)"
    std::string identify() const;
  };

  struct Member {
    const Rank* rank;
    const GroupReport* report;
  };

  struct Group {
    std::uint64_t id = 0;
    int size = 0;
    std::string name;  // `the world`, `group "tensor" [4, 5]`, `the world on the GPU`
    std::string failure;
    std::map<int, Member> members;  // those that were heard of, by their rank in the group
  };

  // Ranks that wait in one collective, or one rank that waits for a message.
  struct Wait {
    const Group* group = nullptr;
    std::string call;    // "call #412 (allreduce of 8 float32 with sum)", "a receive"
    double seconds = 0;  // the longest
    std::vector<const Rank*> waiters;
    std::vector<const Rank*> unblocked;  // those of them whose callers may be doing other work
    std::vector<const Rank*> awaited;    // none if all have made the call, or if any sender will do
    bool takesAnySource = false;
    int unheardMembers = 0;  // of a collective
  };

  struct Link {
    const Rank* rank;
    const Rank* peer;
    const LinkReport* report;
  };

  explicit JobReport(std::vector<RankReport> reports);
  // Its parts point to each other.
  JobReport(const JobReport&) = delete;
  JobReport& operator=(const JobReport&) = delete;

  // Those of at least `seconds`, the longest first.
  std::vector<Wait> waits(double seconds) const;
  std::vector<Wait> waitsIn(const Group& group, double seconds) const;
  // Those that are long enough to be part of a stall.
  std::vector<Wait> longWaitsIn(const Group& group) const;

  std::vector<Rank> ranks;    // in order
  std::vector<Group> groups;  // the largest first
  std::vector<Link> links;
  std::map<std::uint64_t, std::vector<const Rank*>> hosts;  // by their key
  int unheardRanks = 0;                                     // of the largest group

 private:
  std::vector<const Rank*> absentFrom(const Group& pending, const std::vector<int>& expected) const;
};

// The global ranks, in order and each once.
std::vector<int> numbersOf(const std::vector<const JobReport::Rank*>& ranks);

// Three digits at most: "250 us", "4.1 ms", "0.3 s", "95 s".
std::string describeTime(double seconds);
// "12 MB", "1.5 GB"
std::string describeBytes(double bytes);
inline std::string describeBytes(std::uint64_t bytes) {
  return describeBytes(static_cast<double>(bytes));
}
// "98%", "0.3%"
std::string describeShare(double share);

}  // namespace wigwag::detail::status
