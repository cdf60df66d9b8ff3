#pragma once

#include <wigwag/options.h>

#include <atomic>
#include <cstdint>
#include <latch>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "communicator/engines/peer_mappings.h"
#include "communicator/fault/control_router.h"
#include "communicator/mux/multiplexer.h"
#include "communicator/progress/progress_engine.h"
#include "communicator/setup/roster.h"
#include "communicator/status/monitor.h"
#include "core/memory_budget.h"
#include "core/mutex.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::communicator {

// What all the groups of one rank share: the listeners and connections, the two threads, and the
// memory limit. Peers are found by identity, so groups share it though none knows of the others.
class Context final : private mesh::MeshObserver {
 public:
  // The one that this thread's earlier groups use, if their network options were the same. Ranks
  // that are threads of one process so get one each.
  static std::shared_ptr<Context> forThisThread(const Options& options);
  // The same, or null if there is none yet.
  static std::shared_ptr<Context> findForThisThread(const Options& options);
  // One with a new identity, which this thread's later groups use in place of any earlier.
  static std::shared_ptr<Context> renewForThisThread(const Options& options);

  Context(const Options& options, transport::Providers providers);
  ~Context() override;

  mesh::Mesh& mesh() noexcept { return *mesh_; }
  const std::shared_ptr<progress::ProgressEngine>& engine() const noexcept { return engine_; }
  MemoryBudget& budget() noexcept { return budget_; }
  engines::PeerMappings& peerMappings() noexcept { return peerMappings_; }

  fault::ControlRouter& router() noexcept { return router_; }
  status::PendingGroups& pendingGroups() noexcept { return pendingGroups_; }
  std::size_t groupCount() const { return router_.size(); }
  // Takes it out of the router, and forgets what arrived for it and was never received.
  void removeGroup(std::uint64_t id);

  std::unique_ptr<mux::Lane> openLane(const setup::Roster& roster, int other, setup::LaneKind kind);

  // Returns when a connection has come up or been lost, or after a few milliseconds.
  void awaitPeerEvent();

  // How long the destructor may take to deliver what was sent. The last group to leave decides.
  void setLinger(std::chrono::milliseconds linger) noexcept { linger_ = linger; }

 private:
  static void leaveAllAtExit();
  bool serves(const Options& options) const;
  mux::Multiplexer& multiplexerFor(mesh::Peer& peer);
  std::vector<std::shared_ptr<mux::Multiplexer>> multiplexers() const;
  bool dropMultiplexer(const mesh::Peer& peer);
  void abandonIfFailed(std::uint64_t id);
  void shutDown() noexcept;

  void onMessage(mesh::Peer& from, std::string_view message) override;
  void onDrainRequest(mesh::Peer& from) override;
  void onLoss(mesh::Peer& peer, const mesh::Loss& loss) override;
  void onConnected(mesh::Peer& peer) override;
  void onStatusRequest(std::uint64_t client, std::string_view request) override;
  status::Monitor& monitor();
  Deadline onTick(Clock::time_point now) override;

  const Options options_;
  const unsigned generation_ = os::forkGeneration();
  MemoryBudget budget_;
  engines::PeerMappings peerMappings_;
  std::atomic<std::chrono::milliseconds> linger_;
  std::shared_ptr<progress::ProgressEngine> engine_;

  fault::ControlRouter router_;
  status::PendingGroups pendingGroups_;

  mutable Mutex mutex_;
  ConditionVariable peerEvent_;
  std::map<const mesh::Peer*, std::shared_ptr<mux::Multiplexer>> multiplexers_
      WIGWAG_GUARDED_BY(mutex_);

  std::latch meshIsSet_{1};  // a program may ask for the status as soon as the mesh listens
  std::optional<status::Monitor>
      monitor_;                       // only the mesh's thread uses it, for as long as that runs
  std::unique_ptr<mesh::Mesh> mesh_;  // last: its thread calls back into all of the above
};

}  // namespace wigwag::detail::communicator
