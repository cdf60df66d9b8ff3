#include "gloo_cuda/nccl/nccl_calls.h"

#include <algorithm>
#include <optional>

#include "gloo_cuda/nccl/nccl_arithmetic.h"
#include "gloo_cuda/tracing.h"

namespace wigwag::detail::gpu::nccl {
namespace {

constexpr Type kBytes = Type::kUInt8;

// For Wigwag's arithmetic. Up to the first, a rank fetches all ranks' whole inputs, which needs no
// connection to each. Beyond it, a rank fetches at most the second at a time.
constexpr std::size_t kMostGatheredBytes = 256 << 10;
constexpr std::size_t kMostFetchedBytes = 64 << 20;

std::vector<Word> evenBounds(std::size_t count, std::size_t elementSize, int parts) {
  std::vector<Word> bounds;
  for (int part = 0; part <= parts; ++part) bounds.push_back(count * part / parts * elementSize);
  return bounds;
}

std::size_t bytesOf(std::span<const Word> bounds, int part) {
  return bounds[part + 1] - bounds[part];
}

bool areEven(std::span<const Word> bounds) {
  return std::ranges::adjacent_find(bounds, [&](Word start, Word end) {
           return end - start != bounds[1];
         }) == bounds.end();
}

}  // namespace

// A collective, on buffers that NCCL can take.
struct NcclCalls::Staged {
  bool isReducedByWigwag() const { return planned.plan.reduces && !arithmetic; }

