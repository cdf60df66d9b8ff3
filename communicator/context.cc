#include "communicator/context.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

namespace wigwag::detail::communicator {
namespace {

// Every context that this process has made. Never destroyed: it is read while the process exits.
struct ContextRegistry {
  Mutex mutex;
  std::vector<std::weak_ptr<Context>> contexts WIGWAG_GUARDED_BY(mutex);
  unsigned generation = os::forkGeneration();
  const ContextRegistry* inherited = nullptr;  // never read; a leak checker then finds it
};

// A forked child starts a new one, since its parent's may be locked.
ContextRegistry& contextRegistry() {
  static std::atomic<ContextRegistry*> current = new ContextRegistry;
  ContextRegistry* found = current;
  if (found->generation == os::forkGeneration()) return *found;
  auto fresh = std::make_unique<ContextRegistry>();
  fresh->inherited = found;
  return current.compare_exchange_strong(found, fresh.get()) ? *fresh.release() : *found;
}

bool isExpired(const std::weak_ptr<Context>& context) { return context.expired(); }

// Those of this thread, the newest first.
std::vector<std::weak_ptr<Context>>& threadContexts() {
  thread_local std::vector<std::weak_ptr<Context>> known;
  std::erase_if(known, isExpired);
  return known;
}

}  // namespace

std::shared_ptr<Context> Context::forThisThread(const Options& options) {
  std::shared_ptr<Context> context = findForThisThread(options);
  return context ? std::move(context) : renewForThisThread(options);
}

std::shared_ptr<Context> Context::findForThisThread(const Options& options) {
  for (const auto& weak : threadContexts()) {
    if (auto context = weak.lock(); context && context->serves(options)) return context;
  }
  return nullptr;
}

std::shared_ptr<Context> Context::renewForThisThread(const Options& options) {
  auto context = std::make_shared<Context>(options, transport::builtInProviders(options));
  std::vector<std::weak_ptr<Context>>& known = threadContexts();
  known.insert(known.begin(), context);
  [[maybe_unused]] static const int registered = std::atexit(leaveAllAtExit);
  ContextRegistry& registry = contextRegistry();
  const MutexLock lock(registry.mutex);
  std::erase_if(registry.contexts, isExpired);
  registry.contexts.push_back(context);
  return context;
}

// A program that ends with groups still open has left them; it has not died.
void Context::leaveAllAtExit() {
  ContextRegistry& registry = contextRegistry();
  MutexLock lock(registry.mutex);
  const std::vector<std::weak_ptr<Context>> contexts = registry.contexts;
  lock.unlock();
  for (const auto& weak : contexts) {
    const std::shared_ptr<Context> context = weak.lock();
    if (!context) continue;
    for (const auto& handler : context->router_.handlers()) {
      context->abandonIfFailed(handler->roster().id);
      handler->onExit();
    }
    context->shutDown();
  }
}

Context::Context(const Options& options, transport::Providers providers)
    : options_(options),
      budget_(options.memoryLimit),
      linger_(options.timeout),
      engine_(progress::ProgressEngine::start()) {
  try {
    mesh_ = std::make_unique<mesh::Mesh>(options, static_cast<mesh::MeshObserver&>(*this),
                                         std::move(providers), budget_);
  } catch (...) {
    engine_->stop();
    throw;
  }
  meshIsSet_.count_down();
}

Context::~Context() {
  engine_->stop();
  shutDown();
}

void Context::shutDown() noexcept {
  const Deadline deadline = deadlineAfter(linger_);
  const Deadline soon = deadlineAfter(timing::kCloseAfterFailure);
  // In turns, since a peer may not take this rank's bytes before a third has taken its own.
  for (auto open = multiplexers(); !open.empty();)
    std::erase_if(open, [&](const auto& next) { return next->tryToClose(deadline, soon); });
  mesh_->shutDown(deadlineAfter(timing::kGoodbyeTimeout), deadline);
  if (monitor_) monitor_->endWarning();
}

bool Context::serves(const Options& options) const {
  const auto shared = [](const Options& all) {
    return std::tie(all.transport, all.memoryLimit, all.networkInterface, all.ports, all.advertise,
                    all.hostId, all.secret, all.tlsCertificate, all.tlsKey, all.tlsAuthority,
                    all.rdmaDevices, all.rdmaTrafficClass, all.rdmaServiceLevel, all.rdmaPkeyIndex,
                    all.linkTimeout);
  };
  return generation_ == os::forkGeneration() && shared(options) == shared(options_);
}

void Context::abandonIfFailed(std::uint64_t id) {
  const std::shared_ptr<fault::ControlHandler> handler = router_.find(id);
  if (!handler || !handler->hasFailed()) return;
  for (const auto& multiplexer : multiplexers())
    multiplexer->abandon(id, id + setup::kLanesPerGroup);
}

void Context::removeGroup(std::uint64_t id) {
  abandonIfFailed(id);
  router_.remove(id);
  for (const auto& multiplexer : multiplexers()) multiplexer->drop(id, id + setup::kLanesPerGroup);
}

std::unique_ptr<mux::Lane> Context::openLane(const setup::Roster& roster, int other,
                                             setup::LaneKind kind) {
  return std::make_unique<mux::Lane>(multiplexerFor(roster.peer(other)),
                                     roster.id + static_cast<std::uint64_t>(kind));
}

mux::Multiplexer& Context::multiplexerFor(mesh::Peer& peer) {
  const MutexLock lock(mutex_);
  auto found = multiplexers_.find(&peer);
  if (found == multiplexers_.end()) {
    // A group adds its handler before any of its ranks can send, so one with no handler is gone.
    const auto isLive = [this](std::uint64_t stream) {
      return router_.find(stream - stream % setup::kLanesPerGroup) != nullptr;
    };
    found = multiplexers_.emplace(&peer, std::make_shared<mux::Multiplexer>(peer, *engine_, isLive))
                .first;
  }
  return *found->second;
}

void Context::awaitPeerEvent() {
  MutexLock lock(mutex_);
  peerEvent_.waitUntil(lock, Clock::now() + timing::kPeerEventPoll);
}

std::vector<std::shared_ptr<mux::Multiplexer>> Context::multiplexers() const {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<mux::Multiplexer>> all;
  all.reserve(multiplexers_.size());
  for (const auto& [peer, multiplexer] : multiplexers_) all.push_back(multiplexer);
  return all;
}

// False while a thread that goes through all multiplexers holds it. Copies are made only under
// the lock, so the last owner is always this one, and the multiplexer ends before its peer.
bool Context::dropMultiplexer(const mesh::Peer& peer) {
  const MutexLock lock(mutex_);
  const auto found = multiplexers_.find(&peer);
  if (found == multiplexers_.end()) return true;
  if (found->second.use_count() > 1) return false;
  multiplexers_.erase(found);
  return true;
}

void Context::onMessage(mesh::Peer& from, std::string_view message) {
  WireReader reader(message);
  reader.get<std::uint64_t>() == status::kStatusChannel ? monitor().onMessage(from, reader)
                                                        : router_.onMessage(from, message);
}

void Context::onStatusRequest(std::uint64_t client, std::string_view request) {
  monitor().onRequest(client, request);
}

status::Monitor& Context::monitor() {
  if (monitor_) return *monitor_;
  meshIsSet_.wait();
  return monitor_.emplace(*mesh_, router_, pendingGroups_, budget_,
                          [this] { return multiplexers(); });
}

void Context::onDrainRequest(mesh::Peer& from) { multiplexerFor(from).drainLink(); }

void Context::onLoss(mesh::Peer& peer, const mesh::Loss& loss) {
  peerMappings_.drop(peer.endpoint().id);
  router_.onLoss(peer, loss);
  engine_->wake();
  peerEvent_.notifyAll();
}

void Context::onConnected(mesh::Peer& /*peer*/) {
  engine_->wake();
  peerEvent_.notifyAll();
}

Deadline Context::onTick(Clock::time_point now) {
  const Deadline next = monitor().onTick(now);
  router_.forgetUnusedPeers(*mesh_,
                            [this](const mesh::Peer& peer) { return dropMultiplexer(peer); });
  return std::min(next, router_.onTick(now));
}

}  // namespace wigwag::detail::communicator
