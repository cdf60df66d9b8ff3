#pragma once

#include <wigwag/options.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "communicator/correspondent.h"
#include "communicator/engine.h"
#include "communicator/memory_budget.h"
#include "communicator/multiplexer.h"
#include "communicator/roster.h"
#include "transport/mesh.h"

namespace wigwag::detail {

// What all the groups of one rank share: the listeners and connections, the two threads, and the
// memory limit. Peers are found by identity, so groups share it though none knows of the others.
class Context final : private MeshObserver {
 public:
  // The one that this thread's earlier groups use, if their network options were the same. Ranks
  // that are threads of one process so get one each.
  static std::shared_ptr<Context> forThisThread(const Options& options);

  explicit Context(const Options& options);
  ~Context() override;

  Mesh& mesh() noexcept { return *mesh_; }
  const std::shared_ptr<Engine>& engine() const noexcept { return engine_; }
  MemoryBudget& budget() noexcept { return budget_; }

  // Routes the control messages with this id to `correspondent`, until `dismiss`.
  void enrol(std::uint64_t id, std::shared_ptr<Correspondent> correspondent);
  // Also forgets what arrived for the group and was never received.
  void dismiss(std::uint64_t id);
  std::size_t groupCount() const;

  // A peer's loss, once all that it sent before has been passed on.
  std::optional<Loss> lossOf(const Peer& peer) const;

  std::unique_ptr<Lane> openLane(const Roster& roster, int other, LaneKind kind);

  // Returns when a connection has come up or been lost, or after a few milliseconds.
  void awaitNews();

  // How long the destructor may take to deliver what was sent. The last group to leave decides.
  void setLinger(std::chrono::milliseconds linger) noexcept { linger_ = linger; }

 private:
  using Correspondents = std::vector<std::pair<std::uint64_t, std::shared_ptr<Correspondent>>>;

  static void leaveAllAtExit();
  bool serves(const Options& options) const;
  std::shared_ptr<Correspondent> correspondentOf(std::uint64_t id) const;
  Correspondents correspondents() const;
  std::vector<Multiplexer*> multiplexers() const;
  void forsakeIfFailed(std::uint64_t id);
  void shutDown() noexcept;

  void onMessage(Peer& from, std::string_view message) override;
  void onLoss(Peer& peer, const Loss& loss) override;
  void onConnected(Peer& peer) override;
  Deadline onTick(Clock::time_point now) override;

  const Options options_;
  const unsigned generation_ = forkGeneration();
  MemoryBudget budget_;
  std::atomic<std::chrono::milliseconds> linger_;
  std::shared_ptr<Engine> engine_;

  mutable std::mutex mutex_;  // taken under a multiplexer's, never around it
  std::condition_variable news_;
  std::map<std::uint64_t, std::shared_ptr<Correspondent>> correspondents_;
  std::map<const Peer*, std::unique_ptr<Multiplexer>> multiplexers_;
  std::map<const Peer*, Loss> losses_;

  std::set<const Peer*> everConnected_;  // the mesh thread's
  Deadline nextTick_;                    // likewise

  std::unique_ptr<Mesh> mesh_;  // last: its thread calls back into all of the above
};

}  // namespace wigwag::detail
