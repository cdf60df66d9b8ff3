#include "communicator/progress/progress_engine.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "communicator/progress/pollable.h"
#include "core/os/system.h"
#include "core/wait.h"

namespace wigwag::detail::progress {
namespace {

thread_local ProgressEngine* currentEngine = nullptr;

// Many groups may sleep on one link, and poll refuses more entries than a process may have
// descriptors.
void mergeDuplicates(std::vector<pollfd>& descriptors, std::ptrdiff_t first) {
  const auto begin = descriptors.begin() + first;
  const auto key = [](const pollfd& entry) { return std::pair(entry.fd, entry.events); };
  std::ranges::sort(begin, descriptors.end(), {}, key);
  descriptors.erase(std::ranges::unique(begin, descriptors.end(), {}, key).begin(),
                    descriptors.end());
}

}  // namespace

std::shared_ptr<ProgressEngine> ProgressEngine::start() {
  auto engine = std::make_shared<ProgressEngine>();
  engine->thread_ = os::startThread("wigwag-progress", [engine] {
    currentEngine = engine.get();
    engine->runUntil([&] { return engine->isStopping_.load(); }, Deadline::max());
    std::vector<std::shared_ptr<Pollable>> left;  // they own this engine in turn
    const MutexLock lock(engine->mutex_);
    left.swap(engine->pollables_);
  });
  return engine;
}

ProgressEngine* ProgressEngine::ofThisThread() noexcept { return currentEngine; }

ProgressEngine::ProgressEngine()
    : event_(os::FileDescriptor::open("cannot make an eventfd",
                                      [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}

void ProgressEngine::stop() noexcept {
  if (isStopping_.exchange(true)) return;
  wake();
  isCurrentThread() ? thread_.detach() : thread_.join();
}

void ProgressEngine::list(std::shared_ptr<Pollable> pollable) {
  const MutexLock lock(mutex_);
  if (!isStopping_ && !pollable->isServed_)
    pollables_.emplace_back(std::move(pollable))->isServed_ = true;
}

void ProgressEngine::add(std::shared_ptr<Pollable> pollable) {
  list(std::move(pollable));
  wake();
}

// Sequentially consistent, with `sleep`: either it sees hasLazyWork_, or this sees that its sleep
// may have no limit.
void ProgressEngine::addLazily(std::shared_ptr<Pollable> pollable) {
  list(std::move(pollable));
  if (!hasLazyWork_) hasLazyWork_ = true;
  if (!isSleepLimited_) wake();
}

// Sequentially consistent, with `sleep`: either it sees isWoken_, or this sees isAsleep_.
void ProgressEngine::wake() noexcept {
  if (!isWoken_.exchange(true) && isAsleep_) eventfd_write(event_.get(), 1);
}

void ProgressEngine::runUntil(const std::function<bool()>& isMet, Deadline deadline) {
  Backoff backoff(oversubscription());
  while (!isMet() && (deadline == Deadline::max() || Clock::now() < deadline)) {
    const Progress progress = serveAll();
    if (progress == Progress::kMoved) {
      backoff = Backoff(oversubscription());
    } else if (progress == Progress::kDone || !backoff.pause()) {
      sleep(deadline);
    }
  }
}

// Other threads only append, so an index stays good with no lock held. A callback that waits may
// remove entries, and one may then be skipped, but its kMoved brings another pass.
Progress ProgressEngine::serveAll() {
  Progress progress = Progress::kDone;
  for (std::size_t index = 0; const auto pollable = pollableAt(index);) {
    progress = std::max(progress, pollable->serve());
    const MutexLock lock(mutex_);
    if (pollable->hasWork() || pollable->hasEndedCalls() || index >= pollables_.size() ||
        pollables_[index] != pollable) {
      ++index;
    } else {
      pollable->isServed_ = false;
      std::swap(pollables_[index], pollables_.back());
      pollables_.pop_back();
    }
  }
  return progress;
}

std::shared_ptr<Pollable> ProgressEngine::pollableAt(std::size_t index) {
  const MutexLock lock(mutex_);
  return index < pollables_.size() && !isStopping_ ? pollables_[index] : nullptr;
}

void ProgressEngine::sleep(Deadline deadline) {
  isAsleep_ = true;
  if (!isWoken_.exchange(false)) {
    plan_.descriptors.assign({{event_.get(), POLLIN, 0}, {doorbell_.descriptor(), POLLIN, 0}});
    plan_.until = deadline;
    isSleepLimited_ = false;
    if (hasLazyWork_.exchange(false)) {
      isSleepLimited_ = true;
      plan_.wakeBy(Clock::now() + timing::kLazyHandOverDelay);
    }
    for (std::size_t index = 0; const auto pollable = pollableAt(index); ++index)
      pollable->prepareSleep(plan_);
    mergeDuplicates(plan_.descriptors, /*first=*/2);

    // A sleep with no deadline need not notice that a test moves the clock.
    const auto time =
        std::chrono::ceil<std::chrono::milliseconds>(Clock::sleepTimeUntil(plan_.until));
    if (time.count() > 0) {
      poll(plan_.descriptors.data(), plan_.descriptors.size(),
           plan_.until == Deadline::max() ? -1 : static_cast<int>(time.count()));
      eventfd_t count = 0;
      if (plan_.descriptors[0].revents != 0) eventfd_read(event_.get(), &count);
      if (plan_.descriptors[1].revents != 0) doorbell_.clear();
    }
    // The pass that follows answers every wake-up so far. It is sure to see their causes only
    // because this reads the flag too, and so pairs with the exchange in `wake`.
    isWoken_.exchange(false);
  }
  isAsleep_ = false;
}

}  // namespace wigwag::detail::progress
