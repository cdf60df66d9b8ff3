#include "transport/mesh/data_channel.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/wire.h"
#include "transport/connect/addresses.h"

namespace wigwag::detail::mesh {
namespace {

// The key of a link's socket has the epoch, the provider's place, and the connector's own index.
constexpr std::uint64_t kKeysPerProvider = std::uint64_t{1} << 8;
constexpr std::uint64_t kKeysPerEpoch = std::uint64_t{1} << 16;

constexpr std::size_t providerOf(std::uint64_t key) {
  return key % kKeysPerEpoch / kKeysPerProvider;
}

}  // namespace

using connect::FrameType;

void DataChannel::want() {
  control_.want();
  if (!std::exchange(isWanted_, true)) mesh_.wake();
}

void DataChannel::onNewAddresses() {
  if (dial_ && !dial_->hasSentRequest()) dial_.reset();
}

void DataChannel::onControlReconnected() {
  toldReceived_ = 0;
  if (isWanted_ && !hasEnded_) relink(isDown());
}

void DataChannel::onControlFrame(const connect::Frame& frame) {
  if (hasEnded_) return;
  WireReader reader(frame.payload);
  if (frame.type == FrameType::kWantLink) {
    want();
  } else if (frame.type == FrameType::kLinkReceived || frame.type == FrameType::kLinkClosed) {
    if (resumable_ != nullptr) resumable_->acknowledge(reader.get<std::uint64_t>());
    hasPeerClosed_ = frame.type == FrameType::kLinkClosed;
    if (hasPeerClosed_) mesh_.wake();
  } else if (frame.type == FrameType::kRelink) {
    const auto epoch = reader.get<std::uint64_t>();
    onRelink(epoch, reader.getString());
  } else if (frame.type == FrameType::kConnector) {
    const auto key = reader.get<std::uint64_t>();
    const std::string message = reader.getString();
    enterEpoch(key / kKeysPerEpoch);
    if (isCurrent(key)) tryStep([&] { connectorOf(providerOf(key)).onMessage(message); });
  } else {
    throw Error("it speaks another protocol");
  }
}

void DataChannel::accept(std::uint64_t key, connect::FramedSocket& connection) {
  // A link that was closed cannot send again what the peer would drop with the old one.
  if (resumable_ != nullptr) poll(Clock::now());
  if (hasEnded_) return connection.send(FrameType::kCrossed);
  enterEpoch(key / kKeysPerEpoch);
  const std::uint64_t index = key % kKeysPerProvider;
  if (index == 0 && linkedBy_ && key / kKeysPerEpoch == epoch_) {
    if (resumable_ == nullptr)
      return connection.send(FrameType::kRefused, "it has a link to this rank already");
    relink(isFallback());  // the answer to its last dial was lost
  }
  if (!isCurrent(key)) return connection.send(FrameType::kCrossed);
  tryStep([&] { connectorOf(providerOf(key)).accept(index, connection); });
}

bool DataChannel::isCurrent(std::uint64_t key) const {
  return key / kKeysPerEpoch == epoch_ && linkedBy_.value_or(providerOf(key)) == providerOf(key);
}

void DataChannel::relink(bool isFallback, const std::string& whyBroken) {
  enterEpoch(epoch_ + (this->isFallback() == isFallback ? 2 : 1));
  control_.send(FrameType::kRelink, WireWriter().put(epoch_).putString(whyBroken).bytes());
}

// If both sides have found a break, only the one with the lower identity warns. It answers each
// report of a break, behind any report of its own. The other holds its warning until then, since a
// new link may be up before the control connection is.
void DataChannel::onRelink(std::uint64_t epoch, const std::string& whyBroken) {
  enterEpoch(epoch);
  peersEpoch_ = std::max(peersEpoch_, epoch);
  if (whyBroken.empty()) {
    if (peersEpoch_ >= lastBreak_) logHeldWarning();
    return;
  }
  if (hasLowerIdentity()) {
    control_.send(FrameType::kRelink, WireWriter().put(epoch).putString({}).bytes());
  } else {
    mustLogOutage_ = false;
    // A report with a later epoch is of another break.
    if (epoch <= mendedIn_) heldWarning_.clear();
    logHeldWarning();
  }
  if (epoch < epoch_) return;
  lastBreak_ = epoch_;
  if (linkedBy_) return countBreak();
  const std::string why = "on the peer's side, " + whyBroken;
  if (resumable_ != nullptr) {
    resumable_->suspend(why);
  } else if (!outage_) {  // the first link broke before this side had it
    outage_.emplace(mesh_, peer_, "link", why);
  }
}

// Only once there is a new link, since the peer may turn out to have left or died.
void DataChannel::countBreak() {
  if (linkedBy_ && lastBreak_ > countedUpTo_) {
    ++breaks_;
    countedUpTo_ = epoch_;
  }
}

void DataChannel::logHeldWarning() {
  if (!heldWarning_.empty()) mesh_.warn(std::exchange(heldWarning_, {}));
}

void DataChannel::leaveEpoch() {
  if (linkedBy_) {
    if (bestPaths_.empty()) bestPaths_ = resumable_->paths();
    earlierConnectors_.insert(connectors_.extract(*linkedBy_));
  }
  linkedBy_.reset();
  hasAsked_ = hasFailed_ = false;
  dial_.reset();
  connectors_.clear();
}

void DataChannel::enterEpoch(std::uint64_t epoch) {
  if (epoch <= epoch_ || (ownedLink_ && resumable_ == nullptr)) return;
  leaveEpoch();
  epoch_ = epoch;
  isClosedAsUnused_ = false;
  if (!isFallback()) isPathBack_ = false;
  for (const auto& provider : mesh_.providers()) {
    if (!isFallback()) provider->reconsider(peer_);
  }
  want();
  mesh_.wake();
}

void DataChannel::tryStep(const std::function<void()>& step) {
  if (hasFailed_) return;
  try {
    step();
  } catch (const Error& error) {
    if (resumable_ == nullptr) {
      if (dynamic_cast<const transport::PathDown*>(&error) == nullptr) throw;
      if (!outage_) outage_.emplace(mesh_, peer_, "link", error.what());
      mustLogOutage_ = hasLowerIdentity();
      mesh_.wake();  // for the heartbeats
    }
    hasFailed_ = true;
    if (resumable_ != nullptr) lastFailure_ = error.what();
    dial_.reset();
  }
}

void DataChannel::advance(Clock::time_point now, bool isTick) {
  if (hasEnded_) return;
  // The peer may have accepted this dial, and filled the link, before it closed that.
  if (hasPeerClosed_ && (linkedBy_ || resumable_ != nullptr) && !awaitsAnswer()) return end();
  if (resumable_ != nullptr) poll(now);
  tryStep([&] {
    if (isWanted_ && !linkedBy_ && !hasEnded_) advanceDial(isTick);
    if (!control_.isEstablished() || hasEnded_) return;
    for (const auto& [provider, connector] : earlierConnectors_) connector->advance(isTick);
    for (const auto& [provider, connector] : connectors_) {
      if (linkedBy_.value_or(provider) == provider) connector->advance(isTick);
    }
  });
}

bool DataChannel::needsTicks() const {
  return dial_ || (!hasEnded_ && !hasFailed_ && std::ranges::any_of(connectors_, [](auto& entry) {
           return entry.second->needsTicks();
         }));
}

transport::Connector& DataChannel::connectorOf(std::size_t provider) {
  if (const auto known = connectors_.find(provider); known != connectors_.end())
    return *known->second;
  if (provider >= mesh_.providers().size()) throw Error("it speaks another protocol");
  const std::uint64_t key = epoch_ * kKeysPerEpoch + provider * kKeysPerProvider;
  transport::ConnectorHooks hooks{
      .context = mesh_.dialContext(),
      .peer = peer_,
      .sendMessage =
          [this, key](std::string_view message) {
            control_.send(FrameType::kConnector, WireWriter().put(key).putString(message).bytes());
          },
      .openSocket = [this, key](bool needsTcp) { openSocket(key, needsTcp); },
      .firstDialKey = key,
      .reserveDescriptors =
          [this](std::size_t count) {
            if (reservedDescriptors_ == 0 && mesh_.reserveDescriptors(count))
              reservedDescriptors_ = count;
            return reservedDescriptors_ > 0;
          },
      .onLink = [this, provider](auto link) { adopt(provider, std::move(link)); },
      .guard =
          [this](const std::function<void()>& step) { owner_.guarded([&] { tryStep(step); }); },
      .wake = [this] { mesh_.wake(); }};
  return *connectors_
              .emplace(provider, mesh_.providers()[provider]->makeConnector(std::move(hooks)))
              .first->second;
}

void DataChannel::advanceDial(bool isTick) {
  if (!dial_ && control_.isConnected())
    connectorOf(isFallback() ? mesh_.fallbackProvider(peer_) : mesh_.chooseProvider(peer_)).start();
  if (!dial_) return;
  // A peer that is gone is left to the control connection, which knows whether it died. So is an
  // outage of the whole network.
  if (auto result = dial_->advance(isTick)) {
    connectorOf(providerOf(std::exchange(dial_, nullptr)->key())).onDialled(*result);
  } else if (dial_->hasFailed() && control_.isConnected()) {
    throw Error(resumable_ != nullptr ? dial_->describeAttempts() : dial_->report());
  }
}

void DataChannel::openSocket(std::uint64_t key, bool needsTcp) {
  const std::optional<os::SocketAddress>& controlRoute = control_.dialledAt();
  if (!controlRoute) {
    if (!std::exchange(hasAsked_, true)) control_.send(FrameType::kWantLink);
    return;
  }
  const connect::DialContext& context = mesh_.dialContext();
  std::vector routes{*controlRoute};
  if (needsTcp && (epoch_ > 0 || controlRoute->family() == AF_UNIX)) {
    routes = connect::tcpRoutes(context.self, peer_);
    if (isFallback())
      std::ranges::stable_partition(
          routes, [&](const os::SocketAddress& route) { return route == *controlRoute; });
  }
  dial_ = std::make_unique<connect::Dial>(context, peer_, routes, connect::Purpose::kLink, key);
  dial_->waitOutOutage();
}

void DataChannel::adopt(std::size_t provider, std::unique_ptr<transport::Link> link) {
  if (resumable_ != nullptr) {
    resumable_->attach(std::move(link));
    earlierConnectors_.clear();
    const bool isBest = provider == mesh_.chooseProvider(peer_);
    nextFailBack_ = Clock::now() + (isBest ? timing::kFailBackInterval : Clock::duration());
  } else {
    if (link->canBreak()) {
      auto resumable = std::make_unique<resume::ResumableLink>(std::move(link), mesh_.resendPool(),
                                                               [this] { mesh_.wake(); });
      resumable_ = resumable.get();
      link = std::move(resumable);
    }
    ownedLink_ = std::move(link);
    owner_.notifyConnected();
  }
  if (std::exchange(mustLogOutage_, false) && outage_) {
    logHeldWarning();
    heldWarning_ = outage_->describeEnd();
    mendedIn_ = epoch_;
    if (hasLowerIdentity() || peersEpoch_ >= lastBreak_) logHeldWarning();
  }
  if (provider < std::exchange(bestProvider_, std::min(bestProvider_, provider)))
    bestPaths_.clear();
  dial_.reset();
  linkedBy_ = provider;
  countBreak();
  linkedFor_ = {};
  lastUse_ = Clock::now();
  lastFailure_.clear();
  mesh_.wake();
  const transport::Provider& used = *mesh_.providers()[provider];
  transportName_ = used.name();
  const std::string detail = used.describeLink(peer_);
  log(mesh_.dialContext().log, LogLevel::kDebug, "{} link to {}, pid {}{}{}", used.name(),
      peer_.hostName, peer_.pid, detail.empty() ? "" : ", ", detail);
}

void DataChannel::poll(Clock::time_point now) {
  const resume::ResumableLink::Status before = std::exchange(status_, resumable_->poll());
  if (status_.mustWakeUser) owner_.notifyConnected();
  if (isClosedAsUnused_) {
    if (!status_.isAwaited || hasEnded_) return;
    relink(/*isFallback=*/false);
  }
  if (status_.isAwaited || hasMovedSince(before)) lastUse_ = now;
  if (status_.isClosed) {
    if (!hasEnded_)
      control_.send(FrameType::kLinkClosed, WireWriter().put(status_.received).bytes());
    return end();
  }
  if (isDown()) {
    const std::string& why = status_.whyBroken;
    if (!outage_ || (linkedBy_ && hasMovedSince(atBreak_))) {
      outage_.emplace(mesh_, peer_, "link", why);
      atBreak_ = status_;
      mustLogOutage_ = linkedBy_ && !control_.isCloseExpected();
    } else if (linkedBy_) {
      // A link that breaks again and again, with nothing getting through, is as good as down.
      countOutage(std::exchange(linkedFor_, {}));
      if (hasEnded_) return;
    }
    // While a link is being replaced anyway, the peer may simply have been first to drop the old.
    if (linkedBy_ && control_.isCloseExpected()) {
      relink(/*isFallback=*/false);
    } else if (linkedBy_) {
      relink(/*isFallback=*/true, why);
      lastBreak_ = epoch_;
    }
  }

  // No event tells when there is room to resend, or whether the peer reads.
  isStalled_ = isStalled_ && status_.isBlocked;
  const bool needsDrain = status_.isResending || status_.isClosing || isStalled_;
  const bool isFresh = nextPoll_ == Deadline::max();
  if (isFresh || hasMovedSince(before)) lastProgress_ = now;
  if (!needsDrain) {
    nextPoll_ = Deadline::max();
  } else if (isFresh || now >= nextPoll_) {
    control_.sendIfConnected(FrameType::kDrain);
    nextPoll_ = now + timing::kFlushPoll.after(now - lastProgress_);
  }
}

bool DataChannel::hasMovedSince(const resume::ResumableLink::Status& earlier) const {
  return status_.received != earlier.received || status_.acknowledged != earlier.acknowledged;
}

void DataChannel::onHeartbeat(Clock::time_point now) {
  if (!needsHeartbeats()) return;
  if (resumable_ == nullptr) {
    if (hasFailed_) relink(/*isFallback=*/false);
    if (!control_.isPeerStopped()) countOutage(timing::kHeartbeatInterval);
    return;
  }
  if (!control_.isCloseExpected()) resumable_->checkPaths();
  poll(now);
  if (hasEnded_) return;
  isStalled_ = isStalled_ || (status_.isBlocked && status_.acknowledged == lastAcknowledged_);
  lastAcknowledged_ = status_.acknowledged;
  // Frees the peer's last blocks, which no frame from here may acknowledge for a long time.
  if (std::exchange(toldReceived_, status_.received) != status_.received)
    control_.sendIfConnected(FrameType::kLinkReceived, WireWriter().put(toldReceived_).bytes());
  const bool staysDown = std::exchange(wasDown_, isDown()) && isDown();
  // The peer would take the end of a dial that it has accepted for a break.
  if (hasFailed_ || (staysDown && !isFallback() && !awaitsAnswer())) relink(isDown());
  if (linkedBy_ && (isPathBack_ || now >= nextFailBack_)) failBack();
  if (outage_ && !hasEnded_) checkOutage();
  // A peer that is in no call leaves the last credit unread, which would keep the link open.
  if (!status_.isAllAcknowledged && now - lastUse_ >= timing::kUnusedTimeout)
    control_.sendIfConnected(FrameType::kDrain);
}

bool DataChannel::isUnused() const {
  if (!isWanted_ && !linkedBy_) return connectors_.empty();
  return resumable_ != nullptr && linkedBy_ && !outage_ && status_.isAllAcknowledged &&
         Clock::now() - lastUse_ >= timing::kUnusedTimeout;
}

bool DataChannel::closeUnused() {
  if (!linkedBy_) return true;
  if (!resumable_->disconnect(status_)) return false;
  leaveEpoch();
  bestPaths_.clear();
  earlierConnectors_.clear();
  isWanted_ = false;
  isClosedAsUnused_ = true;
  return true;
}

void DataChannel::checkOutage() {
  if (!linkedBy_ && isDown()) {
    if (!control_.isPeerStopped()) countOutage(timing::kHeartbeatInterval);
  } else if (hasMovedSince(atBreak_) ||
             (linkedFor_ += timing::kHeartbeatInterval) > timing::kLinkStableTime) {
    outage_.reset();
  }
}

void DataChannel::countOutage(Clock::duration time) {
  if (!outage_ || !outage_->count(time)) return;
  // No link is tried while the control connection is down, so that one's reason is the newest.
  const std::string lastTry =
      control_.describeFailingDial().value_or(dial_ ? dial_->describeAttempts() : lastFailure_);
  owner_.lose({Loss::Kind::kUnreachable, outage_->describeFailure(lastTry)});
}

std::optional<std::string> DataChannel::whyDown() const {
  const bool hasNoLink = resumable_ == nullptr || isDown();
  return outage_ && hasNoLink && !hasEnded_ ? std::optional(outage_->why()) : std::nullopt;
}

void DataChannel::failBack() {
  nextFailBack_ = Deadline::max();
  if (std::exchange(isPathBack_, false)) {
    // The very first link may have been made without that path.
    for (const auto& provider : mesh_.providers()) provider->reconsider(peer_);
    if (mesh_.chooseProvider(peer_) < *linkedBy_) return relink(/*isFallback=*/false);
  }
  const std::vector<std::string> paths = resumable_->paths();
  const auto isInUse = [&](const std::string& path) {
    return std::ranges::find(paths, path) != paths.end();
  };
  const bool isBest = bestPaths_.empty() ? !isFallback() : std::ranges::all_of(bestPaths_, isInUse);
  if (isBest) return bestPaths_.clear();
  relink(/*isFallback=*/false);
}

void DataChannel::stopConnectors() noexcept {
  for (const Connectors* connectors : {&earlierConnectors_, &connectors_}) {
    for (const auto& [provider, connector] : *connectors) connector->stop();
  }
}

void DataChannel::leave() {
  if (resumable_ != nullptr && !hasEnded_) poll(Clock::now());
  end();
}

void DataChannel::end() {
  if (std::exchange(hasEnded_, true)) return;
  dial_.reset();
  nextPoll_ = Deadline::max();
  if (resumable_ == nullptr) return;
  resumable_->end();
  owner_.notifyConnected();
  logHeldWarning();
}

}  // namespace wigwag::detail::mesh
