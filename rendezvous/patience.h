#pragma once

#include <wigwag/options.h>

#include <chrono>
#include <string>

#include "core/clock.h"

namespace wigwag::detail {

// Paces one wait for something that can only be polled, from now until Options::timeout.
class Patience {
 public:
  // `options` must outlive this object.
  explicit Patience(const Options& options,
                    Clock::duration shortestPause = std::chrono::microseconds(200));

  // Sleeps for a quarter of the time waited so far, and at most 50 ms: a short wait ends promptly
  // and a long one costs next to nothing. Then calls `checkInterrupt`.
  void pause();

  // Calls Options::interruptCheck, which may throw, if it is due.
  void checkInterrupt();

  Clock::duration waited() const { return Clock::now() - start_; }
  bool expired() const { return Clock::now() >= deadline_; }
  Deadline deadline() const { return deadline_; }

  // The same wait, but over in `span` at the latest.
  Patience limitedTo(Clock::duration span) const;

 private:
  const Options& options_;
  Clock::duration shortestPause_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point lastCheck_ = start_;
  Deadline deadline_;
};

// Such as "2.5 s".
std::string describeSeconds(std::chrono::milliseconds time);

}  // namespace wigwag::detail
