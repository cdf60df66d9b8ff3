#include "communicator/fault/blocked_callers.h"

#include <algorithm>
#include <utility>

namespace wigwag::detail::fault {

BlockedCallers::Entry::Entry(BlockedCallers& list, const Wait& wait) : list_(list), wait_(wait) {
  const MutexLock lock(list_.mutex_);
  link_ = &list_.first_;
  next_ = std::exchange(*link_, this);
  if (next_ != nullptr) next_->link_ = &next_;
}

BlockedCallers::Entry::~Entry() {
  const MutexLock lock(list_.mutex_);
  *link_ = next_;
  if (next_ != nullptr) next_->link_ = link_;
  if (list_.first_ == nullptr) list_.movedAt_.clear();
}

void BlockedCallers::notePayloadMoved(int peer, Clock::time_point time) {
  const MutexLock lock(mutex_);
  if (first_ != nullptr) movedAt_[peer] = time;
}

std::vector<BlockedCallers::Wait> BlockedCallers::all() const {
  std::vector<Wait> waits;
  const MutexLock lock(mutex_);
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next_) {
    Wait& wait = waits.emplace_back(entry->wait_);
    const auto moved = wait.peer ? movedAt_.find(*wait.peer) : movedAt_.end();
    if (moved != movedAt_.end()) wait.movedAt = std::max(wait.movedAt, moved->second);
  }
  return waits;
}

control::Diagnosis::Waits BlockedCallers::longerThan(Clock::duration time) const {
  control::Diagnosis::Waits waits;
  for (const Wait& wait : all()) {
    if (!wait.isBlocked || Clock::now() - wait.movedAt < time) continue;
    waits.isInCollective = waits.isInCollective || !wait.message;
    if (wait.peer) waits.peers.insert(*wait.peer);
  }
  return waits;
}

}  // namespace wigwag::detail::fault
