#include "communicator/fault/blocked_callers.h"

#include <utility>

namespace wigwag::detail::fault {

BlockedCallers::Entry::Entry(BlockedCallers& list, std::span<const int> peers)
    : list_(list), peers_(peers) {
  const MutexLock lock(list_.mutex_);
  next_ = std::exchange(list_.first_, this);
}

BlockedCallers::Entry::~Entry() {
  const MutexLock lock(list_.mutex_);
  const Entry** link = &list_.first_;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

control::Diagnosis::Waits BlockedCallers::longerThan(Clock::duration time) const {
  control::Diagnosis::Waits waits;
  const MutexLock lock(mutex_);
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next_) {
    if (Clock::now() - entry->since_ < time) continue;
    waits.isInCollective = waits.isInCollective || entry->peers_.empty();
    // A receive from any of several ranks depends on none of them.
    if (entry->peers_.size() == 1) waits.peers.insert(entry->peers_[0]);
  }
  return waits;
}

}  // namespace wigwag::detail::fault
