#include "communicator/task.h"

#include <thread>
#include <utility>
#include <vector>

#include "communicator/backoff.h"
#include "communicator/completion.h"
#include "communicator/engine.h"

namespace wigwag::detail {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval{100};
constexpr std::chrono::microseconds kNap{200};

// The tasks that this thread is inside of. More than none means that it is running a callback.
class Driving {
 public:
  explicit Driving(Task& task) noexcept : task_(task), outer_(std::exchange(innermost, this)) {}
  Driving(const Driving&) = delete;
  Driving& operator=(const Driving&) = delete;
  ~Driving() { innermost = outer_; }

  static bool isNested() noexcept { return innermost != nullptr; }

  template <class Visit>
  static void forEach(Visit visit) {
    for (const Driving* level = innermost; level != nullptr; level = level->outer_)
      visit(level->task_);
  }

 private:
  static inline thread_local const Driving* innermost = nullptr;
  Task& task_;
  const Driving* outer_;
};

}  // namespace

Task::Task(std::shared_ptr<Engine> engine, std::shared_ptr<Monitor> monitor,
           std::function<void()> interruptCheck)
    : engine_(std::move(engine)),
      monitor_(std::move(monitor)),
      interruptCheck_(std::move(interruptCheck)) {}

bool Task::await(Completion& completion, Deadline deadline) {
  return driveUntil(completion, deadline) || sleepUntil(completion, deadline);
}

bool Task::driveUntil(Completion& completion, Deadline deadline) {
  ++drivingCallers_;
  Backoff backoff(engine_->isCrowded());
  while (!completion.isDone()) {
    if (drive() == Progress::kMoved) {
      backoff.reset();
    } else if (!backoff.pause()) {
      break;
    }
    if (deadline != Deadline::max() && Clock::now() >= deadline) break;
  }
  --drivingCallers_;
  handOver();
  return completion.isDone();
}

bool Task::sleepUntil(Completion& completion, Deadline deadline) {
  Deadline nextCheck = Clock::now() + kInterruptInterval;
  while (!completion.isDone()) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (now >= nextCheck) {
      checkInterrupt(completion);
      nextCheck = now + kInterruptInterval;
    }
    if (!Driving::isNested()) {
      completion.sleepUntil(std::min(deadline, nextCheck));
      continue;
    }
    // A callback holds a driver's lock, and may be on the progress thread, so nobody else can do
    // that work: it must keep polling.
    bool moved = drive() == Progress::kMoved;
    Driving::forEach([&](Task& outer) { moved = outer.drive() == Progress::kMoved || moved; });
    if (engine_->isCurrentThread()) moved = engine_->serveAll() == Progress::kMoved || moved;
    handOver();  // driving has called off the progress thread's sleep on this task
    if (!moved) std::this_thread::sleep_for(kNap);
  }
  return true;
}

void Task::checkInterrupt(Completion& completion) {
  if (!interruptCheck_ || engine_->isCurrentThread() || monitor_->hasFailed()) return;
  try {
    interruptCheck_();
  } catch (...) {
    monitor_->abort("it was interrupted");
    await(completion, Deadline::max());
    throw;
  }
}

Progress Task::drive() {
  const std::unique_lock lock(driver_, std::try_to_lock);
  if (!lock) return Progress::kStalled;
  if (std::exchange(isArmed_, false)) disarm();
  const Driving driving(*this);
  return advance();
}

std::unique_lock<std::recursive_mutex> Task::takeOver() {
  std::unique_lock lock(driver_);
  if (std::exchange(isArmed_, false)) disarm();
  return lock;
}

void Task::handOver() {
  if (hasWork()) engine_->attend(shared_from_this());
}

Progress Task::serve() { return drivingCallers_ > 0 ? Progress::kDone : drive(); }

// A caller that drives ends with handOver, which wakes the progress thread to look again.
void Task::prepareSleep(SleepPlan& plan) {
  if (drivingCallers_ > 0) return;
  const std::unique_lock lock(driver_, std::try_to_lock);
  if (!lock) return plan.wakeBy(Clock::now() + std::chrono::milliseconds(1));
  if (std::exchange(isArmed_, true)) disarm();
  arm(plan);
}

}  // namespace wigwag::detail
