#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <utility>

#include "communicator/engines/multi_buffer.h"
#include "communicator/engines/operation.h"
#include "communicator/fault/group_health.h"
#include "communicator/progress/progress.h"

namespace wigwag::detail::progress {

// Takes one collective at a time from its start to its end, good or bad: it numbers the call,
// watches its timeout, and gives it up when a failure of the group requires that.
class CallRunner {
 public:
  CallRunner(fault::GroupHealth& health, std::unique_ptr<engines::Operation> operation,
             std::size_t fusionBytes);

  // `limitOf` tells how long the present call may stall, given when the stall began.
  void setStallLimit(std::function<StallLimit(Clock::time_point)> limitOf) {
    limitOf_ = std::move(limitOf);
  }

  void begin(const call::Call& call) noexcept;

  // After kDone, `takeError` tells how the call ended.
  Progress step() noexcept;
  std::exception_ptr takeError() noexcept { return std::exchange(error_, nullptr); }

  void arm(SleepPlan& plan) noexcept;
  void disarm() noexcept;

 private:
  Progress giveUp() noexcept;
  Deadline checkStall();
  void startTiming(Clock::time_point now) noexcept;
  void stopTiming() noexcept;

  fault::GroupHealth& health_;
  std::unique_ptr<engines::Operation> plain_;
  engines::MultiBufferOperation multiBuffer_;
  std::function<StallLimit(Clock::time_point)> limitOf_;

  const call::Call* call_ = nullptr;
  engines::Operation* operation_ = nullptr;  // null until the call has started
  std::uint64_t sequence_ = 0;
  bool isTimed_ = false;
  std::exception_ptr error_;
  unsigned stalls_ = 0;             // in a row
  Clock::time_point stalledSince_;  // zero until the clock is first read in a stall
};

}  // namespace wigwag::detail::progress
