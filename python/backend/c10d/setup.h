#pragma once

#include <wigwag/communicator.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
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

std::shared_ptr<Store> wrapStore(c10::intrusive_ptr<c10d::Store> store);

// torch always passes a timeout. Its default counts as none, so that WIGWAG_TIMEOUT applies.
Options optionsFor(std::chrono::milliseconds timeout);

Communicator connectThrough(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                            std::chrono::milliseconds timeout, const GroupIdentity& identity);

// A collective of the backend's own, which is not counted among the program's calls.
void setUpInPlace(Communicator& group, Collective collective, Buffer data);

}  // namespace wigwag::python
