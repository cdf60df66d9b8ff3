#include "communicator/fault/blocked_callers.h"

#include <algorithm>
#include <utility>

namespace wigwag::detail::fault {

BlockedCallers::Entry::Entry(BlockedCallers& list, const Wait& wait) : list_(list), wait_(wait) {
  const MutexLock lock(list_.mutex_);
  next_ = std::exchange(list_.first_, this);
}

BlockedCallers::Entry::~Entry() {
  const MutexLock lock(list_.mutex_);
  const Entry** link = &list_.first_;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

void BlockedCallers::notePayloadMoved(int peer, Clock::time_point time) {
  const MutexLock lock(mutex_);
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next_) {
    if (entry->wait_.peer == peer) entry->wait_.movedAt = std::max(entry->wait_.movedAt, time);
  }
}

std::vector<BlockedCallers::Wait> BlockedCallers::all() const {
  std::vector<Wait> waits;
  const MutexLock lock(mutex_);
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next_)
    waits.push_back(entry->wait_);
  return waits;
}

control::Diagnosis::Waits BlockedCallers::longerThan(Clock::duration time) const {
  control::Diagnosis::Waits waits;
  for (const Wait& wait : all()) {
    if (Clock::now() - wait.movedAt < time) continue;
    waits.isInCollective = waits.isInCollective || !wait.message;
    if (wait.peer) waits.peers.insert(*wait.peer);
  }
  return waits;
}

}  // namespace wigwag::detail::fault
