#include "communicator/context.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "communicator/failure.h"

namespace wigwag::detail {
namespace {

constexpr std::chrono::milliseconds kTickInterval{50};

// Every context that this process has made. Never destroyed: it is read while the process exits.
struct Census {
  std::mutex mutex;
  std::vector<std::weak_ptr<Context>> contexts;
  unsigned generation = forkGeneration();
};

// A forked child starts a new one, since its parent's may be locked.
Census& census() {
  static std::atomic<Census*> current = new Census;
  Census* found = current;
  if (found->generation == forkGeneration()) return *found;
  auto fresh = std::make_unique<Census>();
  return current.compare_exchange_strong(found, fresh.get()) ? *fresh.release() : *found;
}

bool isExpired(const std::weak_ptr<Context>& context) { return context.expired(); }

}  // namespace

std::shared_ptr<Context> Context::forThisThread(const Options& options) {
  thread_local std::vector<std::weak_ptr<Context>> known;
  std::erase_if(known, isExpired);
  for (const auto& weak : known) {
    if (auto context = weak.lock(); context && context->serves(options)) return context;
  }

  auto context = std::make_shared<Context>(options);
  known.push_back(context);
  [[maybe_unused]] static const int registered = std::atexit(leaveAllAtExit);
  const std::lock_guard lock(census().mutex);
  std::erase_if(census().contexts, isExpired);
  census().contexts.push_back(context);
  return context;
}

// A program that ends with groups still open has left them; it has not died.
void Context::leaveAllAtExit() {
  std::unique_lock lock(census().mutex);
  const std::vector<std::weak_ptr<Context>> contexts = census().contexts;
  lock.unlock();
  for (const auto& weak : contexts) {
    const std::shared_ptr<Context> context = weak.lock();
    if (!context) continue;
    for (const auto& [id, correspondent] : context->correspondents()) {
      context->forsakeIfFailed(id);
      correspondent->onExit();
    }
    context->shutDown();
  }
}

Context::Context(const Options& options)
    : options_(options),
      budget_(options.memoryLimit),
      linger_(options.timeout),
      engine_(Engine::start()) {
  try {
    mesh_ = std::make_unique<Mesh>(options, static_cast<MeshObserver&>(*this));
  } catch (...) {
    engine_->stop();
    throw;
  }
}

Context::~Context() {
  engine_->stop();
  shutDown();
}

void Context::shutDown() noexcept {
  const Deadline deadline = deadlineAfter(linger_);
  const Deadline soon = deadlineAfter(std::chrono::milliseconds(100));
  // In turns, since a peer may not take this rank's bytes before a third has taken its own.
  for (std::vector<Multiplexer*> open = multiplexers(); !open.empty();)
    std::erase_if(open, [&](Multiplexer* next) { return next->tryToClose(deadline, soon); });
  // Goodbyes are small: a peer that cannot take them within a second is not listening.
  mesh_->shutDown(deadlineAfter(std::chrono::seconds(1)));
}

bool Context::serves(const Options& options) const {
  const auto shared = [](const Options& all) {
    return std::tie(all.transport, all.memoryLimit, all.networkInterface, all.ports, all.advertise,
                    all.hostId, all.secret, all.tlsCertificate, all.tlsKey, all.tlsAuthority,
                    all.rdmaDevices);
  };
  return generation_ == forkGeneration() && shared(options) == shared(options_);
}

void Context::enrol(std::uint64_t id, std::shared_ptr<Correspondent> correspondent) {
  const std::lock_guard lock(mutex_);
  correspondents_[id] = std::move(correspondent);
}

void Context::forsakeIfFailed(std::uint64_t id) {
  const std::shared_ptr<Correspondent> correspondent = correspondentOf(id);
  if (!correspondent || !correspondent->hasFailed()) return;
  for (Multiplexer* multiplexer : multiplexers()) multiplexer->forsake(id, id + kLanesPerGroup);
}

void Context::dismiss(std::uint64_t id) {
  forsakeIfFailed(id);
  {
    const std::lock_guard lock(mutex_);
    correspondents_.erase(id);
  }
  for (Multiplexer* multiplexer : multiplexers()) multiplexer->drop(id, id + kLanesPerGroup);
}

std::size_t Context::groupCount() const {
  const std::lock_guard lock(mutex_);
  return correspondents_.size();
}

std::optional<Loss> Context::lossOf(const Peer& peer) const {
  const std::lock_guard lock(mutex_);
  const auto found = losses_.find(&peer);
  return found == losses_.end() ? std::nullopt : std::optional(found->second);
}

std::unique_ptr<Lane> Context::openLane(const Roster& roster, int other, LaneKind kind) {
  Peer& peer = roster.peer(other);
  std::unique_lock lock(mutex_);
  auto found = multiplexers_.find(&peer);
  if (found == multiplexers_.end()) {
    // A group enrols before any of its ranks can send, so one that is not enrolled is gone.
    const auto isLive = [this](std::uint64_t stream) {
      const std::lock_guard guard(mutex_);
      return correspondents_.contains(stream - stream % kLanesPerGroup);
    };
    found =
        multiplexers_.emplace(&peer, std::make_unique<Multiplexer>(peer, *engine_, isLive)).first;
  }
  Multiplexer& multiplexer = *found->second;
  lock.unlock();
  return std::make_unique<Lane>(multiplexer, roster.id + static_cast<std::uint64_t>(kind));
}

void Context::awaitNews() {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, std::chrono::milliseconds(5));
}

std::shared_ptr<Correspondent> Context::correspondentOf(std::uint64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto found = correspondents_.find(id);
  return found == correspondents_.end() ? nullptr : found->second;
}

Context::Correspondents Context::correspondents() const {
  const std::lock_guard lock(mutex_);
  return {correspondents_.begin(), correspondents_.end()};
}

std::vector<Multiplexer*> Context::multiplexers() const {
  const std::lock_guard lock(mutex_);
  std::vector<Multiplexer*> all;
  all.reserve(multiplexers_.size());
  for (const auto& [peer, multiplexer] : multiplexers_) all.push_back(multiplexer.get());
  return all;
}

void Context::onMessage(Peer& from, std::string_view message) {
  WireReader reader(message);
  const auto id = reader.get<std::uint64_t>();
  const auto notice = reader.get<Notice>();
  if (const auto correspondent = correspondentOf(id)) {
    correspondent->onNotice(from, notice, reader);
  } else if (notice == Notice::kHello) {
    from.sendControl(goodbyeNotice(id, kNever, 0).bytes());
  }
}

void Context::onLoss(Peer& peer, const Loss& loss) {
  const bool wasConnected = everConnected_.contains(&peer);
  {
    const std::lock_guard lock(mutex_);
    losses_.try_emplace(&peer, loss);
  }
  for (const auto& [id, correspondent] : correspondents())
    correspondent->onLoss(peer, loss, wasConnected);
  engine_->wake();
  news_.notify_all();
}

void Context::onConnected(Peer& peer) {
  everConnected_.insert(&peer);
  engine_->wake();
  news_.notify_all();
}

Deadline Context::onTick(Clock::time_point now) {
  if (now >= nextTick_) {
    nextTick_ = now + kTickInterval;
    for (const auto& [id, correspondent] : correspondents()) correspondent->onTick(now);
  }
  return nextTick_;
}

}  // namespace wigwag::detail
