#include "transport/mesh/mesh.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "core/os/system.h"
#include "transport/connect/acceptor.h"
#include "transport/connect/addresses.h"
#include "transport/connect/dial.h"
#include "transport/connect/poller.h"
#include "transport/connect/status_clients.h"
#include "transport/mesh/mesh_peer.h"

namespace wigwag::detail::mesh {
namespace {

constexpr std::size_t kReverseConnectsRemembered = 4096;

// Under the timeout, so that the error of a call that waits for the peer gives the addresses tried.
Clock::duration dialTimeoutFor(const Options& options, Clock::duration longest) {
  const Clock::duration half = std::min(options.timeout, timing::kForever) / 2;
  return std::max(std::min(half, longest), timing::kShortestDialTimeout);
}

}  // namespace

// Apart from the Mesh, so that a forked child can abandon it.
class Mesh::State final : public MeshServices {
 public:
  State(const Options& options, MeshObserver& observer, transport::Providers providers,
        MemoryBudget& budget)
      : observer_(observer),
        isTransportForced_(options.transport != Transport::kAuto),
        linkTimeout_(std::min(options.linkTimeout, timing::kForever)),
        resendPool_(budget, options.memoryLimit),
        providers_(std::move(providers)),
        self_(connect::Endpoint::ofThisRank(options)),
        tls_(connect::Tls::load(options)),
        context_{poller_,     self_,      dialTimeoutFor(options, timing::kLongestDialTimeout),
                 options.log, tls_.get(), dialTimeoutFor(options, linkTimeout_)},
        wakeUp_(os::FileDescriptor::open("cannot open an eventfd",
                                         [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })),
        wakeUpWatch_(poller_, wakeUp_.get(), [this] { takeWakeUp(); }),
        statusClients_(poller_, self_,
                       [this](std::uint64_t client, std::string request) {
                         notify([client, request = std::move(request)](MeshObserver& observer) {
                           observer.onStatusRequest(client, request);
                         });
                       }),
        acceptor_(poller_, self_, options, tls_.get(),
                  [this](const connect::ConnectRequest& request,
                         std::unique_ptr<connect::FramedSocket> connection) {
                    mutex_.assertHeld();
                    peerFor(request.caller).accept(request, std::move(connection));
                  }),
        thread_(os::startThread("wigwag-mesh", [this] { run(); })) {}

  Mutex& mutex() override { return mutex_; }
  const connect::DialContext& dialContext() override { return context_; }
  const transport::Providers& providers() override { return providers_; }
  bool isTransportForced() override { return isTransportForced_; }
  Clock::duration linkTimeout() override { return linkTimeout_; }
  resume::ResendPool& resendPool() override { return resendPool_; }
  bool isInherited() const { return generation_ != os::forkGeneration(); }

  void wake() noexcept override {
    if (!isWoken_.exchange(true)) eventfd_write(wakeUp_.get(), 1);
  }

  void notify(std::function<void(MeshObserver&)> call) override {
    mutex_.assertHeld();
    if (!leaveBy_) events_.push_back(std::move(call));
  }

  void activate(MeshPeer& peer) override {
    mutex_.assertHeld();
    active_.push_back(&peer);
  }

  // Floods the control connections, which reach every rank of a group in a few hops.
  void route(const ReverseConnect& request) override {
    mutex_.assertHeld();
    if (std::ranges::find(routed_, request.nonce) != routed_.end()) return;
    if (routed_.size() == kReverseConnectsRemembered) routed_.pop_front();
    routed_.push_back(request.nonce);
    if (request.to == self_.id) {
      if (const auto from = peers_.find(request.from); from != peers_.end())
        from->second->wantControl();
    } else if (request.hopsLeft > 0) {
      const ReverseConnect next{request.from, request.to, request.nonce, request.hopsLeft - 1};
      const auto to = peers_.find(request.to);
      if (to != peers_.end() && to->second->isControlConnected()) return to->second->forward(next);
      for (MeshPeer* peer : active_) peer->forward(next);
    }
  }

