#pragma once

// The engines that run a group's collectives on host memory. Each is an `Operation`, and a group
// chooses one when it is formed:
//
//   SoloOperation     for a group of one rank
//   ShmOperation      for ranks on one host, through an ShmBuffer
//   Executor          for all others: it runs the schedules of algorithms/ over the transports
//   OnDemandExecutor  in place of those two, if a rank has too many groups for each to keep memory
//
// `MultiBufferOperation` wraps any of them for an allreduce of several buffers. No engine has a
// thread or a lock. Whoever drives the group's queue of calls runs it, one thread at a time: the
// caller while it waits, and otherwise the progress thread.

#include <cstdint>
#include <vector>

#include "communicator/call/call.h"
#include "communicator/progress/progress.h"

namespace wigwag::detail::engines {

// Carries out a group's collectives, one at a time, without ever blocking.
class Operation {
 public:
  virtual ~Operation() = default;

  // `call` must outlive the work.
  virtual void start(const call::Call& call, std::uint64_t sequence) = 0;

  // Does a bounded amount of work. It reports a fault to the GroupHealth, and then stays stalled.
  virtual progress::Progress advance() = 0;

  // Before and after the progress thread sleeps on a stalled call. `arm` says what is to wake it.
  virtual void arm(progress::SleepPlan& plan) = 0;
  virtual void disarm() noexcept = 0;

  // The ranks that a stalled call is waiting for.
  virtual std::vector<int> awaited() const = 0;

  // In a group that has failed: whether the stalled call could yet get what it waits for.
  virtual bool mayStillFinish() const = 0;

  // Lets go of the call's buffers. No call is started after this.
  virtual void cancel() noexcept = 0;
};

}  // namespace wigwag::detail::engines
