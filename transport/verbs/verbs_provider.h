#pragma once

// Links over InfiniBand or RoCE, through libibverbs.
//
// `VerbsProvider` opens the devices and sets memory aside for the rings while a group forms. The
// connector (verbs_connector.cc) then connects a queue pair on each rail, which is a pair of ports.
// The link (verbs_link.cc) copies small messages through an `RdmaRing`, and writes large ones
// straight from and to memory that the `MemoryRegistry` has pinned (direct.h). The only threads
// here are those that connect queue pairs (connect_threads.h).

#include <atomic>
#include <map>

#include "core/mutex.h"
#include "transport/provider.h"
#include "transport/verbs/connect_threads.h"
#include "transport/verbs/ring_pool.h"

namespace wigwag::detail::verbs {

class VerbsProvider final : public transport::Provider {
 public:
  // The first group that has both ranks decides whether they use RDMA. If no write gets through
  // when the link is made, that is taken back, until a later connector finds a rail that works.
  struct PeerStatus {
    bool isUsed = false;
    std::string detail;  // the rails, once the link is up, or why RDMA is not used
    std::shared_ptr<RingPool> rings = nullptr;  // null if that group did without RDMA
  };

  explicit VerbsProvider(Options options) : options_(std::move(options)) {}

  std::string_view name() const override { return "verbs"; }
  bool canReach(const connect::Endpoint& self, const connect::Endpoint& peer) const override;
  transport::GroupOffer prepareGroup(const connect::Endpoint& self, Endpoints members,
                                     MemoryBudget& budget) override;
  std::unique_ptr<transport::Connector> makeConnector(transport::ConnectorHooks hooks) override;
  void reconsider(const connect::Endpoint& peer) override;
  bool pollPaths() override;
  void forget(const connect::Endpoint& peer) override;
  std::unique_ptr<transport::MemoryHandle> registerMemory(transport::Bytes bytes) override;
  std::unique_ptr<transport::MemoryHandle> registerForCall(const transport::CallMemory& memory,
                                                           MemoryBudget& budget) override;
  transport::LinkEstimate estimate(const connect::Endpoint& self, Endpoints peers) const override;
  std::string describeLink(const connect::Endpoint& peer) const override;
  transport::HostReport describeHost() const override;

  // Opens them on first use. Throws SetupError, saying why, if none can be used, or ArgumentError
  // if Options::rdmaDevices is wrong.
  Devices openDevices();
  const std::shared_ptr<MemoryRegistry>& registry() const noexcept { return registry_; }
  ConnectThreads& connectThreads() noexcept { return connectThreads_; }
  bool isForced() const noexcept { return options_.transport == Transport::kVerbs; }

  // Peers are named by Endpoint::id.
  PeerStatus statusOf(std::uint64_t peer) const;
  void setStatus(std::uint64_t peer, PeerStatus status);

  // Logs why TCP is used. A rank warns at most once, and all else is for LogLevel::kInfo.
  void reportFallback(bool warns, std::string_view why);

 private:
  std::shared_ptr<RingPool> reserveRings(std::size_t peers, MemoryBudget& budget);
  bool hasActivePort() const;
  void commit(std::size_t rank, std::span<const std::uint64_t> peers,
              std::shared_ptr<RingPool> rings, std::span<const std::string> published);

  const Options options_;
  const std::shared_ptr<MemoryRegistry> registry_ = std::make_shared<MemoryRegistry>();
  ConnectThreads connectThreads_;
  std::atomic<bool> hasWarned_{false};
  mutable Mutex mutex_;  // taken after the mesh's, and before the registry's
  Devices devices_ WIGWAG_GUARDED_BY(mutex_);
  std::map<std::uint64_t, PeerStatus> peers_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::verbs
