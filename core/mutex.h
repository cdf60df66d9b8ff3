#pragma once

// Locks that Clang's thread-safety analysis understands. scripts/lint runs that analysis, so a
// member that is marked WIGWAG_GUARDED_BY cannot be used without its mutex.

#include <condition_variable>
#include <mutex>

#include "core/clock.h"

#if defined(__clang__)
#define WIGWAG_ANNOTATE(annotation) __attribute__((annotation))
#else
#define WIGWAG_ANNOTATE(annotation)
#endif

// On a variable: it may be used only while `mutex` is held.
#define WIGWAG_GUARDED_BY(mutex) WIGWAG_ANNOTATE(guarded_by(mutex))
// On a function or a lambda: its caller holds the mutexes.
#define WIGWAG_REQUIRES(...) WIGWAG_ANNOTATE(requires_capability(__VA_ARGS__))
// On a function: its caller must not hold them.
#define WIGWAG_EXCLUDES(...) WIGWAG_ANNOTATE(locks_excluded(__VA_ARGS__))
// On a function: it returns with them held, or no longer held.
#define WIGWAG_ACQUIRES(...) WIGWAG_ANNOTATE(acquire_capability(__VA_ARGS__))
#define WIGWAG_RELEASES(...) WIGWAG_ANNOTATE(release_generic_capability(__VA_ARGS__))

namespace wigwag::detail {

class WIGWAG_ANNOTATE(capability("mutex")) Mutex {
 public:
  void lock() WIGWAG_ACQUIRES() { mutex_.lock(); }
  bool tryLock() WIGWAG_ANNOTATE(try_acquire_capability(true)) { return mutex_.try_lock(); }
  void unlock() WIGWAG_RELEASES() { mutex_.unlock(); }

  // Tells the analysis what it cannot see, as in a callback that runs under the mutex.
  void assertHeld() const WIGWAG_ANNOTATE(assert_capability()) {}

 private:
  friend class MutexLock;
  std::mutex mutex_;
};

// Holds a mutex for a scope, and may let go of it in between.
class WIGWAG_ANNOTATE(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) WIGWAG_ACQUIRES(mutex) : lock_(mutex.mutex_) {}
  // After a successful `tryLock`.
  MutexLock(Mutex& mutex, std::adopt_lock_t adopt) WIGWAG_REQUIRES(mutex)
      : lock_(mutex.mutex_, adopt) {}
  ~MutexLock() WIGWAG_RELEASES() {}

  void lock() WIGWAG_ACQUIRES() { lock_.lock(); }
  void unlock() WIGWAG_RELEASES() { lock_.unlock(); }

 private:
  friend class ConditionVariable;
  std::unique_lock<std::mutex> lock_;
};

// A wait may end early, so it stands in a loop that tests the condition.
class ConditionVariable {
 public:
  void wait(MutexLock& lock) { variable_.wait(lock.lock_); }

  // False once the deadline has passed.
  bool waitUntil(MutexLock& lock, Deadline deadline) {
    variable_.wait_for(lock.lock_, Clock::sleepTimeUntil(deadline));
    return Clock::now() < deadline;
  }

  void notifyOne() noexcept { variable_.notify_one(); }
  void notifyAll() noexcept { variable_.notify_all(); }

 private:
  std::condition_variable variable_;
};

}  // namespace wigwag::detail
