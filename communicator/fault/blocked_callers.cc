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
    for (const int peer : entry->peers_) waits.peers.insert(peer);
  }
  return waits;
}

}  // namespace wigwag::detail::fault
