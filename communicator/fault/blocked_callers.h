#pragma once

#include <span>

#include "communicator/control/diagnosis.h"
#include "core/clock.h"
#include "core/mutex.h"

namespace wigwag::detail::fault {

// The threads that are asleep in a wait for one of a group's calls. Thread-safe.
class BlockedCallers {
 public:
  // Lists one wait for as long as it exists. It allocates nothing, since a wait must not fail.
  class Entry {
   public:
    // `peers` are those of a message, and empty for a collective.
    Entry(BlockedCallers& list, std::span<const int> peers);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

   private:
    friend class BlockedCallers;

    BlockedCallers& list_;
    const std::span<const int> peers_;
    const Clock::time_point since_ = Clock::now();
    mutable const Entry* next_ = nullptr;
  };

  control::Diagnosis::Waits longerThan(Clock::duration time) const;

 private:
  mutable Mutex mutex_;  // no other lock is taken under it
  const Entry* first_ WIGWAG_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace wigwag::detail::fault