  // Half of the limit is left to the program, after the three that every peer may take.
  bool reserveDescriptors(std::size_t count) override {
    mutex_.assertHeld();
    const auto lowestFree =
        os::FileDescriptor::tryOpen([&] { return fcntl(wakeUp_.get(), F_DUPFD_CLOEXEC, 0); });
    rlimit limit{};
    if (!lowestFree || getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
    const std::size_t needed = static_cast<std::size_t>(lowestFree.get()) + 3 * peers_.size();
    if (needed + reserved_ + count > limit.rlim_cur / 2) return false;
    reserved_ += count;
    return true;
  }

 private:
  friend class Mesh;

  MeshPeer& peerFor(const connect::Endpoint& endpoint) WIGWAG_REQUIRES(mutex_) {
    if (const auto known = peers_.find(endpoint.id); known != peers_.end()) {
      known->second->updateAddresses(endpoint);
      return *known->second;
    }
    if (acceptor_.shortage()) wake();
    MeshPeer& peer =
        *peers_.emplace(endpoint.id, std::make_unique<MeshPeer>(*this, endpoint)).first->second;
    if (givenUp_.contains(endpoint.id)) {
      peer.lose({Loss::Kind::kUnreachable, "this rank has given it up for lost"});
      wake();
    }
    return peer;
  }

  void takeWakeUp() {
    mutex_.assertHeld();
    eventfd_t count = 0;
    eventfd_read(wakeUp_.get(), &count);
    // Before the peers are looked at, so that no `wake` is lost. Pairs with the exchange there.
    isWoken_.exchange(false);
    needsAdvance_ = true;
  }

  void run() noexcept {
    Deadline next = Deadline::max();
    std::vector<std::function<void(MeshObserver&)>> events;
    for (;;) {
      poller_.wait(next);
      MutexLock lock(mutex_);
      try {
        poller_.dispatch();
        next = advance(Clock::now());
      } catch (const std::exception&) {  // out of memory; what was ready is still ready
        next = Clock::now() + timing::kDialTick;
      }
      if (leaveBy_) {
        if (leave()) return;
        next = Clock::now() + timing::kFlushPoll.after(Clock::now() - leavingSince_);
        continue;
      }
      events.swap(events_);
      lock.unlock();
      for (const auto& event : events) ignoringErrors([&] { event(observer_); });
      events.clear();
      Deadline wanted = Clock::now() + timing::kDialTick;
      ignoringErrors([&] { wanted = observer_.onTick(Clock::now()); });
      next = std::min(next, wanted);
    }
  }

  template <class Call>
  static void ignoringErrors(const Call& call) noexcept {
    try {
      call();
    } catch (...) {  // as MeshObserver says, that one event is dropped
    }
  }

  // Does what is due, and returns when something next will be.
  Deadline advance(Clock::time_point now) WIGWAG_REQUIRES(mutex_) {
    const bool isTick = now >= nextTick_;
    const bool isHeartbeat = now >= nextHeartbeat_;
    if (isTick) nextTick_ = now + timing::kDialTick;
    if (isHeartbeat) nextHeartbeat_ = now + timing::kHeartbeatInterval;
    if (isTick) acceptor_.tick(now);
    if (isTick) statusClients_.tick();
    const std::optional<std::string>& shortage = acceptor_.shortage();

    if (isHeartbeat) {
      resendPool_.trim();
      pollPaths();
    }

    if (std::exchange(needsAdvance_, false) || needsTicks_ || isHeartbeat || shortage ||
        now >= nextPoll_) {
      needsTicks_ = needsHeartbeats_ = false;
      nextPoll_ = Deadline::max();
      if (shortage) loseUnlinkedPeers(*shortage);
      // By index, since one peer's frames can activate another.
      for (std::size_t index = 0; index < active_.size(); ++index) {  // NOLINT(*-loop-convert)
        MeshPeer* const peer = active_[index];
        if (isHeartbeat) peer->onHeartbeat(now);
        peer->advance(now, isTick);
        needsTicks_ = needsTicks_ || peer->needsTicks();
        needsHeartbeats_ = needsHeartbeats_ || peer->needsHeartbeats();
        nextPoll_ = std::min(nextPoll_, peer->nextPoll());
      }
    }
    return std::min({nextPoll_, needsHeartbeats_ ? nextHeartbeat_ : Deadline::max(),
                     needsTicks_ || acceptor_.needsTicks() || statusClients_.needsTicks()
                         ? nextTick_
                         : Deadline::max()});
  }

  void pollPaths() WIGWAG_REQUIRES(mutex_) {
    for (const auto& provider : providers_) {
      if (!provider->pollPaths()) continue;
      for (MeshPeer* peer : active_) peer->notePathIsBack();
    }
  }

  // A peer whose connection could not be accepted is among them.
  void loseUnlinkedPeers(const std::string& shortage) WIGWAG_REQUIRES(mutex_) {
    for (const auto& [id, peer] : peers_) {
      if (!peer->hasLink()) peer->lose({Loss::Kind::kNoResources, shortage});
    }
  }

  bool leave() noexcept WIGWAG_REQUIRES(mutex_) {
    bool isDone = true;
    const Clock::time_point now = Clock::now();
    for (MeshPeer* peer : active_) {
      if (peer->leave()) continue;
      isDone = false;
      // Once the network is back, the goodbye gets its usual time.
      if (peer->isCutOff())
        leaveBy_ = std::max(*leaveBy_, std::min(now + timing::kGoodbyeTimeout, leaveOutageBy_));
    }
    if (!isDone && now < *leaveBy_) return false;
    acceptor_.close();
    statusClients_.close();
    for (const auto& [id, peer] : peers_) peer->disconnect();
    return true;
  }

  MeshObserver& observer_;
  const bool isTransportForced_;
  const Clock::duration linkTimeout_;
  resume::ResendPool resendPool_;
  const unsigned generation_ = os::forkGeneration();
  const transport::Providers providers_;
  Mutex shutDownMutex_;  // taken before `mutex_`
  Mutex mutex_;

  connect::Poller poller_;  // only `wait` is called without the mutex
  connect::Endpoint self_ WIGWAG_GUARDED_BY(mutex_);
  const std::unique_ptr<connect::Tls> tls_;
  const connect::DialContext context_;
  const os::FileDescriptor wakeUp_;
  const connect::Poller::Watch wakeUpWatch_;
  std::atomic<bool> isWoken_{false};
  connect::StatusClients statusClients_ WIGWAG_GUARDED_BY(mutex_);
  connect::Acceptor acceptor_ WIGWAG_GUARDED_BY(mutex_);
  std::unordered_map<std::uint64_t, std::unique_ptr<MeshPeer>> peers_ WIGWAG_GUARDED_BY(mutex_);
  // Forgotten peers that may be alive. They have missed messages, so they must never be connected.
  std::unordered_set<std::uint64_t> givenUp_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<MeshPeer*> active_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<std::function<void(MeshObserver&)>> events_ WIGWAG_GUARDED_BY(mutex_);
  std::deque<std::uint64_t> routed_ WIGWAG_GUARDED_BY(mutex_);  // nonces of reverse connects
  std::size_t reserved_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::optional<Deadline> leaveBy_ WIGWAG_GUARDED_BY(mutex_);
  Deadline leaveOutageBy_ WIGWAG_GUARDED_BY(mutex_);
  Clock::time_point leavingSince_ WIGWAG_GUARDED_BY(mutex_);

  // Only the mesh's thread uses these.
  bool needsAdvance_ = false;
  bool needsTicks_ = false;
  bool needsHeartbeats_ = false;
  Deadline nextTick_;
  Deadline nextHeartbeat_;
  Deadline nextPoll_ = Deadline::max();

  std::thread thread_ WIGWAG_GUARDED_BY(shutDownMutex_);
};

Mesh::Mesh(const Options& options, MeshObserver& observer, transport::Providers providers,
           MemoryBudget& budget)
    : state_(std::make_unique<State>(options, observer, std::move(providers), budget)) {}

Mesh::~Mesh() {
  shutDown(deadlineAfter(timing::kGoodbyeTimeout));
  // A forked child has neither the thread nor the mappings, and the mutex may be held for ever.
  if (state_->isInherited()) std::ignore = state_.release();
}

connect::Endpoint Mesh::self() const {
  const MutexLock lock(state_->mutex_);
  return state_->self_;
}

void Mesh::admit(std::span<const connect::Endpoint> members) {
  const MutexLock lock(state_->mutex_);
  connect::Endpoint& self = state_->self_;
  connect::Acceptor& acceptor = state_->acceptor_;
  for (const auto& provider : providers()) provider->checkMembers(self, members);
  if (acceptor.shortage()) throw ResourceError(*acceptor.shortage());
  bool needsOutside = false;
  bool needsLoopback = false;
  for (const connect::Endpoint& member : members) {
    if (member.id == self.id) continue;
    // Between hosts the control connection is TCP, whatever carries the data.
    if (member.hostKey != self.hostKey || providers()[state_->chooseProvider(member)]->needsTcp())
      (member.networkKey == self.networkKey ? needsLoopback : needsOutside) = true;
  }
  if (needsOutside || needsLoopback) state_->resendPool_.reserve();
  if (needsOutside) acceptor.listenOutside();
  if (needsLoopback) acceptor.listenOnLoopback();
  self.addresses = acceptor.addresses();
  state_->wake();
}

Peer& Mesh::peer(const connect::Endpoint& endpoint) {
  const MutexLock lock(state_->mutex_);
  return state_->peerFor(endpoint);
}

Peer* Mesh::findPeer(std::uint64_t id) const {
  const MutexLock lock(state_->mutex_);
  const auto found = state_->peers_.find(id);
  return found == state_->peers_.end() ? nullptr : found->second.get();
}

bool Mesh::forgetPeers(const std::function<bool(const Peer&)>& release) {
  MutexLock lock(state_->mutex_);
  if (!state_->events_.empty()) return false;  // they point to their peers
  std::vector<MeshPeer*> idle;
  for (const auto& [id, peer] : state_->peers_) {
    if (peer->isIdle()) idle.push_back(peer.get());
  }
  lock.unlock();
  std::erase_if(idle, [&](const MeshPeer* peer) { return !release(*peer); });
  lock.lock();
  for (const MeshPeer* peer : idle) {
    for (const auto& provider : providers()) provider->forget(peer->endpoint());
    if (const std::optional<Loss> loss = peer->loss(); loss && !provesGone(*loss))
      state_->givenUp_.insert(peer->endpoint().id);
    state_->reserved_ -= peer->reservedDescriptors();
    std::erase(state_->active_, peer);
    state_->peers_.erase(std::uint64_t{peer->endpoint().id});
  }
  return true;
}

const transport::Providers& Mesh::providers() const noexcept { return state_->providers_; }

const transport::Provider& Mesh::providerFor(const connect::Endpoint& other) const {
  const MutexLock lock(state_->mutex_);
  return *providers()[state_->chooseProvider(other)];
}

void Mesh::answerStatusRequest(std::uint64_t client, std::string_view answer) {
  const MutexLock lock(state_->mutex_);
  state_->statusClients_.answer(client, answer);
}

void Mesh::offerFile(std::uint64_t key, os::FileDescriptor file) {
  const MutexLock lock(state_->mutex_);
  state_->acceptor_.offerFile(key, std::move(file));
}

void Mesh::withdrawFile(std::uint64_t key) noexcept {
  if (state_->isInherited()) return;
  const MutexLock lock(state_->mutex_);
  state_->acceptor_.withdrawFile(key);
}

os::FileDescriptor Mesh::fetchFile(const connect::Endpoint& owner, std::uint64_t key,
                                   Deadline deadline, const std::function<void()>& whileWaiting) {
  const connect::Endpoint caller = self();
  const std::string what =
      fmt::format("cannot get shared memory from {}, pid {}", owner.hostName, owner.pid);
  if (owner.hostKey != caller.hostKey) throw Error(what + ": it is on another host");
  connect::Poller poller;
  const connect::DialContext context{poller, caller, state_->dialContext().timeout, LogLevel::kOff};
  connect::Dial dial(context, owner, connect::controlRoutes(caller, owner), connect::Purpose::kFile,
                     key);
  for (Deadline nextTick = Clock::now() + timing::kDialTick;;) {
    const auto now = Clock::now();
    const bool isTick = now >= nextTick;
    if (auto result = dial.advance(isTick)) return std::move(result->file);
    if (dial.isGone() || dial.hasFailed()) throw PeerError(what + ": " + dial.report());
    if (now >= deadline) throw TimeoutError(what + ": timed out");
    if (isTick) {
      nextTick = now + timing::kDialTick;
      if (whileWaiting) whileWaiting();
    }
    poller.wait(std::min(deadline, nextTick));
    poller.dispatch();
  }
}

void Mesh::checkListening() const {
  const MutexLock lock(state_->mutex_);
  if (const auto& shortage = state_->acceptor_.shortage()) throw ResourceError(*shortage);
}

void Mesh::shutDown(Deadline deadline, Deadline outageDeadline) noexcept {
  if (state_->isInherited()) return;
  const MutexLock onlyCaller(state_->shutDownMutex_);
  if (!state_->thread_.joinable()) return;
  {
    const MutexLock lock(state_->mutex_);
    state_->leavingSince_ = Clock::now();
    state_->leaveBy_ = deadline;
    state_->leaveOutageBy_ = outageDeadline;
  }
  state_->wake();
  state_->thread_.join();
}

}  // namespace wigwag::detail::mesh
