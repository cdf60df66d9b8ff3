#include "gloo_cuda/nccl/nccl_path.h"

#include <wigwag/cuda/platform.h>
#include <wigwag/error.h>

#include <algorithm>

#include "gloo_cuda/tracing.h"

namespace wigwag::detail::gpu {
namespace {

// Long enough that a further launch of NCCL costs little beside it.
constexpr std::size_t kNcclPieceBytes = 64 << 20;

template <class Void>
BasicBuffer<Void> partAt(Void* data, const Plan& plan) {
  return {data, plan.partBytes / sizeOf(plan.signature.type), plan.signature.type};
}

int placeOf(int rank, const std::vector<int>& members) {
  return static_cast<int>(std::ranges::find(members, rank) - members.begin());
}

}  // namespace

NcclPath::NcclPath(NcclGroup& nccl, Launcher& launcher, const Planner& planner,
                   const Workspace& workspace, const Topology& topology, bool isRelayed,
                   int ordinal)
    : nccl_(nccl),
      launcher_(launcher),
      planner_(planner),
      scratch_(workspace.scratch()),
      topology_(topology),
      rank_(workspace.onHost().rank),
      size_(workspace.onHost().size),
      isRelayed_(isRelayed),
      ordinal_(ordinal) {}

bool NcclPath::mayReduce(const Plan& plan) const {
  // NCCL's average would divide by the ranks, and not by their replicas.
  return !topology_.reproducible && !plan.isUneven &&
         NcclGroup::reduces(plan.signature.type, plan.signature.op) &&
         (plan.signature.op != ReduceOp::kAverage || isRelayed_ || plan.contributions == size_);
}

bool NcclPath::serves(const Plan& plan) const {
  if (plan.partBytes == 0 || plan.premultiplies()) return false;
  return !isRelayed_ || plan.is(Collective::kBroadcast) ||
         (plan.is(Collective::kAllreduce) && mayReduce(plan));
}

void NcclPath::requireAligned(const Plan& plan) const {
  const Word addresses = reinterpret_cast<Word>(plan.input) | reinterpret_cast<Word>(plan.output);
  if (addresses % sizeOf(plan.signature.type) != 0 && plan.isReduction() && serves(plan) &&
      mayReduce(plan)) {
    throw ArgumentError(
        "NCCL reduces only buffers that are aligned for their type. Align them, or set "
        "WIGWAG_CUDA_PATH=host.");
  }
}

void NcclPath::run(const Call& call, const Plan& plan, std::span<const Word> layout) {
  Plan barrier = planner_.barrierFor(call);
  barrier.handover = Handover::kBegins;
  barrier.isCounted = false;
  launcher_.run(barrier);
  const bool takesArrays = plan.is(Collective::kAllreduce) || plan.is(Collective::kBroadcast);
  takesArrays ? runInPieces(call, plan, layout) : runWhole(call, plan);
  barrier.handover = Handover::kEnds;
  barrier.isCounted = true;
  launcher_.run(barrier);
}

// NCCL takes only contiguous buffers, so a strided array is packed a piece at a time. Every rank
// cuts the call alike, since none knows the others' layouts.
void NcclPath::runInPieces(const Call& call, const Plan& plan, std::span<const Word> layout) {
  const bool isPacked = !layout.empty();
  const bool changes = plan.isReduction() || !plan.gives(rank_);
  const std::size_t most =
      std::min(plan.partBytes, kNcclPieceBytes / call.elementSize * call.elementSize);
  const CudaStreamBuffer room =
      isPacked ? CudaPlatform::get().allocateOnStream(ordinal_, most, launcher_.stream())
               : CudaStreamBuffer();
  auto* const packed = static_cast<std::byte*>(room.data());

  for (std::size_t start = 0; start < plan.partBytes; start += most) {
    const std::size_t bytes = overlapOf(plan.partBytes, start, most);
    Call piece = call;
    piece.signature.count = bytes / call.elementSize;
    piece.output = isPacked ? packed : call.output + start;
    if (plan.gives(rank_)) {
      piece.input = isPacked ? packed : call.input + start;
      if (isPacked) launcher_.run(Planner::local({}, call.input + start, packed, bytes));
    }
    runWhole(piece, planner_.collective(piece, plan.contributions));
    launcher_.setTable(layout);  // our own reduction may have used it
    if (isPacked && changes) launcher_.run(Planner::local({}, packed, call.output + start, bytes));
  }
}

void NcclPath::runWhole(const Call& call, const Plan& plan) {
  if (plan.isUneven) {
    boundsOf(call.counts, call.elementSize, bounds_);
  } else {
    bounds_.clear();
    for (int part = 0; part <= size_; ++part) bounds_.push_back(part * plan.partBytes);
  }
  isRelayed_ ? runAcrossHosts(plan) : runOnOneHost(plan);
}

// Each host's first rank speaks for it, so the data crosses the network once for each host.
void NcclPath::runAcrossHosts(const Plan& plan) {
  const std::vector<int>& members = nccl_.members();
  const std::vector<int>& hostOf = topology_.hostOf;
  const int root = plan.signature.root;
  const Stream stream = launcher_.stream();
  Plan between = plan;
  between.input = plan.output;
  between.isAmongLeaders = true;
  between.isCounted = false;

  const bool hasRootHere = plan.is(Collective::kBroadcast) && hostOf[root] == hostOf[rank_];
  if (plan.is(Collective::kAllreduce)) {
    const ReduceOp op =
        plan.signature.op == ReduceOp::kAverage ? ReduceOp::kSum : plan.signature.op;
    nccl_.reduce(partAt<const void>(plan.input, plan), plan.output, op, 0, stream);
  } else {
    between.signature.root = placeOf(hostOf[root], hostOf);
    if (hasRootHere) {
      nccl_.broadcast(plan.input, plan.output, plan.partBytes, placeOf(root, members), stream);
    }
  }
  if (rank_ == members.front()) launcher_.run(between);
  if (!hasRootHere) nccl_.broadcast(plan.output, plan.output, plan.partBytes, 0, stream);
}

void NcclPath::runOnOneHost(const Plan& plan) {
  const Signature& signature = plan.signature;
  const Stream stream = launcher_.stream();
  if (plan.isReduction() && !mayReduce(plan)) return reduceWithOwnKernels(plan);
  if (plan.is(Collective::kAllreduce)) {
    nccl_.allreduce(partAt<const void>(plan.input, plan), plan.output, signature.op, stream);
  } else if (plan.is(Collective::kReduce)) {
    nccl_.reduce(partAt<const void>(plan.input, plan), plan.output, signature.op, signature.root,
                 stream);
  } else if (plan.is(Collective::kReduceScatter)) {
    nccl_.reduceScatter(plan.input, partAt<void>(plan.output, plan), signature.op, stream);
  } else if (plan.is(Collective::kBroadcast)) {
    nccl_.broadcast(plan.input, plan.output, plan.partBytes, signature.root, stream);
  } else if (plan.is(Collective::kAllgather) && !plan.isUneven) {
    nccl_.allgather(plan.input, plan.output, plan.partBytes, stream);
  } else {
    moveParts(plan);
  }
}

// The address means something only on the giver.
Outgoing NcclPath::partFor(const Plan& plan, int giver, int taker, std::size_t start,
                           std::size_t window) const {
  if (!plan.gives(giver) || !plan.takes(taker)) return {};
  const int part = plan.scatters() ? taker : giver;
  const std::size_t bytes = overlapOf(bounds_[part + 1] - bounds_[part], start, window);
  if (giver != rank_ || bytes == 0) return {nullptr, bytes, taker};
  return {plan.input + (plan.scatters() ? bounds_[taker] : 0) + start, bytes, taker};
}

void NcclPath::moveParts(const Plan& plan) {
  sends_.clear();
  receives_.clear();
  for (int peer = 0; peer < size_; ++peer) {
    const Outgoing out = partFor(plan, rank_, peer, 0, plan.partBytes);
    const std::size_t bytes = partFor(plan, peer, rank_, 0, plan.partBytes).bytes;
    std::byte* const to = bytes > 0 ? plan.output + (plan.gathers() ? bounds_[peer] : 0) : nullptr;
    if (peer == rank_) {
      launcher_.copy(to, out.data, bytes);
      continue;
    }
    if (out.bytes > 0) sends_.push_back(out);
    if (bytes > 0) receives_.push_back({to, bytes, peer});
  }
  nccl_.exchange(sends_, receives_, launcher_.stream());
}

// NCCL brings a window of each rank's contribution into the scratch memory, and a kernel folds them
// in rank order.
void NcclPath::reduceWithOwnKernels(const Plan& plan) {
  const std::size_t window = plan.wholeElementsIn(scratch_.size() / size_);
  for (std::size_t start = 0; start < plan.partBytes; start += window) {
    const TraceRange range("chunk");
    const Outgoing own = partFor(plan, rank_, rank_, start, window);
    sends_.clear();
    receives_.clear();
    sources_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      std::byte* const landing = scratch_.data() + peer * window;
      sources_.push_back(reinterpret_cast<Word>(peer == rank_ ? own.data : landing));
      if (peer == rank_) continue;
      const Outgoing out = partFor(plan, rank_, peer, start, window);
      if (out.bytes > 0) sends_.push_back(out);
      if (own.bytes > 0) receives_.push_back({landing, own.bytes, peer});
    }
    nccl_.exchange(sends_, receives_, launcher_.stream());
    if (own.bytes == 0) continue;
    launcher_.setTable(sources_);
    launcher_.run(Planner::fold(plan, size_, plan.contributions, plan.output + start, own.bytes));
  }
}

}  // namespace wigwag::detail::gpu
