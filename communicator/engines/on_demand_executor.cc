#include "communicator/engines/on_demand_executor.h"

#include <algorithm>
#include <span>
#include <utility>

namespace wigwag::detail::engines {
namespace {

// A call takes at most what is left of the budget over this, so that other groups' calls get some.
constexpr std::size_t kCallScratchDivisor = 4;

}  // namespace

void OnDemandExecutor::start(const call::Call& call, std::uint64_t sequence) {
  const bool replacesShmBuffer =
      topology_.forced == Algorithm::kAuto && std::ranges::max(topology_.hostOf) == 0;
  const bool isInRankOrder = topology_.reproducible || replacesShmBuffer;
  if (!executor_) {
    cost::Topology topology = topology_;
    topology.reproducible = isInRankOrder;
    executor_ = std::make_unique<Executor>(context_, health_, std::move(topology),
                                           kWorkspace.scratchBytes(), log_);
  }
  const std::size_t needed = executor_->scratchFor(call);
  const bool fits = needed <= kWorkspace.scratchBytes();
  if (fits && !(replacesShmBuffer && hasRoot(call.signature.collective)))
    return executor_->start(call, sequence);

  // Twice the need, since the executor rounds a slice down.
  const std::size_t wanted = std::min(
      2 * needed, HostWorkspace::preferred(topology_.size(), isInRankOrder).scratchBytes());
  grant_ = context_.budget().grant(wanted, 0, kCallScratchDivisor);
  agreedBytes_ = grant_.bytes();
  agreement_ =
      call::CallBuilder(health_.roster().rank, topology_.size(), health_.roster().globalRank())
          .buildInPlace({.collective = Collective::kAllreduce, .reduction = ReduceOp::kMin},
                        std::span(&agreedBytes_, 1));
  agreement_.reduction = nullptr;  // it was a temporary
  agreement_.presented = &call.shownSignature();
  waitingCall_ = &call;
  sequence_ = sequence;
  executor_->start(agreement_, sequence);
}

progress::Progress OnDemandExecutor::advance() {
  const progress::Progress progress = executor_->advance();
  if (progress != progress::Progress::kDone) return progress;
  if (waitingCall_ == nullptr) {
    releaseMemory();
    return progress;
  }
  grant_.shrinkTo(agreedBytes_);
  executor_->resetScratch(std::max(grant_.bytes(), kWorkspace.scratchBytes()));
  executor_->start(*std::exchange(waitingCall_, nullptr), sequence_);
  return progress::Progress::kMoved;
}

void OnDemandExecutor::cancel() noexcept {
  if (!executor_) return;
  executor_->cancel();
  releaseMemory();
}

void OnDemandExecutor::releaseMemory() noexcept {
  executor_->resetScratch(kWorkspace.scratchBytes());
  executor_->trim();
  grant_ = {};
}

}  // namespace wigwag::detail::engines
