#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "communicator/engines/operation.h"

namespace wigwag::detail::engines {

// In a group of one rank, every collective takes its input to its output.
class SoloOperation final : public Operation {
 public:
  void start(const call::Call& call, std::uint64_t /*sequence*/) override { call_ = &call; }

  progress::Progress advance() override {
    const call::Call& call = *call_;
    const std::size_t count =
        call.outputCounts.empty() ? call.signature.count : call.outputCounts[0];
    if (count == 0) return progress::Progress::kDone;
    const std::size_t bytes = count * call.elementSize;
    if (call.reducer.needsPreparing()) {
      std::array<std::byte, 4096> block;
      for (std::size_t done = 0; done < bytes; done += block.size()) {
        const std::size_t length = std::min(block.size(), bytes - done);
        call::prepareAt(call.reducer, block.data(), call.inputAt(done), length);
        call::copyAt(call.outputAt(done), block.data(), length);
      }
    } else if (reduces(call.signature.collective)) {
      // An average over replicas still has to divide.
      combiner_.begin();
      combiner_.add(call.inputAt(0));
      combiner_.combine(call.reducer, call.outputAt(0), bytes, /*finishes=*/true);
    } else {
      call::copyAt(call.outputAt(0), call.inputAt(0), bytes);
    }
    return progress::Progress::kDone;
  }

  void arm(progress::SleepPlan& plan) override { plan.stayAwake(); }
  void disarm() noexcept override {}
  std::vector<int> awaited() const override { return {}; }
  bool mayStillFinish() const override { return true; }
  void cancel() noexcept override {}

 private:
  const call::Call* call_ = nullptr;
  call::Combiner combiner_;
};

}  // namespace wigwag::detail::engines
