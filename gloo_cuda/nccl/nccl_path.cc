#include "gloo_cuda/nccl/nccl_path.h"

#include <wigwag/cuda/platform.h>
#include <wigwag/error.h>

#include <algorithm>

#include "gloo_cuda/tracing.h"

namespace wigwag::detail::gpu::nccl {
namespace {

// Long enough that a further launch of NCCL costs little beside it.
constexpr std::size_t kNcclSliceBytes = 64 << 20;

NcclCall ncclCallOf(const KernelPlan& plan) {
  const call::Signature& signature = plan.signature;
  const DataType type = plan.reduces ? signature.type : DataType::kUInt8;
  return {signature.collective, plan.input, plan.output, plan.partBytes / sizeOf(type),
          signature.root,       type,       signature.op};
}

bool isBroadcast(const KernelPlan& plan) {
  return plan.signature.collective == Collective::kBroadcast;
}

int placeOf(int rank, const std::vector<int>& members) {
  return static_cast<int>(std::ranges::find(members, rank) - members.begin());
}

}  // namespace

NcclPath::NcclPath(NcclGroup& nccl, launch::KernelLauncher& launcher,
                   const launch::Planner& planner, const group::Workspace& workspace,
                   const cost::Topology& topology, int ordinal)
    : nccl_(nccl),
      launcher_(launcher),
      planner_(planner),
      scratch_(workspace.scratch()),
      topology_(topology),
      rank_(workspace.onHost().rank),
      size_(workspace.onHost().size),
      usesProxy_(workspace.usesProxy()),
      ordinal_(ordinal) {}

bool NcclPath::mayReduce(const KernelPlan& plan) const {
  // NCCL's average would divide by the ranks, and not by their replicas.
  return !topology_.reproducible && !plan.isUneven &&
         nccl_.reduces(plan.signature.type, plan.signature.op) &&
         (plan.signature.op != ReduceOp::kAverage || usesProxy_ || plan.contributions == size_);
}

bool NcclPath::serves(const KernelPlan& plan) const {
  if (plan.partBytes == 0 || plan.premultiplies()) return false;
  return !usesProxy_ || isBroadcast(plan) || (plan.isAllreduce() && mayReduce(plan));
}

void NcclPath::requireAligned(const KernelPlan& plan) const {
  const Word addresses = reinterpret_cast<Word>(plan.input) | reinterpret_cast<Word>(plan.output);
  if (addresses % sizeOf(plan.signature.type) != 0 && plan.reduces && serves(plan) &&
      mayReduce(plan)) {
    throw ArgumentError(
        "NCCL reduces only buffers that are aligned for their type. Align them, or set "
        "WIGWAG_CUDA_PATH=host.");
  }
}

void NcclPath::run(const call::Call& call, const KernelPlan& plan, std::span<const Word> layout) {
  KernelPlan barrier = planner_.barrierFor(call);
  barrier.ncclPhase = protocol::NcclPhase::kBegins;
  barrier.isCounted = false;
  launcher_.run(barrier);
  const bool takesArrays = plan.isAllreduce() || isBroadcast(plan);
  takesArrays ? runInSlices(call, plan, layout) : runWhole(call, plan);
  barrier.ncclPhase = protocol::NcclPhase::kEnds;
  barrier.isCounted = true;
  launcher_.run(barrier);
}

// NCCL takes only contiguous buffers, so a strided array is packed a slice at a time. Every rank
// cuts the call alike, since none knows the others' layouts.
void NcclPath::runInSlices(const call::Call& call, const KernelPlan& plan,
                           std::span<const Word> layout) {
  const bool isPacked = !layout.empty();
  const bool changes = plan.reduces || !plan.hasInput(rank_);
  const std::size_t most =
      std::min(plan.partBytes, kNcclSliceBytes / call.elementSize * call.elementSize);
  const CudaStreamBuffer staging =
      isPacked ? CudaPlatform::get().allocateOnStream(ordinal_, most, launcher_.stream())
               : CudaStreamBuffer();
  auto* const packed = static_cast<std::byte*>(staging.data());

  for (std::size_t start = 0; start < plan.partBytes; start += most) {
    const std::size_t bytes = std::min(plan.partBytes - start, most);
    call::Call slice = call;
    slice.signature.count = bytes / call.elementSize;
    slice.output = isPacked ? packed : call.output + start;
    if (plan.hasInput(rank_)) {
      slice.input = isPacked ? packed : call.input + start;
      if (isPacked) launcher_.run(launch::Planner::local({}, call.input + start, packed, bytes));
    }
    runWhole(slice, planner_.collective(slice, plan.contributions));
    launcher_.setTable(layout);  // our own reduction may have used it
    if (isPacked && changes)
      launcher_.run(launch::Planner::local({}, packed, call.output + start, bytes));
  }
}

void NcclPath::runWhole(const call::Call& call, const KernelPlan& plan) {
  if (plan.isUneven) {
    launch::boundsOf(call.counts, call.elementSize, bounds_);
  } else {
    bounds_.clear();
    for (int part = 0; part <= size_; ++part) bounds_.push_back(part * plan.partBytes);
  }
  usesProxy_ ? runAcrossHosts(plan) : runOnOneHost(plan);
}

// Only each host's first rank, its leader, uses the network, so
// the data crosses the network once for each host.
void NcclPath::runAcrossHosts(const KernelPlan& plan) {
  const std::vector<int>& members = nccl_.members();
  const std::vector<int>& hostOf = topology_.hostOf;
  const int root = plan.signature.root;
  const devices::Stream stream = launcher_.stream();
  KernelPlan between = plan;
  between.input = plan.output;
  between.isAmongLeaders = true;
  between.isCounted = false;

  const auto broadcastOnHost = [&](const void* input, int from) {
    nccl_.run({Collective::kBroadcast, input, plan.output, plan.partBytes, from}, stream);
  };
  const bool hasRootHere = isBroadcast(plan) && hostOf[root] == hostOf[rank_];
  if (plan.reduces) {
    NcclCall toLeader = ncclCallOf(plan);
    toLeader.collective = Collective::kReduce;
    toLeader.root = 0;
    if (toLeader.op == ReduceOp::kAverage) toLeader.op = ReduceOp::kSum;
    nccl_.run(toLeader, stream);
  } else {
    between.signature.root = placeOf(hostOf[root], hostOf);
    if (hasRootHere) broadcastOnHost(plan.input, placeOf(root, members));
  }
  if (rank_ == members.front()) launcher_.run(between);
  if (!hasRootHere) broadcastOnHost(plan.output, 0);
}

void NcclPath::runOnOneHost(const KernelPlan& plan) {
  if (plan.reduces && !mayReduce(plan)) return reduceWithOwnKernels(plan);
  if (plan.isUneven || !nccl_.run(ncclCallOf(plan), launcher_.stream())) moveParts(plan);
}

// The address means something only on the sender.
launch::Outgoing NcclPath::partFor(const KernelPlan& plan, int sender, int receiver,
                                   std::size_t index, std::size_t sliceBytes) const {
  if (!plan.hasInput(sender) || !plan.hasOutput(receiver)) return {};
  const int part = plan.inputHasParts ? receiver : sender;
  const auto [start, bytes] =
      schedule::Extent{0, bounds_[part + 1] - bounds_[part]}.slice(index, sliceBytes);
  if (sender != rank_ || bytes == 0) return {nullptr, bytes, receiver};
  return {plan.input + (plan.inputHasParts ? bounds_[receiver] : 0) + start, bytes, receiver};
}

void NcclPath::moveParts(const KernelPlan& plan) {
  sends_.clear();
  receives_.clear();
  for (int peer = 0; peer < size_; ++peer) {
    const launch::Outgoing out = partFor(plan, rank_, peer, 0, plan.partBytes);
    const std::size_t bytes = partFor(plan, peer, rank_, 0, plan.partBytes).bytes;
    std::byte* const to =
        bytes > 0 ? plan.output + (plan.outputHasParts ? bounds_[peer] : 0) : nullptr;
    if (peer == rank_) {
      launcher_.copy(to, out.data, bytes);
      continue;
    }
    if (out.bytes > 0) sends_.push_back(out);
    if (bytes > 0) receives_.push_back({to, bytes, peer});
  }
  nccl_.exchange(sends_, receives_, launcher_.stream());
}

// NCCL brings a slice of each rank's contribution into the scratch memory, and a kernel folds them
// in rank order.
void NcclPath::reduceWithOwnKernels(const KernelPlan& plan) {
  const std::size_t sliceBytes =
      schedule::DeviceSlicing{plan.elementSize}.aligned(scratch_.size() / size_);
  for (std::size_t index = 0; index * sliceBytes < plan.partBytes; ++index) {
    const TraceRange range("slice");
    const launch::Outgoing own = partFor(plan, rank_, rank_, index, sliceBytes);
    sends_.clear();
    receives_.clear();
    sources_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      std::byte* const staging = scratch_.data() + peer * sliceBytes;
      sources_.push_back(reinterpret_cast<Word>(peer == rank_ ? own.data : staging));
      if (peer == rank_) continue;
      const launch::Outgoing out = partFor(plan, rank_, peer, index, sliceBytes);
      if (out.bytes > 0) sends_.push_back(out);
      if (own.bytes > 0) receives_.push_back({staging, own.bytes, peer});
    }
    nccl_.exchange(sends_, receives_, launcher_.stream());
    if (own.bytes == 0) continue;
    launcher_.setTable(sources_);
    launcher_.run(launch::Planner::fold(plan, size_, plan.contributions,
                                        plan.output + index * sliceBytes, own.bytes));
  }
}

}  // namespace wigwag::detail::gpu::nccl
