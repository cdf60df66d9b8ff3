#pragma once

#include <cstdint>
#include <vector>

#include "communicator/call.h"
#include "communicator/progress.h"

namespace wigwag::detail {

// Carries out a group's collectives, one at a time, without ever blocking.
class Operation {
 public:
  virtual ~Operation() = default;

  // `call` must outlive the work.
  virtual void start(const Call& call, std::uint64_t sequence) = 0;

  // Does a bounded piece of work. Once it has seen a fault, it tells the monitor and stays stalled.
  virtual Progress advance() = 0;

  // After a stall, on the progress thread.
  virtual void arm(SleepPlan& plan) = 0;
  virtual void disarm() noexcept = 0;

  // The ranks that a stalled call is waiting for.
  virtual std::vector<int> awaited() const = 0;

  // In a group that has failed: whether the stalled call could yet get what it waits for.
  virtual bool mayStillFinish() const = 0;

  // Lets go of the call's buffers. No call is started after this.
  virtual void cancel() noexcept = 0;
};

}  // namespace wigwag::detail
