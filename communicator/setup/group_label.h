#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/mutex.h"

namespace wigwag::detail::setup {

// What people call a group and its ranks. Copies share the name. Thread-safe.
class GroupLabel {
 public:
  // With no `globalRanks` it is a *world*: a whole job, whose ranks are the global ones.
  explicit GroupLabel(std::vector<int> globalRanks = {}) : globalRanks_(std::move(globalRanks)) {}

  GroupLabel ofSubgroup(std::span<const int> ranks) const;
  // Of the group that replaces this one after a shrink, or a grow. A world's ranks are numbered
  // anew, and so are those of a group that has newcomers.
  GroupLabel ofSurvivors(std::span<const int> ranks) const;
  GroupLabel ofGrown() const;
  // Of the duplicate that runs the group's GPU calls.
  GroupLabel ofGpuGroup() const;

  int globalRank(int rank) const {
    return globalRanks_.empty() ? rank : globalRanks_[static_cast<std::size_t>(rank)];
  }
  bool isWorld() const { return globalRanks_.empty(); }
  bool isForGpu() const { return isForGpu_; }

  void setName(std::string name) const;
  // `"tensor" [4, 5]`, `[4, 5]` or `"all"`, with the name as it was given. Empty for a world that
  // has no name.
  std::string describe() const;

 private:
  struct Name {
    Mutex mutex;  // no other lock is taken under it
    std::string text WIGWAG_GUARDED_BY(mutex);
  };

  std::vector<int> globalRanks_;
  std::shared_ptr<Name> name_ = std::make_shared<Name>();
  bool isForGpu_ = false;
};

}  // namespace wigwag::detail::setup
