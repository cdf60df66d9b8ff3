#pragma once

#include <wigwag/communicator.h>

#include <functional>
#include <string>
#include <vector>

namespace wigwag::python {

// What torch calls a group, and who its ranks are in the job.
struct GroupIdentity {
  int globalRankOf(int rank) const { return globalRanks.empty() ? rank : globalRanks[rank]; }

  // What messages call the group. Nothing if it is a whole job.
  std::string displayName() const;

  std::string name{};  // empty if torch does not keep track of the group
  std::string description{};
  std::vector<int> globalRanks{};  // empty if the group is a whole job
};

// Runs `form`, which makes that group, and has its errors say which group it was.
Communicator settingUp(const GroupIdentity& identity, const std::function<Communicator()>& form);

}  // namespace wigwag::python
