#include "communicator/setup/failure_detector.h"

#include <fmt/core.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

namespace wigwag::detail::setup {
namespace {

constexpr std::size_t kMostConnections = 64;

std::string describeEnd(int rank, const std::string& host, int pid, bool isDeath) {
  return fmt::format("rank {} ({}, pid {}) died{}", rank, host, pid, isDeath ? "" : ", or gave up");
}

}  // namespace

BootstrapFailureDetector::BootstrapFailureDetector(std::shared_ptr<Store> store, int rank, int size,
                                                   bool expectsOneHost)
    : store_(store),
      keys_(std::move(store)),
      rank_(rank),
      size_(size),
      expectsOneHost_(expectsOneHost),
      scanInterval_(std::max(timing::kBootstrapScanInterval,
                             (rank == 0 ? 0 : size) * timing::kBootstrapCheckPerRank)) {}

BootstrapFailureDetector::~BootstrapFailureDetector() {
  if (context_) context_->mesh().releaseLivenessConnections(ownRecord_.nonce);
}

void BootstrapFailureDetector::attend(std::uint64_t nonce) {
  if (size_ == 1) return;
  ownRecord_ = {nonce, size_, 0, {}};
  if (!trustsAllRecords_)
    earlierDeath_ = keys_.readDeath().value_or(bootstrap::DeathRecord{}).nonce;
  const auto [key, value] = bootstrap::RendezvousKeys::recordOf(
      {nonce, size_, rank_, describeEnd(rank_, os::hostName(), getpid(), /*isDeath=*/true)});
  onDisconnect_.emplace(store_, key, value);
  if (context_) {
    context_->mesh().offerLivenessConnections(nonce);
    publishAddress();
  }
  nextScan_ = Clock::now() + scanInterval_;
}

void BootstrapFailureDetector::publishAddress() {
  self_ = context_->mesh().self();
  ownRecord_.endpoint =
      context_->mesh().isListening() ? self_.forLivenessOnly(ownRecord_.nonce).serialise() : "";
  ++ownRecord_.version;
  keys_.publishAddress(rank_, ownRecord_);
}

void BootstrapFailureDetector::confirmPeer(int rank, std::uint64_t nonce) {
  if (rank == rank_ || rank >= size_) return;
  if (confirmed_.try_emplace(rank, nonce).second && rank_ == 0) arrivals_.push_back(rank);
}

// In a large group only nearby ranks and neighbours are confirmed, and each rank has those.
void BootstrapFailureDetector::noteEnd(int rank, const connect::Endpoint& endpoint, bool isDeath) {
  if (const auto known = confirmed_.find(rank); known != confirmed_.end())
    suspect(rank, known->second, describeEnd(rank, endpoint.hostName, endpoint.pid, isDeath));
}

std::optional<bootstrap::SetupDiagnosis> BootstrapFailureDetector::findDeath() {
  if (death_) return death_;
  if (!ownRecord_.endpoint.empty() && !context_->mesh().isListening()) publishAddress();
  const Clock::time_point now = Clock::now();
  if (suspicion_ && now >= reportAt_ && hasStoppedListening(*suspicion_)) suspicion_.reset();
  const bool isDue = suspicion_ && now >= reportAt_;
  if (isDue || now >= nextScan_) {
    nextScan_ = now + scanInterval_;
    // The first death record stands, since a later rank may only have left because of it.
    std::optional<bootstrap::DeathRecord> death = keys_.readDeath();
    if (death && (death->nonce == earlierDeath_ || death->size != size_)) death.reset();
    if (!death && isDue) keys_.publishDeath(death.emplace(*suspicion_));
    if (death) return death_ = bootstrap::SetupDiagnosis{death->cause, {death->rank}};
    if (context_) scan();
  }
  if (!connections_) return std::nullopt;
  try {
    connections_->poll();
  } catch (const ResourceError&) {
    connections_.reset();  // set-up itself may need what they took
    return std::nullopt;
  }
  for (auto& [rank, peer] : peers_) checkConnection(rank, peer);
  return std::nullopt;
}

void BootstrapFailureDetector::scan() {
  for (const int dead : health_ ? health_->deadRanks() : std::vector<int>())
    noteEnd(dead, health_->roster().member(dead), /*isDeath=*/true);
  watchNearest(1);
  watchNearest(-1);
  watchArrivals();
  reach_ = std::min(2 * reach_, size_);
  // Also in the first scan, since the store may have been replaced.
  if (std::exchange(mustRewrite_, false)) publishAddress();
}

void BootstrapFailureDetector::watchNearest(int direction) {
  int unproved = 0;
  for (int distance = 1; distance < size_ && unproved < reach_; ++distance) {
    const int rank = (rank_ + size_ + direction * distance) % size_;
    WatchedPeer& peer = readPeer(rank);
    if (!peer.endpoint || peer.isReleased) continue;
    if (!isLocal(peer)) {
      if (expectsOneHost_) continue;
      mustRewrite_ = true;
      if (!peer.wasRewritten && !isOfThisRun(rank, peer)) {
        ++unproved;
        continue;
      }
    }
    hold(rank, peer);
    if (!peer.isGone) return;
  }
}

// A rank that died at once may look to its neighbours as if it were of an earlier run. Rank 0 has
// seen it join.
void BootstrapFailureDetector::watchArrivals() {
  while (!arrivals_.empty() && (!connections_ || connections_->size() < kMostConnections)) {
    const int rank = arrivals_.back();
    arrivals_.pop_back();
    if (WatchedPeer& peer = readPeer(rank); peer.endpoint && isLocal(peer)) {
      hold(rank, peer);
    }
  }
}

BootstrapFailureDetector::WatchedPeer& BootstrapFailureDetector::readPeer(int rank) {
  bootstrap::AddressRecord record = keys_.readAddress(rank).value_or(bootstrap::AddressRecord{});
  if (record.size != size_) record = {};
  const auto [entry, isFirst] = peers_.try_emplace(rank);
  WatchedPeer& peer = entry->second;
  if (record.nonce != peer.record.nonce) {
    if (connections_) connections_->drop(peer.record.nonce);
    peer = {};
    peer.isNew = !isFirst || trustsAllRecords_;
  } else if (record.version == peer.record.version) {
    return peer;
  } else {
    peer.wasRewritten = true;
  }
  peer.record = std::move(record);
  try {
    peer.endpoint = connect::Endpoint::parse(peer.record.endpoint);
  } catch (const Error&) {
    peer.endpoint.reset();
  }
  return peer;
}

// Whether the record is certainly of this run. A rewrite only shows that its owner was alive.
bool BootstrapFailureDetector::isOfThisRun(int rank, const WatchedPeer& peer) const {
  const auto confirmed = confirmed_.find(rank);
  return confirmed == confirmed_.end() ? peer.isNew : confirmed->second == peer.record.nonce;
}

bool BootstrapFailureDetector::isLocal(const WatchedPeer& peer) const {
  return peer.endpoint && peer.endpoint->networkKey == self_.networkKey;
}

void BootstrapFailureDetector::hold(int rank, WatchedPeer& peer) {
  if (!peer.endpoint || peer.isGone || peer.isReleased) return;
  peer.heldUntil = Clock::now() + timing::kLivenessHandOverScans * scanInterval_;
  mesh::Mesh& mesh = context_->mesh();
  try {
    if (!isLocal(peer)) mesh.admit({&*peer.endpoint, 1});
    if (!connections_) connections_.emplace(mesh.self(), mesh.tls());
    connections_->hold(*peer.endpoint, peer.record.nonce);
  } catch (const Error&) {
    peer.isReleased = true;  // set-up meets the same obstacle, and tells all ranks of it
  }
  checkConnection(rank, peer);
}

void BootstrapFailureDetector::checkConnection(int rank, WatchedPeer& peer) {
  if (!peer.endpoint || !connections_) return;
  using State = connect::LivenessConnections::State;
  const std::uint64_t nonce = peer.record.nonce;
  const std::optional<State> state = connections_->stateOf(nonce);
  peer.isReleased = peer.isReleased || state == State::kReleased;
  peer.isGone = peer.isGone || state == State::kGone;
  if (state == State::kCut || (peer.isGone && isOfThisRun(rank, peer))) {
    suspect(rank, nonce,
            describeEnd(rank, peer.endpoint->hostName, peer.endpoint->pid, state == State::kCut));
  }
  if (peer.isGone || Clock::now() > peer.heldUntil) connections_->drop(nonce);
}

// A rank that is out of descriptors refuses its callers as a dead one does. It stays in the
// allgather, to tell all ranks of its limit, and clears the address in its record.
bool BootstrapFailureDetector::hasStoppedListening(const bootstrap::DeathRecord& suspicion) {
  const bootstrap::AddressRecord& record = readPeer(suspicion.rank).record;
  return record.nonce == suspicion.nonce && record.endpoint.empty();
}

void BootstrapFailureDetector::suspect(int rank, std::uint64_t nonce, std::string cause) {
  if (suspicion_) return;
  suspicion_ = {nonce, size_, rank, std::move(cause)};
  reportAt_ = Clock::now() + timing::kBootstrapSuspicionDelay;
}

}  // namespace wigwag::detail::setup
