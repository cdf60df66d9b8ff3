#include "communicator/engine.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "communicator/backoff.h"
#include "communicator/task.h"
#include "core/system.h"

namespace wigwag::detail {
namespace {

thread_local const Engine* currentEngine = nullptr;

}  // namespace

std::shared_ptr<Engine> Engine::start() {
  auto engine = std::make_shared<Engine>();
  engine->thread_ = startThread("wigwag-progress", [engine] { engine->run(); });
  return engine;
}

Engine::Engine()
    : event_(FileDescriptor::open("cannot make an eventfd",
                                  [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}

void Engine::stop() noexcept {
  if (isStopping_.exchange(true)) return;
  wake();
  if (isCurrentThread()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void Engine::attend(std::shared_ptr<Task> task) {
  {
    const std::lock_guard lock(mutex_);
    if (isStopping_) return;
    if (!std::exchange(task->isListed_, true)) tasks_.push_back(std::move(task));
  }
  wake();
}

// Sequentially consistent, with `sleep`: either it sees isWoken_, or this sees isAsleep_.
void Engine::wake() noexcept {
  if (!isWoken_.exchange(true) && isAsleep_) eventfd_write(event_.get(), 1);
}

bool Engine::isCurrentThread() const noexcept { return currentEngine == this; }

void Engine::run() {
  currentEngine = this;
  Backoff backoff(isCrowded());
  while (!isStopping_) {
    const Progress progress = serveAll();
    dropIdleTasks();
    if (progress == Progress::kMoved) {
      backoff = Backoff(isCrowded());
    } else if (progress == Progress::kDone || !backoff.pause()) {
      sleep();
    }
  }
  std::vector<std::shared_ptr<Task>> tasks;  // they own this engine in turn
  const std::lock_guard lock(mutex_);
  tasks.swap(tasks_);
}

Progress Engine::serveAll() {
  Progress progress = Progress::kDone;
  for (std::size_t index = 0; const auto task = taskAt(index); ++index) {
    progress = std::max(progress, task->serve());
  }
  return progress;
}

// Other threads only append, so an index stays good while the lock is not held.
std::shared_ptr<Task> Engine::taskAt(std::size_t index) {
  const std::lock_guard lock(mutex_);
  return index < tasks_.size() && !isStopping_ ? tasks_[index] : nullptr;
}

void Engine::dropIdleTasks() {
  for (std::size_t index = 0; const auto task = taskAt(index);) {
    const std::lock_guard lock(mutex_);
    task->isListed_ = task->hasWork();
    if (task->isListed_) {
      ++index;
    } else {
      tasks_.erase(tasks_.begin() + static_cast<std::ptrdiff_t>(index));
    }
  }
}

void Engine::sleep() {
  isAsleep_ = true;
  if (!isWoken_.exchange(false)) {
    plan_.descriptors.assign({{event_.get(), POLLIN, 0}, {doorbell_.descriptor(), POLLIN, 0}});
    plan_.until = Deadline::max();
    for (std::size_t index = 0; const auto task = taskAt(index); ++index) task->prepareSleep(plan_);

    const Clock::time_point now = Clock::now();
    if (plan_.until > now) {
      const auto wait = std::min<Clock::duration>(plan_.until - now, std::chrono::hours(1));
      poll(plan_.descriptors.data(), plan_.descriptors.size(),
           static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count()));
      eventfd_t count = 0;
      if (plan_.descriptors[0].revents != 0) eventfd_read(event_.get(), &count);
      if (plan_.descriptors[1].revents != 0) doorbell_.clear();
    }
    isWoken_ = false;  // the turn that follows answers every wake-up so far
  }
  isAsleep_ = false;
}

}  // namespace wigwag::detail
