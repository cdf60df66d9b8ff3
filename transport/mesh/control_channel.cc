#include "transport/mesh/control_channel.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/os/system.h"
#include "core/wire.h"
#include "transport/connect/addresses.h"

namespace wigwag::detail::mesh {

using connect::FrameType;

namespace {

// So that one talkative peer does not keep the thread from the others.
constexpr int kFramesPerTurn = 64;
constexpr int kTicksBeforeReverseConnect = timing::kReverseConnectDelay / timing::kDialTick;
constexpr int kTicksBetweenReverseConnects = timing::kReverseConnectInterval / timing::kDialTick;
constexpr std::uint64_t kReverseConnectHops = 32;

constexpr bool isNumbered(FrameType type) {
  return type >= FrameType::kMessage && type < FrameType::kResume;
}

}  // namespace

ControlChannel::ControlChannel(MeshServices& mesh, const connect::Endpoint& peer,
                               ChannelOwner& owner)
    : mesh_(mesh),
      peer_(peer),
      owner_(owner),
      idle_(
          mesh, peer,
          [this](auto framesUpToVote) {
            endOfFile_ = EndOfFile{framesUpToVote};
            mesh_.wake();
          },
          [this] { owner_.notifyConnected(); }) {}

void ControlChannel::want(bool isSetUp) {
  noteUse();
  if (std::exchange(isWanted_, true)) return;
  isSetUp_ = isSetUp;
  mesh_.wake();
}

void ControlChannel::onNewAddresses() {
  if (dial_ && !dial_->hasSentRequest()) dial_.reset();
  if (isWanted_) mesh_.wake();
}

PeerLiveness ControlChannel::liveness() const {
  using enum PeerLiveness;
  if (dial_) return dial_->isAnyConnected() ? kFrozen : kUnreachable;
  if (!isEstablished()) return kUnknown;
  return !socket_ || socket_->unansweredFor(Clock::now()) > timing::kAckOverdue ? kUnreachable
                                                                                : kFrozen;
}

std::optional<std::string> ControlChannel::whyDialFails() const {
  return dial_ && dial_->isFailing() ? std::optional(dial_->report()) : std::nullopt;
}

bool ControlChannel::isPeerStopped() const {
  if (!socket_) return dial_ && dial_->isAnyConnected();
  return unheardFor_ > timing::kPathTimeout;
}

// The end of the control connection does not show it: the peer may have had frames that its kernel
// had not taken, or no socket for them yet.
bool ControlChannel::hasAllVotes() const {
  return endOfFile_ && endOfFile_->framesUpToVote && received_ >= *endOfFile_->framesUpToVote;
}

void ControlChannel::send(FrameType type, std::string_view payload) {
  if (hasEnded_ || saidGoodbye_) return;
  if (!socket_ || isTcp()) unacknowledged_.emplace_back(type, payload);
  if (socket_) socket_->send(type, payload);
  want();
}

// What a Unix socket has taken is never lost, so its frames are not counted.
void ControlChannel::sendVote(std::string_view message) {
  send(FrameType::kMessage, message);
  if (!socket_ || isTcp()) return idle_.noteVote(acknowledged_ + unacknowledged_.size());
  if (!socket_->isFlushed()) idle_.noteLostVote();
}

void ControlChannel::sendIfConnected(FrameType type, std::string_view payload) {
  if (isConnected()) socket_->send(type, payload);
}

void ControlChannel::accept(const connect::ConnectRequest& request,
                            std::unique_ptr<connect::FramedSocket> connection) {
  const bool isIdle = request.purpose == connect::Purpose::kIdle;
  const bool ownWins = dial_ && dial_->hasSentRequest() && mesh_.dialContext().self.id < peer_.id;
  if (hasEnded_ || (isIdle ? !socket_ : ownWins || (socket_ && request.key <= epoch_)))
    return connection->send(FrameType::kCrossed);
  connection->send(FrameType::kAccepted);
  if (isIdle) return idle_.hold(std::move(connection));
  dialledAt_.reset();
  adopt(std::move(connection), request.key);
}

void ControlChannel::advance(bool isTick) {
  if (hasEnded_) return;
  if (!socket_ && isWanted_) advanceDial(isTick);
  if (outage_ && !hasEnded_ && isProvedDead(isTick)) {
    if (wasConnected()) return end({Loss::Kind::kDied, {}});
    return owner_.lose({Loss::Kind::kUnreachable, dial_->report(), /*gone=*/true});
  }
  idle_.advance(isTick);
}

bool ControlChannel::needsTicks() const {
  return !hasEnded_ && (dial_ || outage_ || idle_.needsTicks());
}

void ControlChannel::advanceDial(bool isTick) {
  const connect::DialContext& context = mesh_.dialContext();
  if (!dial_) {
    if (!peer_.isDiallable()) return;
    // It has been reached before, so it gets as long as a connection that had stayed open.
    if (isClosedAsUnused_ && !outage_)
      beginOutage("it had been closed as unused", /*isFault=*/false);
    dial_ =
        std::make_unique<connect::Dial>(context, peer_, connect::controlRoutes(context.self, peer_),
                                        connect::Purpose::kControl, epoch_ + 1);
    if (!isSetUp_) dial_->waitOutOutage();
  }
  if (auto result = dial_->advance(isTick)) {
    // Only the side that dialled warns, so that it is said once.
    if (outage_ && isFault_) mesh_.warn(outage_->describeEnd());
    dialledAt_ = result->address;
    adopt(std::move(result->connection), dial_->key());
  } else if (outage_ ? dial_->isRefused() : dial_->isGone() || dial_->hasFailed()) {
    owner_.lose({Loss::Kind::kUnreachable, dial_->report(), dial_->isGone()});
  } else if (isTick && !dial_->isAnyConnected() &&
             ++ticksUnanswered_ % kTicksBetweenReverseConnects == kTicksBeforeReverseConnect) {
    mesh_.route({context.self.id, peer_.id, os::randomId(), kReverseConnectHops});
  }
}

void ControlChannel::adopt(std::unique_ptr<connect::FramedSocket> connection, std::uint64_t epoch) {
  const bool isFirst = std::exchange(epoch_, std::max<std::uint64_t>(epoch, 1)) == 0;
  const bool wasBroken = !std::exchange(isClosedAsUnused_, false) && !isFirst;
  if (wasBroken && !isCloseExpected()) ++breaks_;
  noteUse();
  dial_.reset();
  outage_.reset();
  endOfFile_.reset();
  isWanted_ = true;
  socket_ = std::move(connection);
  socket_->setResetOnClose(true);
  socket_->onReadable([this] { owner_.guarded([this] { read(); }); });
  if (isTcp()) path_ = connect::Path(socket_->socket());
  nextArriving_ = 0;
  unheardFor_ = {};

  if (acknowledged_ > 0) socket_->send(FrameType::kResume, WireWriter().put(acknowledged_).bytes());
  for (const auto& [type, payload] : unacknowledged_) socket_->send(type, payload);
  if (!isTcp()) unacknowledged_.clear();
  if (saidGoodbye_) socket_->send(FrameType::kGoodbye);

  idle_.reset();
  if (dialledAt_) idle_.dial(*dialledAt_);
  wasBroken ? owner_.onControlReconnected() : owner_.notifyConnected();
  heartbeats_ = {};
  mesh_.wake();  // a link may be waiting for this
}

void ControlChannel::read() {
  try {
    for (int turn = 0; turn < kFramesPerTurn && !hasEnded_; ++turn) {
      std::optional<connect::Frame> frame = socket_->receive(kMaxControlMessageBytes);
      if (!frame) return;
      handle(std::move(*frame));
    }
  } catch (const connect::StreamEnded& ended) {
    if (!isTcp()) {
      // All that the peer has written to the idle connection is here, even if its end is not.
      endOfFile_ = EndOfFile{idle_.readLatestCount()};
      return end({Loss::Kind::kDied, {}});
    }
    if (closeIfUnused()) return;
    if (ended.error() == 0 && !endOfFile_) endOfFile_ = EndOfFile{};
    onBreak(ended.what());
  }
}

void ControlChannel::handle(connect::Frame frame) {
  unheardFor_ = {};
  if (isNumbered(frame.type)) {
    if (nextArriving_++ < received_) return;  // it came on an earlier socket too
    ++received_;
    noteUse();
  }
  if (frame.type == FrameType::kResume) {
    nextArriving_ = WireReader(frame.payload).get<std::uint64_t>();
    if (nextArriving_ > received_) throw Error("it speaks another protocol");
  } else if (frame.type == FrameType::kHeartbeat) {
    WireReader reader(frame.payload);
    const auto counted = reader.get<std::uint64_t>();
    for (; acknowledged_ < counted && !unacknowledged_.empty(); ++acknowledged_)
      unacknowledged_.pop_front();
    ++heartbeats_.heard;
    heartbeats_.heardByPeer = reader.get<std::uint64_t>();
    heartbeats_.isUnusedByPeer = reader.get<std::uint8_t>() != 0;
    clockOffset_.read(reader);
  } else if (frame.type == FrameType::kGoodbye) {
    // The peer waits for this answer, which a reset would discard. Behind it, an end of file
    // cannot pass for a death.
    if (isTcp()) sendIfConnected(FrameType::kGoodbye);
    socket_->setResetOnClose(!socket_->isFlushed());
    end({Loss::Kind::kClosed, {}});
  } else if (frame.type == FrameType::kGiveUp) {
    end({Loss::Kind::kUnreachable, "it gave this rank up: " + frame.payload});
  } else {
    owner_.onControlFrame(std::move(frame));
  }
}

void ControlChannel::onBreak(std::string_view why) {
  socket_.reset();
  beginOutage(fmt::format("{} on {}", why, path_.describe()), /*isFault=*/!isCloseExpected());
}

void ControlChannel::beginOutage(std::string why, bool isFault) {
  outage_.emplace(mesh_, peer_, "control connection", std::move(why));
  isFault_ = isFault;
  brokenFor_ = {};
  ticksUnanswered_ = 0;
  mesh_.wake();
}

void ControlChannel::noteUse() {
  lastUse_ = Clock::now();
  heartbeats_.unusedFrom.reset();
  heartbeats_.isUnusedByPeer = false;
}

bool ControlChannel::closeIfUnused() {
  if (!heartbeats_.unusedFrom || !heartbeats_.isUnusedByPeer || !owner_.closeUnusedLink())
    return false;
  isClosedAsUnused_ = true;
  isWanted_ = false;
  heartbeats_ = {};
  socket_.reset();
  idle_.reset();
  endOfFile_.reset();
  return true;
}

// An end of file counts only if it comes with the break. Later, the peer may have voted to go on
// without this rank, in frames that never arrived, and its death must not help this side to a
// majority.
bool ControlChannel::isProvedDead(bool isTick) {
  if (isTick) brokenFor_ += timing::kDialTick;
  const bool isLate = brokenFor_ > timing::kDeathConfirmation;
  if (isLate) idle_.reset();
  // The end of the idle connection says more than that of this one, so it gets its time to come.
  if (idle_.carriesVotes()) return false;
  if (dial_ && dial_->isGone()) return true;
  if (!endOfFile_) return false;
  return dial_ ? !dial_->isAnyConnected() && (isLate || dial_->isPortClosed()) : isLate;
}

void ControlChannel::onHeartbeat() {
  if (!needsHeartbeats()) return;
  if (outage_) {
    if (!isPeerStopped() && outage_->count(timing::kHeartbeatInterval)) {
      owner_.lose({Loss::Kind::kUnreachable,
                   outage_->describeFailure(dial_ ? dial_->describeAttempts() : "")});
    }
    return;
  }
  if (connect::isPathSilent(socket_->socket()) ||
      (isPeerStopped() && connect::isBackingOffUncounted(socket_->socket())))
    return onBreak("nothing is acknowledged");
  unheardFor_ += timing::kHeartbeatInterval;
  if (endOfFile_ && (endOfFile_->age += timing::kHeartbeatInterval) > timing::kEndOfFileExpiry)
    endOfFile_.reset();
  if (dialledAt_) idle_.dial(*dialledAt_);
  if (heartbeats_.heardByPeer >= heartbeats_.unusedFrom && closeIfUnused()) return;
  if (!socket_->isFlushed()) return;
  const bool isUnused = unacknowledged_.empty() &&
                        Clock::now() - lastUse_ >= timing::kUnusedTimeout && owner_.isUnused();
  ++heartbeats_.sent;
  if (isUnused) {
    heartbeats_.unusedFrom = heartbeats_.unusedFrom.value_or(heartbeats_.sent);
    heartbeats_.lastUnused = heartbeats_.sent;
  } else {
    heartbeats_.unusedFrom.reset();
  }
  WireWriter heartbeat;
  clockOffset_.write(heartbeat.put(received_).put(heartbeats_.heard).put<std::uint8_t>(isUnused));
  sendIfConnected(FrameType::kHeartbeat, heartbeat.bytes());
}

void ControlChannel::stop() noexcept {
  hasEnded_ = true;
  dial_.reset();
  idle_.reset();
  unacknowledged_.clear();
}

void ControlChannel::end(Loss loss) {
  stop();
  socket_.reset();
  loss.isWitnessed = loss.kind == Loss::Kind::kClosed || hasAllVotes();
  owner_.onControlEnded(std::move(loss));
}

// The socket stays open, since resetting it would drop that last frame.
void ControlChannel::giveUp(std::string_view why) {
  if (!isTcp()) idle_.noteLostVote();  // a Unix socket cannot be reset, and later votes are dropped
  stop();
  if (!socket_) return;
  socket_->mute();
  socket_->send(FrameType::kGiveUp, why);
}

// Over TCP, only the peer's answer, which ends this channel, shows that the goodbye and the frames
// before it were not damaged.
bool ControlChannel::leave() {
  if (hasEnded_) return true;
  if (!isEstablished()) return unacknowledged_.empty();
  sendIfConnected(FrameType::kGoodbye);
  saidGoodbye_ = true;
  return !isTcp() && socket_ && socket_->isFlushed();
}

bool ControlChannel::isCutOff() const {
  return isEstablished() && acknowledged_ < mustDeliver_ &&
         liveness() == PeerLiveness::kUnreachable && !(dial_ && dial_->isPortClosed());
}

void ControlChannel::disconnect() noexcept {
  // A goodbye must never come before frames that were sent earlier.
  if (dial_ && unacknowledged_.empty()) dial_->sayGoodbye();
  if (socket_) socket_->setResetOnClose(false);
  stop();
  socket_.reset();
}

}  // namespace wigwag::detail::mesh
