#include "communicator/fault/control_router.h"

#include <algorithm>

#include "communicator/fault/failure.h"

namespace wigwag::detail::fault {

ControlRouter::ShrinkScope::ShrinkScope(ControlRouter& router) : router_(router) {
  router_.noteMovingOn();
  const MutexLock lock(router_.delivery_);
  ++router_.shrinks_;
}

ControlRouter::ShrinkScope::~ShrinkScope() {
  const MutexLock lock(router_.delivery_);
  --router_.shrinks_;
  router_.deliverHeld();
}

void ControlRouter::noteMovingOn() {
  const MutexLock lock(delivery_);
  hasMovedOn_ = true;
}

void ControlRouter::add(const std::function<Handler()>& make) {
  const MutexLock inOrder(delivery_);
  const Handler handler = make();
  {
    const MutexLock lock(mutex_);
    Handler& entry = handlers_[handler->roster().id];
    if (entry) std::erase(polled_, entry.get());
    polled_.push_back((entry = handler).get());
  }
  deliverHeld();
  for (const auto& [peer, loss] : losses_) {
    mesh::Loss earlier = loss;
    earlier.isWitnessed = false;  // what the peer had sent to this group may have been dropped
    earlier.wasConnected = true;  // so that it fails the group
    handler->onLoss(*peer, earlier);
  }
}

void ControlRouter::remove(std::uint64_t id) {
  const MutexLock lock(mutex_);
  if (const auto entry = handlers_.extract(id)) std::erase(polled_, entry.mapped().get());
  mayHaveUnusedPeers_ = true;
}

ControlRouter::Handler ControlRouter::find(std::uint64_t id) const {
  const MutexLock lock(mutex_);
  const auto found = handlers_.find(id);
  return found == handlers_.end() ? nullptr : found->second;
}

std::vector<ControlRouter::Handler> ControlRouter::handlers() const {
  const MutexLock lock(mutex_);
  std::vector<Handler> all;
  all.reserve(handlers_.size());
  for (const auto& [id, handler] : handlers_) all.push_back(handler);
  return all;
}

std::size_t ControlRouter::size() const {
  const MutexLock lock(mutex_);
  return handlers_.size();
}

void ControlRouter::onMessage(mesh::Peer& from, std::string_view message) {
  const MutexLock lock(delivery_);
  deliver(from, message);
}

void ControlRouter::deliver(mesh::Peer& from, std::string_view message) {
  WireReader reader(message);
  const auto id = reader.get<std::uint64_t>();
  const auto kind = reader.get<ControlMessage>();
  if (const Handler handler = find(id)) {
    due_[id] = {};
    handler->onControlMessage(from, kind, reader);
  } else if (shrinks_ > 0) {
    held_.emplace_back(&from, message);
  } else if (kind == ControlMessage::kHello) {
    from.sendControl(Goodbye{kNever, 0, hasMovedOn_}.message(id).bytes());
  }
}

void ControlRouter::deliverHeld() {
  for (const auto& [from, message] : std::exchange(held_, {})) {
    try {
      deliver(*from, message);
    } catch (const std::exception&) {  // that one message is dropped, as on the mesh thread
    }
  }
}

void ControlRouter::onLoss(mesh::Peer& peer, const mesh::Loss& loss) {
  const MutexLock inOrder(delivery_);
  losses_.try_emplace(&peer, loss);
  for (const Handler& handler : handlers()) {
    handler->onLoss(peer, loss);
    if (!handler->isIdle()) due_[handler->roster().id] = {};
  }
  const MutexLock lock(mutex_);
  mayHaveUnusedPeers_ = true;
}

Deadline ControlRouter::onTick(Clock::time_point now) {
  const MutexLock lock(delivery_);
  std::vector<Handler> ticked;
  if (now >= nextTick_) {
    nextTick_ = now + timing::kGroupTick;
    const MutexLock table(mutex_);
    for (const ControlHandler* handler : polled_) {
      if (!handler->isIdle()) due_[handler->roster().id] = {};
    }
  }
  for (auto entry = due_.begin(); entry != due_.end();) {
    const bool isDue = now >= entry->second;
    if (Handler handler = isDue ? find(entry->first) : nullptr)
      ticked.push_back(std::move(handler));
    entry = isDue ? due_.erase(entry) : std::next(entry);
  }
  for (const Handler& handler : ticked) {
    const Deadline wanted = handler->onTick(now);
    if (wanted != Deadline::max()) due_[handler->roster().id] = wanted;
  }
  Deadline next = nextTick_;
  for (const auto& [id, wanted] : due_) next = std::min(next, wanted);
  return next;
}

bool ControlRouter::isInAnyGroup(const mesh::Peer& peer) const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(
      handlers_, [&](const auto& entry) { return entry.second->roster().rankOf(peer) >= 0; });
}

void ControlRouter::forgetUnusedPeers(mesh::Mesh& mesh,
                                      const std::function<bool(const mesh::Peer&)>& release) {
  const MutexLock inOrder(delivery_);
  {
    const MutexLock lock(mutex_);
    if (shrinks_ > 0 || !std::exchange(mayHaveUnusedPeers_, false)) return;
  }
  bool isAnyHeld = false;
  const bool isDone = mesh.forgetPeers([&](const mesh::Peer& peer) {
    delivery_.assertHeld();
    if (isInAnyGroup(peer)) return false;
    const bool isReleased = release(peer);
    isAnyHeld = isAnyHeld || !isReleased;
    if (!isReleased) return false;
    if (const auto loss = losses_.find(&peer); loss != losses_.end()) losses_.erase(loss);
    return true;
  });
  const MutexLock lock(mutex_);
  mayHaveUnusedPeers_ = mayHaveUnusedPeers_ || !isDone || isAnyHeld;
}

}  // namespace wigwag::detail::fault
