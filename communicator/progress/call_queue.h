#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "communicator/progress/call_runner.h"
#include "communicator/progress/pollable.h"

namespace wigwag::detail::progress {

// A group's collectives, in call order. Thread-safe.
class CallQueue final : public Pollable {
 public:
  CallQueue(std::shared_ptr<ProgressEngine> engine, std::shared_ptr<fault::GroupHealth> health,
            std::function<void()> interruptCheck, std::unique_ptr<CallRunner> runner);

  // Blocks, and throws the call's error. With nothing queued before it, the call runs on this
  // thread, takes no lock and allocates nothing, unless it has to sleep.
  void run(const call::Call& call);

  std::shared_ptr<Completion> submit(const call::Call& call);

  // After `drain`, releases the shared memory and the links.
  void close() noexcept;

  bool hasWork() const noexcept override { return (load_ & ~kInline) != 0; }

 private:
  // A call, with copies of all that it borrowed.
  struct Entry : Completion {
    Entry(const call::Call& borrowed, std::weak_ptr<Pollable> queue);

    call::Call call;
    std::vector<std::size_t> counts;
    std::vector<std::size_t> outputCounts;
    std::vector<Buffer> buffers;
    std::unique_ptr<const StridedArray> array;
    Reduction reduction;
    call::Signature signature;
  };

  // In load_: a caller is using the runner, outside the queue. The other bits count the queue.
  static constexpr std::uint64_t kInline = std::uint64_t{1} << 63;

  Progress advance() override WIGWAG_REQUIRES(driver_);
  void arm(SleepPlan& plan) override WIGWAG_REQUIRES(driver_);
  void disarm() override WIGWAG_REQUIRES(driver_);
  std::shared_ptr<Completion> nextToDrain() override WIGWAG_REQUIRES(driver_);

  std::shared_ptr<Completion> enqueue(const call::Call& call, bool atFront = false);
  StallLimit stallLimit(Clock::time_point stalledSince);
  bool claimRunner();
  void releaseRunner();
  void endInlineCall();
  void finishAsleep(const call::Call& call);

  // These two belong to the caller that has set kInline, and otherwise to the driver.
  std::unique_ptr<CallRunner> runner_;
  bool frontHasBegun_ = false;

  std::atomic<std::uint64_t> load_{0};
  bool isArmed_ WIGWAG_GUARDED_BY(driver_) = false;
  Mutex mutex_;  // taken under driver_, never around it
  // The front one stays until it has ended.
  std::list<std::shared_ptr<Entry>> queue_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::progress
