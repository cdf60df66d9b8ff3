#pragma once

#include <map>
#include <optional>
#include <vector>

#include "communicator/control/diagnosis.h"
#include "communicator/status/report.h"
#include "core/clock.h"
#include "core/mutex.h"

namespace wigwag::detail::fault {

// The threads that are asleep in a wait for one of a group's calls, and the receives that a program
// waits for in some other way. Thread-safe.
class BlockedCallers {
 public:
  struct Wait {
    std::optional<status::MessageWait::Kind> message{};  // nothing for a collective
    // Of a message. A receive from any of several ranks depends on none of them.
    std::optional<int> peer{};
    Clock::time_point begin = Clock::now();
    Clock::time_point movedAt = begin;  // a payload to or from `peer`
    bool isBlocked = true;              // or else its rank may be doing other work
  };

  // Lists one wait for as long as it exists. It allocates nothing, since a wait must not fail.
  class Entry {
   public:
    Entry(BlockedCallers& list, const Wait& wait);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

   private:
    friend class BlockedCallers;

    BlockedCallers& list_;
    const Wait wait_;
    mutable const Entry* next_ = nullptr;
    mutable const Entry** link_ = nullptr;  // what points to this one
  };

  void notePayloadMoved(int peer, Clock::time_point time);

  std::vector<Wait> all() const;
  // Of those that block a thread.
  control::Diagnosis::Waits longerThan(Clock::duration time) const;

 private:
  mutable Mutex mutex_;  // no other lock is taken under it
  const Entry* first_ WIGWAG_GUARDED_BY(mutex_) = nullptr;
  std::map<int, Clock::time_point> movedAt_ WIGWAG_GUARDED_BY(mutex_);  // by peer, while any waits
};

}  // namespace wigwag::detail::fault
