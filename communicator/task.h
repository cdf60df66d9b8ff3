#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "communicator/monitor.h"
#include "communicator/progress.h"

namespace wigwag::detail {

class Completion;
class Engine;

// Calls that move only when some thread drives them: a caller that waits for one of them, or else
// the progress thread. One thread drives at a time.
class Task : public std::enable_shared_from_this<Task> {
 public:
  Task(std::shared_ptr<Engine> engine, std::shared_ptr<Monitor> monitor,
       std::function<void()> interruptCheck);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Drives until `completion` is done or nothing moves, then sleeps while the progress thread takes
  // over. False at the deadline. Throws only what the interrupt check throws, once the call has
  // ended.
  bool await(Completion& completion, Deadline deadline);

  // Only sleeps: for a caller that has already waited in vain.
  bool sleepUntil(Completion& completion, Deadline deadline);

  // Ends `completion` with an error if it can be called off with no harm to other ranks.
  virtual void withdraw(Completion& /*completion*/) {}

  // Thread-safe.
  virtual bool hasWork() const noexcept = 0;

  // For the progress thread. It leaves the task alone while a caller drives it.
  Progress serve();
  void prepareSleep(SleepPlan& plan);

 protected:
  // These three run with the driver's lock held, and do not throw.
  // kDone means that there is nothing to do.
  virtual Progress advance() = 0;
  virtual void arm(SleepPlan& plan) = 0;
  virtual void disarm() = 0;

  // Takes the driver's lock. Callbacks run under it, which keeps them in order; it is recursive,
  // so that they can wait for further calls.
  std::unique_lock<std::recursive_mutex> takeOver();

  // One call of `advance`, unless another thread is driving.
  Progress drive();

  // Hands whatever work there is to the progress thread.
  void handOver();

  Engine& engine() const noexcept { return *engine_; }
  Monitor& monitor() const noexcept { return *monitor_; }

 private:
  friend class Engine;

  bool driveUntil(Completion& completion, Deadline deadline);
  void checkInterrupt(Completion& completion);

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Monitor> monitor_;
  std::function<void()> interruptCheck_;
  std::recursive_mutex driver_;
  bool isArmed_ = false;  // under driver_
  std::atomic<int> drivingCallers_{0};
  bool isListed_ = false;  // the engine's, under its mutex
};

}  // namespace wigwag::detail
