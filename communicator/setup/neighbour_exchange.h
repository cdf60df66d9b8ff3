#pragma once

#include <wigwag/error.h>
#include <wigwag/options.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "communicator/fault/control_exchange.h"
#include "communicator/fault/control_handler.h"
#include "core/mutex.h"

namespace wigwag::detail::setup {

// An allgather on the control connections of ranks that know only their neighbours. It does not
// find out whose fault a failure is. It only makes sure that no rank goes on waiting.
class NeighbourExchange final : public fault::ControlHandler {
 public:
  using Endpoints = std::map<int, connect::Endpoint>;  // by rank

  // `id` is the same on all ranks, and no group's.
  NeighbourExchange(mesh::Mesh& mesh, std::uint64_t id, int rank, int size,
                    const Endpoints& neighbours);

  // Throws SetupError if a neighbour is out of reach, at half the timeout, and once any rank has
  // cancelled. If a neighbour whose part it needs has ended, it first calls `onEnd`.
  std::vector<std::string> run(const std::string& part, const Options& waiting,
                               const std::function<void(int rank, const mesh::Peer&)>& onEnd);
  // Passed on to all ranks.
  void cancel(const Error& reason);

  // This rank, and then its neighbours.
  const Roster& roster() const noexcept override { return roster_; }
  void onControlMessage(mesh::Peer& from, fault::ControlMessage kind, WireReader& body) override;
  void onLoss(mesh::Peer& peer, const mesh::Loss& loss) override;
  Deadline onTick(Clock::time_point /*now*/) override { return Deadline::max(); }
  bool isIdle() const noexcept override { return true; }
  void onExit() override {}
  bool hasFailed() const noexcept override { return false; }

 private:
  mesh::Peer& peerOf(int rank) const;
  std::string identify(int rank) const;
  void checkNeighbours(bool isLate) const;

  std::vector<int> ranks_;  // in the group, by the place in `roster_`
  const Roster roster_;
  fault::ControlExchange exchange_;

  Mutex mutex_;
  std::optional<Error> cancelled_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::setup
