#pragma once

#include <wigwag/store.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "communicator/context.h"
#include "communicator/fault/group_health.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "rendezvous/bootstrap/store_allgather.h"
#include "rendezvous/stores/on_disconnect_key.h"
#include "transport/connect/liveness_connections.h"

namespace wigwag::detail::setup {

// Notices a rank that dies while the ranks meet at a store, before they have control connections.
//
// Each rank writes an address record to the store. While it has to wait, it holds a liveness
// connection to the nearest rank on either side that has arrived. Whoever sees one end writes a
// death record, which all ranks look for. The built-in store writes one itself when a rank's
// connection to it ends.
//
// An address in the store may be left from an earlier run. So it is trusted only if its rank
// accepts a connection, if the allgather confirms it, or if it was written while this rank watched.
// A rank opens no listener for other hosts before it has such proof of one. To give that proof, it
// keeps rewriting its own record while it sees one from another host. A rank that expects its group
// to be on one host ignores such records, since anyone may have written them.
class BootstrapFailureDetector final : public bootstrap::BootstrapObserver {
 public:
  BootstrapFailureDetector(std::shared_ptr<Store> store, int rank, int size, bool expectsOneHost);
  BootstrapFailureDetector(const BootstrapFailureDetector&) = delete;
  BootstrapFailureDetector& operator=(const BootstrapFailureDetector&) = delete;
  ~BootstrapFailureDetector() override;

  // Before the first allgather. Without a context, this rank has no liveness connections.
  void use(std::shared_ptr<communicator::Context> context) { context_ = std::move(context); }
  // For a store that can hold nothing of an earlier run.
  void trustAllRecords() { trustsAllRecords_ = true; }
  // Once there are control connections, they are evidence too.
  void watch(std::shared_ptr<fault::GroupHealth> health) { health_ = std::move(health); }

  // This rank has seen its control connection to a neighbour end.
  void noteEnd(int rank, const connect::Endpoint& endpoint, bool isDeath);

  void attend(std::uint64_t nonce) override;
  void confirmPeer(int rank, std::uint64_t nonce) override;
  std::optional<bootstrap::SetupDiagnosis> findDeath() override;

 private:
  // What is known of the latest address record under one rank's key.
  struct WatchedPeer {
    bootstrap::AddressRecord record;
    // Empty if there is none that could be of this run.
    std::optional<connect::Endpoint> endpoint;
    bool isNew = false;  // its owner arrived while this rank watched
    bool wasRewritten = false;
    bool isReleased = false;
    bool isGone = false;
    Deadline heldUntil;
  };

  void scan();
  void watchNearest(int direction);
  void watchArrivals();
  WatchedPeer& readPeer(int rank);
  bool isOfThisRun(int rank, const WatchedPeer& peer) const;
  bool isLocal(const WatchedPeer& peer) const;
  void hold(int rank, WatchedPeer& peer);
  void checkConnection(int rank, WatchedPeer& peer);
  bool hasStoppedListening(const bootstrap::DeathRecord& suspicion);
  void suspect(int rank, std::uint64_t nonce, std::string cause);
  void publishAddress();

  std::shared_ptr<Store> store_;
  bootstrap::RendezvousKeys keys_;
  const int rank_;
  const int size_;
  const bool expectsOneHost_;
  const Clock::duration scanInterval_;
  bool trustsAllRecords_ = false;
  std::shared_ptr<communicator::Context> context_;
  std::shared_ptr<fault::GroupHealth> health_;
  connect::Endpoint self_;
  bootstrap::AddressRecord ownRecord_;
  std::optional<stores::OnDisconnectKey> onDisconnect_;
  std::optional<connect::LivenessConnections> connections_;

  std::map<int, std::uint64_t> confirmed_;
  std::vector<int> arrivals_;  // that rank 0 has not looked at yet
  std::map<int, WatchedPeer> peers_;
  int reach_ = 2;  // how many unproved records of other hosts a scan looks past, either way
  bool mustRewrite_ = true;
  Deadline nextScan_ = Deadline::max();

  std::uint64_t earlierDeath_ = 0;  // the nonce in the death record that was there at the start
  std::optional<bootstrap::DeathRecord> suspicion_;
  Deadline reportAt_;
  std::optional<bootstrap::SetupDiagnosis> death_;
};

}  // namespace wigwag::detail::setup
