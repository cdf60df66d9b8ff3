#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "communicator/progress.h"
#include "core/file_descriptor.h"
#include "transport/shm/doorbell.h"

namespace wigwag::detail {

class Task;

// A rank's progress thread. It drives the tasks that no caller is driving, and it is the only
// thread that ever sleeps on a link or an arena, so no two sleepers can take each other's wake-up.
class Engine {
 public:
  static std::shared_ptr<Engine> start();

  Engine();

  // May be called from a callback on the progress thread, which then ends by itself.
  void stop() noexcept;

  // Serves `task` until it has no work.
  void attend(std::shared_ptr<Task> task);

  // Makes the thread look at its tasks again.
  void wake() noexcept;

  // What ranks of this host ring to do the same.
  const Doorbell& doorbell() const noexcept { return doorbell_; }

  // Whether some group has more ranks on this host than they have cores.
  bool isCrowded() const noexcept { return isCrowded_.load(std::memory_order_relaxed); }
  void markCrowded() noexcept { isCrowded_.store(true, std::memory_order_relaxed); }

  bool isCurrentThread() const noexcept;

  // Gives every task one turn. Only on the progress thread.
  Progress serveAll();

 private:
  void run();
  void sleep();
  std::shared_ptr<Task> taskAt(std::size_t index);
  void dropIdleTasks();

  Doorbell doorbell_;
  FileDescriptor event_;
  SleepPlan plan_;
  std::atomic<bool> isCrowded_{false};
  std::atomic<bool> isStopping_{false};
  std::atomic<bool> isAsleep_{false};
  std::atomic<bool> isWoken_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Task>> tasks_;
  std::thread thread_;
};

}  // namespace wigwag::detail
