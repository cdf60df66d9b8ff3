#pragma once

#include <memory>
#include <vector>

#include "communicator/setup/group_label.h"
#include "core/mutex.h"

namespace wigwag::detail::status {

// The groups that a rank is forming through a store, beside those that it has. Thread-safe.
class PendingGroups {
 public:
  struct Entry {
    setup::GroupLabel label;
    int rank;
    int size;
    Clock::duration stallWarning;
    Clock::time_point since = Clock::now();
  };

  // It is listed for as long as the result exists.
  std::shared_ptr<const Entry> add(Entry entry) {
    auto added = std::make_shared<const Entry>(std::move(entry));
    const MutexLock lock(mutex_);
    std::erase_if(entries_, [](const auto& known) { return known.expired(); });
    entries_.push_back(added);
    return added;
  }

  std::vector<Entry> all() const {
    std::vector<Entry> entries;
    const MutexLock lock(mutex_);
    for (const auto& known : entries_) {
      if (const auto entry = known.lock()) entries.push_back(*entry);
    }
    return entries;
  }

 private:
  mutable Mutex mutex_;  // no other lock is taken under it
  std::vector<std::weak_ptr<const Entry>> entries_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::status
