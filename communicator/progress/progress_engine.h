#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "communicator/progress/progress.h"
#include "core/mutex.h"
#include "core/os/file_descriptor.h"
#include "core/wait.h"
#include "transport/doorbell.h"

namespace wigwag::detail::progress {

class Pollable;

// A rank's progress thread. It drives the Pollables that no caller is driving. It is the only
// thread that ever sleeps on a link or a doorbell, so no two sleepers can take each other's
// wake-up.
class ProgressEngine {
 public:
  static std::shared_ptr<ProgressEngine> start();
  // Null unless this is a progress thread.
  static ProgressEngine* ofThisThread() noexcept;

  ProgressEngine();

  // May be called from a callback on the progress thread, which then ends by itself.
  void stop() noexcept;

  // Serves `pollable` until it has no work.
  void add(std::shared_ptr<Pollable> pollable);
  // The same, but the thread may take kLazyHandOverDelay to begin. As a rule that spares waking it.
  void addLazily(std::shared_ptr<Pollable> pollable);

  // Makes the thread look at its Pollables again.
  void wake() noexcept;

  // What ranks of this host ring to do the same.
  const transport::Doorbell& doorbell() const noexcept { return doorbell_; }

  // The worst that any group has found on this host.
  Oversubscription oversubscription() const noexcept {
    return oversubscription_.load(std::memory_order_relaxed);
  }
  void noteOversubscription(Oversubscription found) noexcept {
    if (found > oversubscription()) oversubscription_.store(found, std::memory_order_relaxed);
  }

  bool isCurrentThread() const noexcept { return ofThisThread() == this; }

  // The thread's main loop. A callback on that thread also runs it, to wait for a call. Whoever
  // makes `isMet` true calls `wake`.
  void runUntil(const std::function<bool()>& isMet, Deadline deadline);

 private:
  void list(std::shared_ptr<Pollable> pollable);
  Progress serveAll();
  void sleep(Deadline deadline);
  std::shared_ptr<Pollable> pollableAt(std::size_t index);

  transport::Doorbell doorbell_;
  os::FileDescriptor event_;
  SleepPlan plan_;
  std::atomic<Oversubscription> oversubscription_{Oversubscription::kNone};
  std::atomic<bool> isStopping_{false};
  std::atomic<bool> isAsleep_{false};
  std::atomic<bool> isWoken_{false};
  std::atomic<bool> hasLazyWork_{false};     // added since the last sleep began
  std::atomic<bool> isSleepLimited_{false};  // to kLazyHandOverDelay
  Mutex mutex_;
  std::vector<std::shared_ptr<Pollable>> pollables_ WIGWAG_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace wigwag::detail::progress
