#pragma once

#include <wigwag/request.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "communicator/fault/blocked_callers.h"
#include "communicator/fault/failure.h"
#include "communicator/progress/progress.h"
#include "core/mutex.h"
#include "core/os/file_descriptor.h"

namespace wigwag::detail::progress {

class Pollable;
class ProgressEngine;

// The outcome of one call, shared by its Request and the Pollable that works on it. A call has
// *ended* once it has an outcome, and is *done* once its callbacks have returned as well.
class Completion {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  struct Outcome {
    std::exception_ptr error{};
    fault::ReportedFlag reported{};  // may be null
    Received received{};
  };

  explicit Completion(std::weak_ptr<Pollable> owner) noexcept : owner_(std::move(owner)) {}

  // Inside the call's own callbacks it is already true.
  bool isDone() const noexcept;
  // The same, for a program that may keep asking and never wait.
  bool poll() const noexcept;

  // Waits until the call is done, and throws its error. False at the deadline.
  bool wait(Deadline deadline = Deadline::max());
  // What ~Request does.
  void abandon() noexcept;
  void onDone(Callback callback);
  void setTimeout(std::chrono::milliseconds timeout);
  Received received() const noexcept { return outcome_.received; }

  // The limit from the call's own timeout, if it has one.
  std::optional<StallLimit> ownLimit(Clock::time_point stalledSince);
  // When the oldest wait that is still going on began. Nothing while no thread waits.
  std::optional<Clock::time_point> awaitedSince();

  // Runs `action` when the caller shows that it depends on this call, by waiting for its outcome or
  // by giving it a timeout: at once if it has. Called before the call ends.
  void whenNeeded(std::function<void()> action);

 private:
  friend class Pollable;

  // Lists one thread's wait for as long as it lasts. It allocates nothing, since ~Request must be
  // able to wait when memory has run out.
  struct Wait {
    Wait(Completion& awaited, bool isInCallback);
    Wait(const Wait&) = delete;
    ~Wait();

    Completion& call;
    ProgressEngine* const engine;  // set if the thread is a progress thread
    const bool isInCallback;
    const Clock::time_point since = Clock::now();
    Wait* next = nullptr;
  };

  // Whether it has no callbacks, or a callback is waiting for it.
  bool mayOvertakeCallback();
  // Runs the callbacks, and then wakes the waiters.
  void finish() noexcept;
  // False at the deadline.
  bool sleepUntil(Deadline deadline);

  std::shared_ptr<Pollable> ownerUnlessDone() const;
  Wait*& linkTo(const Wait* wait) WIGWAG_REQUIRES(mutex_);
  void run(const Callback& callback) const noexcept;
  void markNeeded();
  void requirePromptProgress() const noexcept;

  const std::weak_ptr<Pollable> owner_;  // it outlives its calls that are not done
  const unsigned generation_ = os::forkGeneration();
  Outcome outcome_;  // written once, before `finish`
  // Its place among the owner's ended calls, from 1. The owner's lock guards it.
  std::uint64_t endOrder_ = 0;
  std::atomic<bool> isDone_{false};
  std::atomic<std::thread::id> finisher_{};
  Mutex mutex_;
  ConditionVariable done_;
  std::vector<Callback> callbacks_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<StallLimit> ownLimit_ WIGWAG_GUARDED_BY(mutex_);
  // For a receive with a timeout of its own, until it is done.
  std::unique_ptr<fault::BlockedCallers::Entry> asAwaited_ WIGWAG_GUARDED_BY(mutex_);
  std::function<void()> whenNeeded_ WIGWAG_GUARDED_BY(mutex_);
  Wait* waits_ WIGWAG_GUARDED_BY(mutex_) = nullptr;  // oldest first
};

}  // namespace wigwag::detail::progress
