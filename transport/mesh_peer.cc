#include "transport/mesh_peer.h"

#include <fmt/core.h>

#include <cerrno>
#include <new>
#include <utility>

#include "core/log.h"
#include "core/system.h"
#include "core/wire.h"
#include "transport/addresses.h"
#include "transport/shm/shm_link.h"
#include "transport/tcp/tcp_link.h"
#include "transport/tcp/tcp_socket.h"

namespace wigwag::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxMessageBytes = std::size_t{1} << 20;
// Longer than a kernel may delay an acknowledgement.
constexpr auto kOverdueAfter = 250ms;
// So that one talkative peer does not keep the thread from the others.
constexpr int kFramesPerTurn = 64;
constexpr int kTicksBeforeCallBack = 3;
constexpr int kTicksBetweenCallBacks = 30;
constexpr std::uint64_t kCallBackHops = 32;

}  // namespace

Transport transportBetween(const Endpoint& one, const Endpoint& other) {
  const bool isTcpForced = one.transport == Transport::kTcp || other.transport == Transport::kTcp;
  return one.hostKey == other.hostKey && !isTcpForced ? Transport::kShm : Transport::kTcp;
}

MeshPeer::MeshPeer(PeerHome& home, const Endpoint& endpoint)
    : home_(home),
      identity_(endpoint),
      reach_(endpoint),
      striping_(
          home.dialContext(),
          {.tellPeer = [this](FrameType type, std::string_view payload) { tell(type, payload); },
           .reserve = [&home](std::size_t count) { return home.reserveDescriptors(count); },
           .wake =
               [&home] {
                 const std::lock_guard lock(home.mutex());
                 home.wake();
               }}) {}

