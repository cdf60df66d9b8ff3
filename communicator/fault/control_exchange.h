#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "communicator/control/allgather.h"
#include "communicator/control/rank_set.h"
#include "communicator/setup/roster.h"
#include "core/mutex.h"

namespace wigwag::detail::fault {

// Runs a control::Allgather on a group's control connections. Thread-safe.
class ControlExchange {
 public:
  // `roster` must outlive it.
  explicit ControlExchange(const setup::Roster& roster)
      : roster_(roster), allgather_(roster.rank, roster.size()) {}

  // On the mesh thread.
  void onMessage(int sender, WireReader& body);
  // Nothing more will come from `other`.
  void noteEnd(int other);

  // Ends early only by what `whileWaiting` throws. That is told if the awaited rank has ended.
  std::vector<std::string> run(std::string part,
                               const std::function<void(std::optional<int> ended)>& whileWaiting);

 private:
  const setup::Roster& roster_;
  Mutex mutex_;
  ConditionVariable changed_;
  control::Allgather allgather_ WIGWAG_GUARDED_BY(mutex_);
  control::RankSet ended_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::fault
