#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>

namespace wigwag::python {

// One job's time at the head of a CallbackLane, and what the job is doing. It is made on the job's
// thread, and any thread may ask.
class Turn : public std::enable_shared_from_this<Turn> {
 public:
  using Clock = std::chrono::steady_clock;

  // Null outside a job.
  static std::shared_ptr<Turn> ofThisThread();

  // What `job` throws is dropped.
  void run(std::function<void()> job) noexcept;

  // For a collective that the job has called, which may be waiting for a slow rank. While the
  // result lives, the job is neither idle nor parked.
  std::shared_ptr<void> keep();

  bool hasCalled() const noexcept { return hasCalled_; }

  // When the job began, or last had a collective in flight.
  Clock::time_point idleSince() const { return keepers_ > 0 ? Clock::now() : idleSince_.load(); }

  // Whether the job sleeps on a futex with no timeout. A wait for a future or a lock does; one for
  // the GIL, for a clock or for a call of the library does not. False where the kernel will not
  // say.
  bool isParked() const;

 private:
  const pid_t thread_ = gettid();
  std::atomic<int> keepers_ = 0;
  std::atomic<Clock::time_point> idleSince_ = Clock::now();
  std::atomic<bool> hasCalled_ = false;
};

}  // namespace wigwag::python
