#include "transport/mesh/mesh_peer.h"

#include <fmt/core.h>

#include <new>
#include <utility>

#include "core/wire.h"

namespace wigwag::detail::mesh {

using connect::FrameType;

// Whatever goes wrong with one peer costs that peer and no other.
void MeshPeer::guarded(const std::function<void()>& step) {
  try {
    step();
  } catch (const ResourceError& error) {
    lose({Loss::Kind::kNoResources, error.what()});
  } catch (const std::bad_alloc&) {
    lose({Loss::Kind::kNoResources, "out of memory. Check ulimit -v and the container's limit."});
  } catch (const Error& error) {
    lose({Loss::Kind::kUnreachable, error.what()});
  }
}

void MeshPeer::activate() {
  if (!isActive_) mesh_.activate(*this);
  isActive_ = true;
}

void MeshPeer::connectControl() {
  const MutexLock lock(mutex_);
  activate();
  control_.want(/*isSetUp=*/true);
}

std::shared_ptr<const void> MeshPeer::hold() {
  const MutexLock lock(mutex_);
  std::shared_ptr<const void> token = holders_.lock();
  if (!token) holders_ = token = std::make_shared<char>();
  return token;
}

bool MeshPeer::isUnused() {
  mutex_.assertHeld();
  return holders_.expired() && data_.isUnused();
}

bool MeshPeer::closeUnusedLink() {
  mutex_.assertHeld();
  if (!isUnused() || !data_.closeUnused()) return false;
  isConnected_ = false;
  return true;
}

void MeshPeer::wantControl() {
  mutex_.assertHeld();
  activate();
  control_.want();
}

bool MeshPeer::hasIdleConnection() const {
  const MutexLock lock(mutex_);
  return control_.hasIdleConnection();
}

bool MeshPeer::awaitsIdleConnection() const {
  const MutexLock lock(mutex_);
  return control_.awaitsIdleConnection();
}

void MeshPeer::sendControl(std::string_view message) {
  if (message.size() > kMaxControlMessageBytes) {
    throw Error(fmt::format("a control message of {} bytes is over the limit of {}", message.size(),
                            kMaxControlMessageBytes));
  }
  const MutexLock lock(mutex_);
  activate();
  control_.send(FrameType::kMessage, message);
}

void MeshPeer::sendVote(std::string_view message) {
  const MutexLock lock(mutex_);
  activate();
  control_.sendVote(message);
}

void MeshPeer::deliverBeforeLeaving() {
  const MutexLock lock(mutex_);
  control_.deliverBeforeLeaving();
}

transport::Link* MeshPeer::link() {
  // Acquire: pairs with the store in notifyConnected.
  if (transport::Link* link = link_.load(std::memory_order_acquire)) return link;
  if (!wantsLink_.load()) {
    const MutexLock lock(mutex_);
    activate();
    wantsLink_ = true;
    data_.want();
  }
  return nullptr;
}

void MeshPeer::requestDrain() {
  const MutexLock lock(mutex_);
  control_.sendIfConnected(FrameType::kDrain);
}

void MeshPeer::noteDeath() {
  const MutexLock lock(mutex_);
  activate();
  if (!std::exchange(isReportedDead_, true)) mesh_.wake();
}

std::optional<Loss> MeshPeer::loss() const {
  if (!isLost_.load()) return std::nullopt;  // pairs with the store in lose
  return loss_;
}

PeerLiveness MeshPeer::liveness() const {
  const MutexLock lock(mutex_);
  return isLost_ && loss_.kind == Loss::Kind::kUnreachable ? PeerLiveness::kUnreachable
                                                           : control_.liveness();
}

std::optional<std::string> MeshPeer::whyDialFails() const {
  const MutexLock lock(mutex_);
  return control_.whyDialFails();
}

std::optional<std::string> MeshPeer::whyLinkIsDown() const {
  const MutexLock lock(mutex_);
  return data_.whyDown();
}

FaultCounts MeshPeer::faultCounts() const {
  const MutexLock lock(mutex_);
  return {control_.breaks(), data_.breaks(), data_.resentBytes()};
}

std::string_view MeshPeer::transportName() const {
  const MutexLock lock(mutex_);
  return data_.transportName();
}

resume::ReceiveRate MeshPeer::receiveRate() const {
  const MutexLock lock(mutex_);
  return data_.receiveRate();
}

std::optional<Clock::duration> MeshPeer::clockOffset() const {
  const MutexLock lock(mutex_);
  return control_.clockOffset();
}

void MeshPeer::updateAddresses(const connect::Endpoint& endpoint) {
  mutex_.assertHeld();
  // Addresses are only ever added, so a shorter list is an older one.
  const bool isNewer =
      !latest_.isDiallable() || endpoint.addresses.size() > latest_.addresses.size();
  if (!isNewer || !endpoint.isDiallable()) return;
  latest_ = endpoint;
  control_.onNewAddresses();
  data_.onNewAddresses();
}

void MeshPeer::forward(const ReverseConnect& request) {
  mutex_.assertHeld();
  control_.sendIfConnected(FrameType::kReverseConnect, WireWriter().put(request).bytes());
}

void MeshPeer::accept(const connect::ConnectRequest& request,
                      std::unique_ptr<connect::FramedSocket> connection) {
  mutex_.assertHeld();
  activate();
  if (isLost_) return connection->send(FrameType::kRefused, "it has given this rank up for lost");
  guarded([&]() WIGWAG_REQUIRES(mutex_) {
    request.purpose == connect::Purpose::kLink ? data_.accept(request.key, *connection)
                                               : control_.accept(request, std::move(connection));
  });
}

void MeshPeer::advance(Clock::time_point now, bool isTick) {
  mutex_.assertHeld();
  if (isReportedDead_ && !control_.isConnected() && !deferredLoss_) {
    const bool isWitnessed = control_.hasSeenEndOfFile() && control_.hasAllVotes();
    control_.disconnect();
    onControlEnded({.kind = Loss::Kind::kDied, .isWitnessed = isWitnessed});
  }
  guarded([&]() WIGWAG_REQUIRES(mutex_) {
    control_.advance(isTick);
    data_.advance(now, isTick);
  });
  if (deferredLoss_ && (!data_.awaitsAnswer() || now >= deferredUntil_)) lose(*deferredLoss_);
}

bool MeshPeer::needsTicks() const {
  mutex_.assertHeld();
  return control_.needsTicks() || data_.needsTicks() || deferredLoss_;
}

Deadline MeshPeer::nextPoll() const {
  mutex_.assertHeld();
  return data_.nextPoll();
}

void MeshPeer::onHeartbeat(Clock::time_point now) {
  mutex_.assertHeld();
  guarded([&]() WIGWAG_REQUIRES(mutex_) {
    data_.onHeartbeat(now);  // first, since the heartbeat says whether the link is unused
    control_.onHeartbeat();
  });
}

bool MeshPeer::needsHeartbeats() const {
  mutex_.assertHeld();
  return control_.needsHeartbeats() || data_.needsHeartbeats();
}

void MeshPeer::notePathIsBack() {
  mutex_.assertHeld();
  data_.notePathIsBack();
}

void MeshPeer::notifyConnected() {
  mutex_.assertHeld();
  isConnected_ = control_.isEstablished();
  link_.store(data_.link(), std::memory_order_release);
  mesh_.notify([this](MeshObserver& observer) { observer.onConnected(*this); });
}

void MeshPeer::onControlReconnected() {
  mutex_.assertHeld();
  data_.onControlReconnected();
}

void MeshPeer::onControlFrame(connect::Frame frame) {
  mutex_.assertHeld();
  if (frame.type == FrameType::kMessage) {
    mesh_.notify([this, message = std::move(frame.payload)](MeshObserver& observer) {
      observer.onMessage(*this, message);
    });
  } else if (frame.type == FrameType::kDrain) {
    mesh_.notify([this](MeshObserver& observer) { observer.onDrainRequest(*this); });
  } else if (frame.type == FrameType::kReverseConnect) {
    mesh_.route(WireReader(frame.payload).get<ReverseConnect>());
  } else {
    data_.onControlFrame(frame);
  }
}

// The peer may have accepted our link, and filled it, just before it left. Its answer is then on
// the way on the other connection, and the loss waits for it, so that the data is not thrown away.
void MeshPeer::onControlEnded(Loss loss) {
  mutex_.assertHeld();
  if (!data_.awaitsAnswer()) return lose(std::move(loss));
  isConnected_ = false;
  data_.stopConnectors();
  deferredUntil_ =
      Clock::now() + (loss.kind == Loss::Kind::kClosed ? timing::kHandshakeTimeout
                                                       : timing::kLinkAnswerAfterDeath);
  deferredLoss_ = std::move(loss);
  mesh_.wake();
}

void MeshPeer::lose(Loss loss) {
  mutex_.assertHeld();
  if (isLost_) return;
  loss_ = deferredLoss_.value_or(std::move(loss));
  deferredLoss_.reset();
  loss_.wasConnected = control_.wasConnected();
  control_.giveUp(loss_.detail);
  data_.stopConnectors();
  data_.end();
  isLost_ = true;
  isConnected_ = false;
  mesh_.notify([this](MeshObserver& observer) { observer.onLoss(*this, loss_); });
}

bool MeshPeer::hasLink() const {
  mutex_.assertHeld();
  return link_.load() != nullptr && control_.wasConnected();
}

bool MeshPeer::isIdle() const {
  mutex_.assertHeld();
  return isLost_ || !isActive_;
}

std::size_t MeshPeer::reservedDescriptors() const {
  mutex_.assertHeld();
  return data_.reservedDescriptors();
}

bool MeshPeer::leave() {
  mutex_.assertHeld();
  bool isDone = true;
  guarded([&]() WIGWAG_REQUIRES(mutex_) {
    data_.leave();
    isDone = control_.leave();
  });
  return isDone;
}

bool MeshPeer::isCutOff() const {
  mutex_.assertHeld();
  return control_.isCutOff();
}

void MeshPeer::disconnect() noexcept {
  mutex_.assertHeld();
  isConnected_ = false;
  control_.disconnect();
  data_.stopConnectors();
}

}  // namespace wigwag::detail::mesh
