#include "gloo_cuda/launch/planner.h"

#include <algorithm>
#include <numeric>

#include "gloo_cuda/protocol/algorithms.h"

namespace wigwag::detail::gpu::launch {
namespace {

using protocol::KernelAlgorithm;
using Path = group::PathChoice::Path;

// Below this, a second barrier costs more than a copy through the slots.
constexpr std::size_t kLeastZeroCopy = 512 << 10;

void cutFor(KernelAlgorithm algorithm, KernelPlan& plan, const protocol::PlanLimits& limits) {
  plan.algorithm = algorithm;
  protocol::withAlgorithm(algorithm, [&](auto chosen) { chosen.cut(plan, limits); });
}

std::size_t sumOf(Counts counts) {
  return std::accumulate(counts.begin(), counts.end(), std::size_t{0});
}

}  // namespace

void boundsOf(Counts counts, std::size_t elementSize, std::vector<Word>& bounds) {
  bounds.assign(1, 0);
  for (const std::size_t count : counts) bounds.push_back(bounds.back() + count * elementSize);
}

// Pipelining hides the bus, but not where each barrier costs a switch between processes.
Planner::Planner(const group::PathChoice& choice, const protocol::Addresses& at)
    : choice_(choice),
      rank_(at.rank),
      limits_{at.size, at.slotBytes, choice.path != Path::kDirect && !choice.isTimeSliced} {}

KernelPlan Planner::describe(const call::Call& call) const {
  KernelPlan plan;
  plan.setSignature(call.signature);
  plan.stamp = call.signature.stamp(0);
  plan.input = call.input;
  plan.output = call.output;
  if (call.reduction != nullptr) plan.factor = call.reduction->factor();
  if (call.reduction != nullptr && call.reduction->op() == ReduceOp::kCustom) {
    plan.custom = call.reduction;
    plan.elementSize = static_cast<std::uint32_t>(call.elementSize);
  }

  const std::size_t whole = call.signature.count;
  const std::size_t even = plan.hasParts() ? whole / limits_.ranks : whole;
  const bool hasOwnCounts = traitsOf(call.signature.collective).hasOwnCounts;
  plan.isUneven = call.signature.form == call::Form::kUneven && !hasOwnCounts;
  plan.partBytes = (plan.isUneven ? std::ranges::max(call.counts) : even) * call.elementSize;
  if (hasOwnCounts && !choice_.usesProxy()) {
    plan.partBytes = std::max(std::ranges::max(call.counts), std::ranges::max(call.outputCounts)) *
                     call.elementSize;
  }

  const std::size_t own = plan.isUneven ? call.counts[rank_] : even;
  const std::size_t before = plan.isUneven ? sumOf(call.counts.first(rank_)) : rank_ * even;
  const auto isOwnPart = [&](const std::byte* part, const std::byte* all) {
    return part != nullptr && all != nullptr && part == all + before * call.elementSize;
  };
  // A root's output in place is the data itself, which a failure must not destroy.
  const bool isRootsData =
      plan.onlyRootHasInput &&
      (plan.inputHasParts ? isOwnPart(call.output, call.input) : call.input == call.output);
  if (call.output == nullptr || isRootsData) return plan;

  const std::size_t outputs = hasOwnCounts          ? sumOf(call.outputCounts)
                              : plan.outputHasParts ? whole
                                                    : own;
  plan.poisonBytes = outputs * call.elementSize;
  plan.poisonsWithNan = isFloating(call.signature.type);
  if (plan.outputHasParts && isOwnPart(call.input, call.output)) {
    plan.keptBytes = own * call.elementSize;
  }
  return plan;
}

KernelPlan Planner::collective(const call::Call& call, double contributions) const {
  KernelPlan plan = describe(call);
  plan.contributions = contributions;
  chooseAlgorithm(plan);
  return plan;
}

void Planner::chooseAlgorithm(KernelPlan& plan) const {
  if (choice_.usesNccl()) return;
  if (choice_.usesProxy()) return cutFor(KernelAlgorithm::kProxyCollective, plan, limits_);
  if (traitsOf(plan.signature.collective).hasOwnCounts)
    return cutFor(KernelAlgorithm::kAlltoallv, plan, limits_);
  if (prefersZeroCopy(plan)) return cutFor(KernelAlgorithm::kZeroCopy, plan, limits_);
  if (prefersTwoShot(plan)) return cutFor(KernelAlgorithm::kTwoShot, plan, limits_);
  cutFor(KernelAlgorithm::kOneShot, plan, limits_);

  // For two processes on one GPU, a barrier takes longer than moving a slice.
  if (limits_.ranks != 2 || !choice_.isTimeSliced || choice_.path != Path::kDirect) return;
  if (plan.premultiplies()) {
    ++plan.barriers;  // a rank reads its own slot too, and the peer's next call may swap into it
  } else if (plan.slices > 1) {
    cutFor(KernelAlgorithm::kSwap, plan, limits_);
  }
}

bool Planner::prefersZeroCopy(const KernelPlan& plan) const {
  const std::size_t readBytes = plan.partBytes * (plan.hasParts() ? limits_.ranks : 1);
  const std::size_t stagedBytes = plan.partBytes * (plan.inputHasParts ? limits_.ranks : 1);
  return choice_.isOneContext && !plan.premultiplies() &&
         (readBytes >= kLeastZeroCopy || stagedBytes > limits_.slotBytes);
}

// Two shots save each rank ranks - 2 reads of the buffer, for one barrier more. The bounds are what
// the slots deliver in the time of a barrier.
bool Planner::prefersTwoShot(const KernelPlan& plan) const {
  if (!plan.isAllreduce() || plan.premultiplies() || limits_.ranks <= 2) return false;
  const std::size_t savedBytes = plan.partBytes * (limits_.ranks - 2);
  if (!choice_.isTimeSliced) return savedBytes > (128 << 10);
  return savedBytes > (choice_.path == Path::kDirect ? 256 << 20 : 8 << 20);
}

KernelPlan Planner::message(Outgoing out, Incoming in) const {
  KernelPlan plan{.input = out.data,
                  .output = in.data,
                  .sendBytes = out.bytes,
                  .receiveBytes = in.bytes,
                  .sendTypeLabel = out.typeLabel,
                  .receiveTypeLabel = in.typeLabel,
                  .destination = out.peer,
                  .source = in.peer,
                  .isCounted = false};
  if (choice_.usesNccl()) return plan;
  cutFor(choice_.usesProxy() ? KernelAlgorithm::kProxyMessage : KernelAlgorithm::kMessage, plan,
         limits_);
  return plan;
}

KernelPlan Planner::local(const KernelPlan& call, const std::byte* input, std::byte* output,
                          std::size_t bytes) {
  KernelPlan plan{.input = input,
                  .output = output,
                  .partBytes = bytes,
                  .poisonBytes = output == call.output ? call.poisonBytes : 0,
                  .factor = call.factor,
                  .poisonsWithNan = call.poisonsWithNan};
  plan.setSignature(call.signature);
  cutFor(KernelAlgorithm::kLocal, plan, {});
  return plan;
}

KernelPlan Planner::fold(const KernelPlan& call, int sources, double contributions,
                         std::byte* output, std::size_t bytes) {
  KernelPlan plan = local(call, nullptr, output, bytes);
  plan.custom = call.custom;
  plan.elementSize = call.elementSize;
  plan.replicas = sources;
  plan.contributions = contributions;
  return plan;
}

}  // namespace wigwag::detail::gpu::launch