  const PlannedCall& planned;
  std::optional<Arithmetic> arithmetic;
  const std::byte* input;
  std::byte* output;
  std::size_t wholeBytes;
  std::size_t outputBytes = wholeBytes;
  std::vector<Word> bounds{};  // of the parts, if it has any; for an alltoallv, of the input's
};

NcclCalls::NcclCalls(devices::Device& device, launch::KernelLauncher& launcher,
                     const group::Workspace& workspace, bool isReproducible, const Launch& launch)
    : device_(device),
      launcher_(launcher),
      launch_(launch),
      rank_(workspace.onHost().rank),
      size_(workspace.onHost().size),
      isReproducible_(isReproducible),
      scratch_(workspace.scratch()) {}

std::byte* NcclCalls::allocate(std::size_t bytes) {
  bytes = schedule::roundUp(bytes, 256);
  if (bytes > scratch_.size())
    return allocated_.emplace_back(device_.allocateOnStream(bytes, launcher_.stream())).get();
  return std::exchange(scratch_, scratch_.subspan(bytes)).data();
}

void NcclCalls::copy(std::byte* to, const std::byte* from, std::size_t bytes,
                     std::span<const Word> layout) {
  launcher_.setTable(layout);
  launcher_.runRegardless(launch::Planner::local({}, from, to, bytes));
}

void NcclCalls::runCollectives(std::span<const PlannedCall> calls) {
  std::vector<Staged> all;
  all.reserve(calls.size());
  for (const PlannedCall& planned : calls) all.push_back(stage(planned));
  if (!std::ranges::all_of(all, &Staged::isReducedByWigwag)) {
    launch_([&](Group& group) {
      for (const Staged& staged : all) {
        if (staged.arithmetic) addReduction(group, staged);
        if (!staged.planned.plan.reduces) addMoves(group, staged);
      }
    });
  }
  for (const Staged& staged : all) {
    const KernelPlan& plan = staged.planned.plan;
    if (staged.isReducedByWigwag() && staged.wholeBytes > 0)
      staged.wholeBytes* size_ <= kMostGatheredBytes ? reduceWhole(staged) : reduceInParts(staged);
    const bool isRootsData = plan.onlyRootHasInput && plan.hasInput(rank_);
    if (plan.output != nullptr && staged.output != plan.output && !isRootsData)
      copy(plan.output, staged.output, staged.outputBytes, staged.planned.layout);
  }
}

NcclCalls::Staged NcclCalls::stage(const PlannedCall& planned) {
  const call::Call& call = *planned.call;
  const KernelPlan& plan = planned.plan;
  Staged staged{planned, plan.reduces ? arithmeticOf(plan, size_, isReproducible_) : std::nullopt,
                plan.input, plan.output, call.signature.count * call.elementSize};
  if (!call.counts.empty()) {
    launch::boundsOf(call.counts, call.elementSize, staged.bounds);
  } else if (plan.hasParts()) {
    staged.bounds = evenBounds(call.signature.count, call.elementSize, size_);
  }
  if (traitsOf(call.signature.collective).scatters())
    staged.outputBytes = bytesOf(staged.bounds, rank_);
  if (call.signature.collective == Collective::kBarrier) staged.output = allocate(1);
  if (staged.wholeBytes == 0) return staged;

  const auto isUnfit = [&](const std::byte* buffer) {
    return buffer != nullptr &&
           (protocol::isStrided(buffer) ||
            (staged.arithmetic &&
             reinterpret_cast<Word>(buffer) % staged.arithmetic->typeBytes != 0));
  };
  const bool scales = staged.arithmetic ? staged.arithmetic->needsScaling : plan.premultiplies();
  std::byte* packed = nullptr;
  if (plan.hasInput(rank_) && (scales || isUnfit(plan.input))) {
    staged.input = packed = allocate(staged.wholeBytes);
    copy(packed, plan.input, staged.wholeBytes, planned.layout);
    if (scales)
      launcher_.runRegardless(launch::Planner::local(plan, packed, packed, staged.wholeBytes));
  }
  if (isUnfit(plan.output))
    staged.output = packed != nullptr && !plan.hasParts() ? packed : allocate(staged.outputBytes);
  return staged;
}

void NcclCalls::addReduction(Group& group, const Staged& staged) const {
  if (staged.wholeBytes == 0) return;
  auto [type, typeBytes, operation, factor, needsScaling] = staged.arithmetic.value();
  if (factor)
    group.keep(group.api.redOpCreatePreMulSum(&operation, factor->data(), type, ScalarPlace::kHost,
                                              group.comm));
  const KernelPlan& plan = staged.planned.plan;
  const std::size_t count = staged.wholeBytes / typeBytes;
  if (plan.onlyRootHasOutput) {
    group.add(&NcclApi::reduce, staged.input, staged.output, count, type, operation,
              plan.signature.root);
  } else if (!plan.hasParts()) {
    group.add(&NcclApi::allReduce, staged.input, staged.output, count, type, operation);
  } else if (areEven(staged.bounds)) {
    group.add(&NcclApi::reduceScatter, staged.input, staged.output, count / size_, type, operation);
  } else {
    for (int part = 0; part < size_; ++part) {
      if (const std::size_t bytes = bytesOf(staged.bounds, part); bytes > 0)
        group.add(&NcclApi::reduce, staged.input + staged.bounds[part], staged.output,
                  bytes / typeBytes, type, operation, part);
    }
  }
  if (factor) group.keep(group.api.redOpDestroy(operation, group.comm));
}

void NcclCalls::addGatherToAll(Group& group, const std::byte* input, std::byte* output,
                               std::span<const Word> bounds) const {
  if (bounds.back() > 0 && areEven(bounds))
    return group.add(&NcclApi::allGather, input, output, bounds[1], kBytes);
  for (int part = 0; part < size_; ++part) {
    std::byte* const place = output + bounds[part];
    if (const std::size_t bytes = bytesOf(bounds, part); bytes > 0)
      group.add(&NcclApi::broadcast, part == rank_ ? input : place, place, bytes, kBytes, part);
  }
}

void NcclCalls::addMoves(Group& group, const Staged& staged) const {
  const call::Call& call = *staged.planned.call;
  const KernelPlan& plan = staged.planned.plan;
  const CollectiveTraits traits = traitsOf(call.signature.collective);
  if (!traits.movesData())
    return group.add(&NcclApi::allReduce, staged.output, staged.output, 1, kBytes, Operation::kMax);
  if (traits.gathers() && !traits.hasRoot())
    return addGatherToAll(group, staged.input, staged.output, staged.bounds);
  if (staged.bounds.empty()) {
    if (staged.wholeBytes == 0) return;
    return group.add(&NcclApi::broadcast, plan.hasInput(rank_) ? staged.input : staged.output,
                     staged.output, staged.wholeBytes, kBytes, call.signature.root);
  }
  // One message from each rank that has an input to each that has an output.
  std::vector<Word> outputBounds = staged.bounds;
  if (traits.hasOwnCounts) launch::boundsOf(call.outputCounts, call.elementSize, outputBounds);
  for (int peer = 0; peer < size_; ++peer) {
    const bool sends = plan.hasInput(rank_) && plan.hasOutput(peer);
    const bool receives = plan.hasInput(peer) && plan.hasOutput(rank_);
    const std::size_t sent = sends ? bytesOf(staged.bounds, traits.gathers() ? rank_ : peer) : 0;
    const std::size_t received =
        receives ? bytesOf(outputBounds, traits.scatters() ? rank_ : peer) : 0;
    const std::byte* const from =
        sent > 0 ? staged.input + (traits.gathers() ? 0 : staged.bounds[peer]) : nullptr;
    std::byte* const to =
        received > 0 ? staged.output + (traits.scatters() ? 0 : outputBounds[peer]) : nullptr;
    if (peer == rank_ && from == to) continue;
    if (sent > 0) group.add(&NcclApi::send, from, sent, kBytes, peer);
    if (received > 0) group.add(&NcclApi::recv, to, received, kBytes, peer);
  }
}

void NcclCalls::fold(const KernelPlan& plan, const std::byte* first, std::size_t spacing,
                     std::byte* output, std::size_t bytes) {
  KernelPlan step = launch::Planner::fold(plan, size_, plan.contributions, output, bytes);
  step.input = first;
  step.spacing = spacing;
  if (bytes > 0) launcher_.runRegardless(step);
}

void NcclCalls::reduceWhole(const Staged& staged) {
  const KernelPlan& plan = staged.planned.plan;
  std::byte* const inputs = allocate(staged.wholeBytes * size_);
  launch_([&](Group& group) {
    group.add(&NcclApi::allGather, staged.input, inputs, staged.wholeBytes, kBytes);
  });
  if (plan.hasOutput(rank_))
    fold(plan, inputs + (plan.hasParts() ? staged.bounds[rank_] : 0), staged.wholeBytes,
         staged.output, staged.outputBytes);
}

// Each rank reduces one part, a slice at a time. That moves as many bytes as NCCL's own ring.
void NcclCalls::reduceInParts(const Staged& staged) {
  const call::Call& call = *staged.planned.call;
  const KernelPlan& plan = staged.planned.plan;
  const int root = call.signature.root;
  const std::vector<Word> bounds =
      plan.hasParts() ? staged.bounds : evenBounds(call.signature.count, call.elementSize, size_);
  std::size_t largest = 0;
  for (int part = 0; part < size_; ++part) largest = std::max(largest, bytesOf(bounds, part));
  const std::size_t sliceBytes = std::min(
      largest, schedule::DeviceSlicing{plan.elementSize}.aligned(kMostFetchedBytes / size_));
  const std::size_t spacing = schedule::roundUp(sliceBytes, 256);
  std::byte* const fetched = allocate(spacing * size_);

  for (std::size_t index = 0; index * sliceBytes < largest; ++index) {
    const TraceRange range("slice");
    const auto sliceOf = [&](int part) {
      return schedule::Extent{bounds[part], bytesOf(bounds, part)}.slice(index, sliceBytes);
    };
    const schedule::Extent own = sliceOf(rank_);
    launch_([&](Group& group) {
      for (int peer = 0; peer < size_; ++peer) {
        if (const auto [start, bytes] = sliceOf(peer); bytes > 0)
          group.add(&NcclApi::send, staged.input + start, bytes, kBytes, peer);
        if (own.bytes > 0)
          group.add(&NcclApi::recv, fetched + peer * spacing, own.bytes, kBytes, peer);
      }
    });
    std::byte* const result =
        !plan.hasOutput(rank_) || own.bytes == 0
            ? fetched
            : staged.output + own.offset - (plan.hasParts() ? bounds[rank_] : 0);
    fold(plan, fetched, spacing, result, own.bytes);
    if (!plan.onlyRootHasOutput) continue;
    launch_([&](Group& group) {
      if (rank_ != root && own.bytes > 0)
        group.add(&NcclApi::send, result, own.bytes, kBytes, root);
      for (int peer = 0; rank_ == root && peer < size_; ++peer) {
        if (const auto [start, bytes] = sliceOf(peer); peer != root && bytes > 0)
          group.add(&NcclApi::recv, staged.output + start, bytes, kBytes, peer);
      }
    });
  }
  if (plan.isAllreduce())
    launch_([&](Group& group) {
      addGatherToAll(group, staged.output + bounds[rank_], staged.output, bounds);
    });
}

void NcclCalls::runMessages(std::span<const KernelPlan> plans, std::span<const Word> layout) {
  std::vector<KernelPlan> staged(plans.begin(), plans.end());
  for (KernelPlan& plan : staged) {
    if (!plan.isMessage()) launcher_.runRegardless(plan);  // one to this rank itself
    if (protocol::isStrided(plan.input) && plan.sendBytes > 0) {
      std::byte* const packed = allocate(plan.sendBytes);
      copy(packed, std::exchange(plan.input, packed), plan.sendBytes, layout);
    }
    if (protocol::isStrided(plan.output) && plan.receiveBytes > 0)
      plan.output = allocate(plan.receiveBytes);
  }
  launch_([&](Group& group) {
    for (const KernelPlan& plan : staged) {
      if (plan.sendBytes > 0)
        group.add(&NcclApi::send, plan.input, plan.sendBytes, kBytes, plan.destination);
      if (plan.receiveBytes > 0)
        group.add(&NcclApi::recv, plan.output, plan.receiveBytes, kBytes, plan.source);
    }
  });
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (staged[i].output != plans[i].output)
      copy(plans[i].output, staged[i].output, plans[i].receiveBytes, layout);
  }
}

}  // namespace wigwag::detail::gpu::nccl
