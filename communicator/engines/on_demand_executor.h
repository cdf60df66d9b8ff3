#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "communicator/engines/executor.h"
#include "core/memory_budget.h"

namespace wigwag::detail::engines {

// Runs schedules for a group that holds no scratch, shared memory or mapping between its calls.
//
// A call that needs more scratch than the group's own small grant takes it from the rank's budget,
// and returns it when it ends. All ranks must cut the call alike, so they first agree on the least
// that any of them got, by an allreduce under the call's own stamp. No call ever waits for memory:
// ranks may run the calls of different groups in different orders, so that could deadlock. If the
// budget is used up, the call runs within the group's own grant, in small slices.
//
// On one host it keeps the promises of ShmOperation: reductions go in rank order, and a call with a
// root begins with that allreduce, so that it succeeds only if all ranks have made it.
class OnDemandExecutor final : public Operation {
 public:
  // The group's own grant.
  static constexpr HostWorkspace kWorkspace{1024};

  // It borrows `topology`.
  OnDemandExecutor(communicator::Context& context, fault::GroupHealth& health,
                   const cost::Topology& topology, LogLevel log)
      : context_(context), health_(health), topology_(topology), log_(log) {}

  void start(const call::Call& call, std::uint64_t sequence) override;
  progress::Progress advance() override;
  void arm(progress::SleepPlan& plan) override { executor_->arm(plan); }
  void disarm() noexcept override { executor_->disarm(); }
  std::vector<int> awaited() const override { return executor_->awaited(); }
  bool mayStillFinish() const override { return executor_->mayStillFinish(); }
  void cancel() noexcept override;

 private:
  void releaseMemory() noexcept;

  communicator::Context& context_;
  fault::GroupHealth& health_;
  const cost::Topology& topology_;
  const LogLevel log_;

  const call::Call* waitingCall_ = nullptr;  // set while the ranks agree on its scratch
  std::uint64_t sequence_ = 0;
  MemoryBudget::Grant grant_;
  std::uint64_t agreedBytes_ = 0;
  call::Call agreement_;
  // Made by the first call. After what its transfers point to.
  std::unique_ptr<Executor> executor_;
};

}  // namespace wigwag::detail::engines
