#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "communicator/control/allgather.h"
#include "communicator/control/rank_set.h"
#include "core/mutex.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::fault {

// Runs a control::Allgather on a group's control connections. Thread-safe.
class ControlExchange {
 public:
  // `peerOf` is asked only for neighbours.
  ControlExchange(std::uint64_t groupId, int rank, int size, std::function<mesh::Peer&(int)> peerOf)
      : groupId_(groupId), peerOf_(std::move(peerOf)), allgather_(rank, size) {}

  // On the mesh thread.
  void onMessage(int sender, WireReader& body);
  // Nothing more will come from `other`.
  void noteEnd(int other);

  // Ends early only by what `whileWaiting` throws. That is told if the awaited rank has ended.
  std::vector<std::string> run(std::string part,
                               const std::function<void(std::optional<int> ended)>& whileWaiting);

 private:
  const std::uint64_t groupId_;
  const std::function<mesh::Peer&(int)> peerOf_;
  Mutex mutex_;
  ConditionVariable changed_;
  control::Allgather allgather_ WIGWAG_GUARDED_BY(mutex_);
  control::RankSet ended_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::fault
