#pragma once

#include <array>
#include <vector>

#include "communicator/operation.h"

namespace wigwag::detail {

// In a group of one rank, every collective takes its input to its output.
class SoloOperation final : public Operation {
 public:
  void start(const Call& call, std::uint64_t /*sequence*/) override { call_ = &call; }

  Progress advance() override {
    const Call& call = *call_;
    const std::size_t count =
        call.outputCounts.empty() ? call.signature.count : call.outputCounts[0];
    if (count == 0) return Progress::kDone;
    if (call.reducer.needsPreparing()) {
      call.reducer.prepare(call.output, call.input, count);
    } else if (reduces(call.signature.collective)) {
      // An average over replicas still has to divide.
      call.reducer.combine(call.output, std::array<const void*, 1>{call.input}, count,
                           /*finishes=*/true);
    } else {
      copyBytes(call.output, call.input, count * call.elementSize);
    }
    return Progress::kDone;
  }

  void arm(SleepPlan& plan) override { plan.stayAwake(); }
  void disarm() noexcept override {}
  std::vector<int> awaited() const override { return {}; }
  bool mayStillFinish() const override { return true; }
  void cancel() noexcept override {}

 private:
  const Call* call_ = nullptr;
};

}  // namespace wigwag::detail