// Whatever goes wrong with one peer costs that peer and no other.
template <class Step>
void MeshPeer::guarded(const Step& step) {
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

void MeshPeer::connectControl() {
  const std::lock_guard lock(home_.mutex());
  if (!std::exchange(wantsControl_, true)) home_.wake();
}

void MeshPeer::sendControl(std::string_view message) {
  if (message.size() > kMaxMessageBytes) {
    throw Error(fmt::format("a control message of {} bytes is over the limit of {}", message.size(),
                            kMaxMessageBytes));
  }
  const std::lock_guard lock(home_.mutex());
  if (isLost_ || deferredLoss_ || saidGoodbye_) return;
  if (isConnected_) return control_->send(FrameType::kMessage, message);
  unsent_.emplace_back(message);
  if (!std::exchange(wantsControl_, true)) home_.wake();
}

Link* MeshPeer::link() {
  // Acquire: pairs with the store in adoptLink.
  if (Link* link = link_.load(std::memory_order_acquire)) return link;
  if (!wantsLink_.load()) {
    const std::lock_guard lock(home_.mutex());
    wantsLink_ = true;
    wantsControl_ = true;
    home_.wake();
  }
  return nullptr;
}

std::optional<Loss> MeshPeer::loss() const {
  if (!isLost_.load()) return std::nullopt;  // pairs with the store in lose
  return loss_;
}

Silence MeshPeer::silence() const {
  const std::lock_guard lock(home_.mutex());
  if (isLost_) {
    return loss_.kind == Loss::Kind::kUnreachable ? Silence::kUnreachable : Silence::kUnknown;
  }
  if (controlDial_)
    return controlDial_->isAnyConnected() ? Silence::kFrozen : Silence::kUnreachable;
  if (!isConnected_) return Silence::kUnknown;
  return control_->unansweredFor(Clock::now()) > kOverdueAfter ? Silence::kUnreachable
                                                               : Silence::kFrozen;
}

void MeshPeer::learn(const Endpoint& endpoint) {
  // Addresses are only ever added, so a shorter list is an older one.
  const bool isNews = !reach_.isDiallable() || endpoint.addresses.size() > reach_.addresses.size();
  if (!isNews || !endpoint.isDiallable()) return;
  reach_ = endpoint;
  if (controlDial_ && !controlDial_->hasAsked()) controlDial_.reset();
  if (linkDial_ && !linkDial_->hasAsked()) linkDial_.reset();
  if (wantsControl_) home_.wake();
}

void MeshPeer::answerCallBack() {
  wantsControl_ = true;
  home_.wake();
}

void MeshPeer::forward(const CallBack& request) {
  tell(FrameType::kCallBack, WireWriter().put(request).bytes());
}

void MeshPeer::tell(FrameType type, std::string_view payload) {
  if (isConnected_ && !saidGoodbye_) control_->send(type, payload);
}

void MeshPeer::accept(const Visit& visit, std::unique_ptr<Channel> channel) {
  if (isLost_) return channel->send(FrameType::kRefused, "it has given this rank up for lost");
  const Endpoint& self = home_.dialContext().self;
  if (visit.purpose == Purpose::kControl) {
    const bool ownWins = controlDial_ && controlDial_->hasAsked() && self.id < identity_.id;
    if (control_ || deferredLoss_ || ownWins) return channel->send(FrameType::kCrossed);
    channel->send(FrameType::kAccepted);
    return guarded([&] { adoptControl(std::move(channel)); });
  }
  if (saidGoodbye_) return;
  if (visit.purpose == Purpose::kStripe) return striping_.accept(visit.key, std::move(channel));
  if (ownedLink_) return channel->send(FrameType::kRefused, "it has a link to this rank already");
  guarded([&] {
    if (channel->isTcp()) {
      channel->send(FrameType::kAccepted);
      adoptTcpLink(*channel);
    } else {
      const FileDescriptor file = createShmLinkFile();
      channel->sendFile(FrameType::kAccepted, file);
      adoptLink(makeShmLink(file, ShmSide::kMaker, channel->release()->release()));
    }
  });
}

void MeshPeer::advance(Clock::time_point now, bool isTick) {
  guarded([&] {
    if (!isLost_ && !control_ && !deferredLoss_ && wantsControl_) advanceControl(isTick);
    if (!isLost_ && !ownedLink_ && wantsLink_ && !saidGoodbye_) advanceLink(isTick);
    if (isConnected_ && !saidGoodbye_) striping_.advance(reach_, isTick);
  });
  if (deferredLoss_ && (!linkDial_ || !linkDial_->hasAsked() || now >= deferredUntil_)) {
    lose(*deferredLoss_);
  }
}

void MeshPeer::advanceControl(bool isTick) {
  const DialContext& context = home_.dialContext();
  if (!controlDial_) {
    if (!reach_.isDiallable()) return;
    controlDial_ = std::make_unique<Dial>(context, reach_, controlRoutes(context.self, reach_),
                                          Purpose::kControl);
  }
  if (auto answer = controlDial_->advance(isTick)) {
    dialledAt_ = answer->address;
    adoptControl(std::move(answer->channel));
  } else if (controlDial_->isGone() || controlDial_->isHopeless()) {
    lose({Loss::Kind::kUnreachable, controlDial_->report(), controlDial_->isGone()});
  } else if (isTick && !controlDial_->isAnyConnected() &&
             ++ticksUnanswered_ % kTicksBetweenCallBacks == kTicksBeforeCallBack) {
    home_.relay({context.self.id, identity_.id, randomId(), kCallBackHops});
  }
}

void MeshPeer::advanceLink(bool isTick) {
  const DialContext& context = home_.dialContext();
  if (!linkDial_) {
    if (!isConnected_) return;
    if (home_.rdma().statusOf(identity_.id).isUsed) return negotiateRdma();
    if (!dialledAt_) {
      if (!std::exchange(askedForLink_, true)) control_->send(FrameType::kWantLink);
      return;
    }
    // Ranks of one host talk over a Unix socket even when their data must go by TCP.
    const bool sameRoute =
        control_->isTcp() || transportBetween(context.self, reach_) == Transport::kShm;
    linkDial_ = std::make_unique<Dial>(
        context, reach_, sameRoute ? std::vector{*dialledAt_} : tcpRoutes(context.self, reach_),
        Purpose::kLink);
  }
  // A peer that is gone is left to the control connection, which knows whether it died.
  if (auto answer = linkDial_->advance(isTick)) {
    if (answer->channel->isTcp()) return adoptTcpLink(*answer->channel);
    adoptLink(makeShmLink(answer->file, ShmSide::kTaker, answer->channel->release()->release()));
  } else if (linkDial_->isHopeless() && !deferredLoss_) {
    lose({Loss::Kind::kUnreachable, linkDial_->report()});
  }
}

void MeshPeer::negotiateRdma() {
  if (rdma_) return;
  const auto onRefusal = [this](const std::string& why) {
    const DialContext& context = home_.dialContext();
    if (context.self.transport == Transport::kVerbs) {
      return lose({Loss::Kind::kUnreachable, "WIGWAG_TRANSPORT is verbs, but " + why});
    }
    log(context.log, LogLevel::kInfo, "no RDMA to {}, pid {}: {}", identity_.hostName,
        identity_.pid, why);
    home_.wake();
  };
  rdma_ = home_.rdma().negotiate(
      identity_.id, home_.dialContext().poller,
      {[this](std::string_view message) { tell(FrameType::kRdma, message); },
       [this](std::unique_ptr<Link> link, const std::string& /*rails*/) {
         adoptLink(std::move(link));
       },
       onRefusal, [this](const std::function<void()>& step) { guarded(step); }});
}

void MeshPeer::adoptControl(std::unique_ptr<Channel> channel) {
  controlDial_.reset();
  control_ = std::move(channel);
  control_->onReadable([this] { guarded([this] { readControl(); }); });
  isConnected_ = true;
  for (const std::string& message : std::exchange(unsent_, {})) {
    control_->send(FrameType::kMessage, message);
  }
  home_.notify([this](MeshObserver& observer) { observer.onConnected(*this); });
  home_.wake();  // a link may be waiting for this
}

// On loopback the processors are the limit, and stripes would gain nothing.
void MeshPeer::adoptTcpLink(Channel& channel) {
  if (home_.dialContext().self.networkKey == identity_.networkKey) {
    return adoptLink(std::make_unique<TcpLink>(channel.release()));
  }
  adoptLink(striping_.makeLink(channel.release(), dialledAt_));
  home_.wake();  // the peer may want stripes already
}

void MeshPeer::adoptLink(std::unique_ptr<Link> link) {
  linkDial_.reset();
  ownedLink_ = std::move(link);
  link_.store(ownedLink_.get(), std::memory_order_release);
  home_.notify([this](MeshObserver& observer) { observer.onConnected(*this); });
  const DialContext& context = home_.dialContext();
  if (const Rdma::Status rdma = home_.rdma().statusOf(identity_.id); rdma.isUsed) {
    return log(context.log, LogLevel::kDebug, "verbs link to {}, pid {}: {}", identity_.hostName,
               identity_.pid, rdma.detail);
  }
  log(context.log, LogLevel::kDebug, "{} link to {}, pid {}",
      transportBetween(context.self, identity_) == Transport::kShm ? "shm" : "tcp",
      identity_.hostName, identity_.pid);
}

void MeshPeer::readControl() {
  try {
    for (int turn = 0; turn < kFramesPerTurn && isConnected_; ++turn) {
      std::optional<Frame> frame = control_->receive(kMaxMessageBytes);
      if (!frame) return;
      handle(std::move(*frame));
    }
  } catch (const ConduitEnded& end) {
    // Only these come from the peer's own kernel. The rest are this kernel giving up.
    if (end.error() != 0 && end.error() != ECONNRESET && end.error() != EPIPE) throw;
    endControl({Loss::Kind::kDied, {}});
  }
}

void MeshPeer::handle(Frame frame) {
  switch (frame.type) {
    case FrameType::kMessage:
      return home_.notify([this, message = std::move(frame.payload)](MeshObserver& observer) {
        observer.onMessage(*this, message);
      });
    case FrameType::kHeartbeat:
      return;
    case FrameType::kWantLink:
      wantsLink_ = true;
      return home_.wake();
    case FrameType::kWantStripes:
    case FrameType::kHasStripe:
      striping_.hear(frame);
      return home_.wake();
    case FrameType::kRdma:
      negotiateRdma();
      return rdma_->onMessage(frame.payload);
    case FrameType::kCallBack:
      return home_.relay(WireReader(frame.payload).get<CallBack>());
    case FrameType::kGoodbye:
      return endControl({Loss::Kind::kClosed, {}});
    case FrameType::kGiveUp:
      return endControl({Loss::Kind::kUnreachable, "it gave this rank up: " + frame.payload});
    default:
      throw Error("it speaks another protocol");
  }
}

// The peer may have taken our link, and filled it, just before it left. Its verdict is then on the
// way on the other connection, and the loss waits for it, so that the data is not thrown away.
void MeshPeer::endControl(Loss loss) {
  isConnected_ = false;
  if (rdma_) rdma_->onPeerLost();
  control_.reset();
  if (!linkDial_ || !linkDial_->hasAsked()) return lose(std::move(loss));
  deferredUntil_ = Clock::now() + (loss.kind == Loss::Kind::kClosed ? 10s : 300ms);
  deferredLoss_ = std::move(loss);
  home_.wake();
}

void MeshPeer::beat(Clock::time_point now) {
  if (!needsHeartbeats() || saidGoodbye_) return;
  guarded([&] {
    if (control_->unansweredFor(now) >= kCutAfter) {
      throw Error(fmt::format("its host has acknowledged nothing for {} s", kCutAfter.count()));
    }
    striping_.checkPaths(now);
    if (control_->isFlushed()) control_->send(FrameType::kHeartbeat);
  });
}

void MeshPeer::stopDialling() noexcept {
  controlDial_.reset();
  linkDial_.reset();
  striping_.stopDialling();
}

void MeshPeer::lose(Loss loss) {
  if (isLost_) return;
  loss_ = std::move(loss);
  isLost_ = true;
  isConnected_ = false;
  stopDialling();
  deferredLoss_.reset();
  unsent_.clear();
  if (rdma_) rdma_->onPeerLost();
  // The connection stays open: if the network heals, its end would pass for proof of our death.
  if (control_) {
    control_->mute();
    control_->send(FrameType::kGiveUp, loss_.detail);
  }
  home_.notify([this](MeshObserver& observer) { observer.onLoss(*this, loss_); });
}

bool MeshPeer::leave() {
  if (isLost_ || deferredLoss_) return true;
  if (!isConnected_) return unsent_.empty();
  if (!std::exchange(saidGoodbye_, true)) {
    stopDialling();
    guarded([&] { control_->send(FrameType::kGoodbye); });
  }
  return isLost_ || control_->isDelivered();
}

void MeshPeer::hangUp() noexcept {
  if (controlDial_) controlDial_->sayGoodbye();
  saidGoodbye_ = true;
  isConnected_ = false;
  stopDialling();
  if (rdma_) rdma_->onPeerLost();
  control_.reset();
}

}  // namespace wigwag::detail
