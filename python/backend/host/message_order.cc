#include "python/backend/host/message_order.h"

#include <wigwag/communicator.h>

#include <algorithm>
#include <iterator>
#include <limits>

namespace wigwag::python::host {
namespace {

bool anyOverlaps(const std::set<Channel>& used, const Channel& channel) {
  const auto withPeer = [&](int peer) {
    return Channel{channel.starter, channel.isSend, channel.tag, peer};
  };
  if (channel.peer != kAnySource)
    return used.contains(channel) || used.contains(withPeer(kAnySource));
  return used.lower_bound(withPeer(std::numeric_limits<int>::min())) !=
         used.upper_bound(withPeer(std::numeric_limits<int>::max()));
}

}  // namespace

MessageOrder::Position::Position(const Position* parent) {
  const MutexLock lock(order_.mutex_);
  at_ = order_.positions_.emplace(order_.find(parent));
}

// What came after this callback came after the one before it too.
MessageOrder::Position::~Position() {
  if (&order_ != &processLocal<MessageOrder>()) return;  // it is that of a forked child's parent
  const MutexLock lock(order_.mutex_);
  if (at_ != order_.positions_.begin()) {
    std::set<Channel>& before = *std::prev(at_);
    if (before.size() < at_->size()) before.swap(*at_);  // the smaller is moved
    before.merge(*at_);
  }
  order_.positions_.erase(at_);
}

MessageOrder::Positions::iterator MessageOrder::find(const Position* position) {
  return position != nullptr && &position->order_ == this ? position->at_ : positions_.end();
}

bool MessageOrder::hasCallbacks() {
  const MutexLock lock(mutex_);
  return !positions_.empty();
}

bool MessageOrder::isOvertaken(const Position* caller, const Channel& channel) {
  const MutexLock lock(mutex_);
  return std::any_of(find(caller), positions_.end(), [&](const std::set<Channel>& used) {
    return !used.empty() && anyOverlaps(used, channel);
  });
}

void MessageOrder::noteStarted(const Position* caller, const Channel& channel) {
  const MutexLock lock(mutex_);
  const auto next = find(caller);
  if (next != positions_.begin()) std::prev(next)->insert(channel);
}

}  // namespace wigwag::python::host
