#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <list>
#include <utility>

#include "communicator/engines/multi_buffer.h"
#include "gloo_cuda/group/cuda_group.h"
#include "gloo_cuda/launch/messages.h"
#include "gloo_cuda/launch/replicas.h"
#include "gloo_cuda/tracing.h"

namespace wigwag::detail::gpu::group {

// `prepare` refuses what is wrong, and returns what puts the work on the stream. Once that has
// begun, any error is final, since the peers will wait for the rest.
template <class Prepare>
void CudaGroup::enqueue(std::string_view what, devices::Stream stream, Prepare prepare,
                        launch::LaunchSequencer::Peers peers) {
  const TraceRange range(what.data());
  // Read before anything that can wait: the input may be from an epoch that fails meanwhile.
  const Word epoch = domain_ ? domain_->epoch() : 0;
  const MutexLock lock(launches_);
  devices::StreamState state;
  const auto work = [&] {
    try {
      state = launcher_->admit(stream);
      return prepare(Target{stream, state.capture != 0});
    } catch (const ArgumentError& error) {
      throw ArgumentError(fmt::format("{} on rank {}: {}", what, globalRank(), error.what()));
    }
  }();
  check(what);
  try {
    if (launcher_->isNewCapture(state)) attachToGraph(stream, state.capture);
    launcher_->call(stream, state, peers, epoch, work);
  } catch (...) {
    host_.health().abort(std::current_exception());
    throw;
  }
  if (device_->info().isHost) status_->check();
}

void CudaGroup::attachToGraph(devices::Stream stream, std::uint64_t capture) {
  ++graphs_;
  device_->attachToCapture(stream, [self = shared_from_this(), capture]() mutable {
    if (self->nccl_) self->nccl_->verifier().forgetCapture(capture);
    --self->graphs_;
    runtime::Reclaimer::adopt(std::move(self));
  });
}

// A kernel that touched an address out of its reach would end the whole CUDA context.
void CudaGroup::takeBuffer(Target target, std::string_view role, const void* address) {
  const devices::Device::Reach reach = device_->reach(address);
  if (reach == devices::Device::Reach::kDirect ||
      (reach == devices::Device::Reach::kNone &&
       device_->isAllocatedByCapture(address, target.stream))) {
    return api::BufferRegistry::addAt(address, status_, target.isCaptured);
  }
  throw ArgumentError(
      reach == devices::Device::Reach::kByCopy
          ? fmt::format("the {} is not on GPU {}, which this rank uses", role, ordinal_)
          : fmt::format("the {} is in host memory that is not pinned. A rank with host buffers "
                        "joins through CudaCommunicator::onHost.",
                        role));
}

void CudaGroup::takeArray(Target target, const api::DeviceArray& array) {
  for (const std::byte* end : array.ends()) takeBuffer(target, "array", end);
}

void CudaGroup::requireUsable(Target target, const call::Call& call, const KernelPlan& plan,
                              const api::DeviceArray* array) {
  if (plan.custom != nullptr) device_->requireRunnable(plan);
  if (array != nullptr) return takeArray(target, *array);
  if (traitsOf(call.signature.collective).hasOwnCounts) {
    const auto isPositive = [](std::size_t count) { return count > 0; };
    if (std::ranges::any_of(call.counts, isPositive)) takeBuffer(target, "input", call.input);
    if (std::ranges::any_of(call.outputCounts, isPositive))
      takeBuffer(target, "output", call.output);
    return;
  }
  const bool hasOwnPart = (plan.isUneven ? call.counts[rank()] : plan.partBytes) > 0;
  const bool reads =
      plan.hasInput(rank()) && (plan.inputHasParts ? plan.partBytes > 0 : hasOwnPart);
  const bool writes =
      plan.hasOutput(rank()) && (plan.outputHasParts ? plan.partBytes > 0 : hasOwnPart);
  if (reads) takeBuffer(target, "input", call.input);
  if (writes && !(reads && call.output == call.input)) takeBuffer(target, "output", call.output);
}

void CudaGroup::publishSignature(const call::Call& call) {
  const call::Signature::Words words = call.signature.words();
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::atomic_ref(workspace_->control().enqueued[i]).store(words[i], std::memory_order_relaxed);
  }
}

void CudaGroup::runCollectives(std::span<const nccl::PlannedCall> calls) {
  if (nccl_) {
    publishSignature(*calls.back().call);
    return nccl_->runCollectives(calls);
  }
  for (const auto& [call, plan, layout] : calls) {
    publishSignature(*call);
    launcher_->setTable(layout);
    if (plan.isUneven) launcher_->setBounds(call->counts, call->elementSize);
    // The ranks of an alltoallv cannot agree on whether it is large.
    const bool mayBeLarge = plan.slices > 1 || traitsOf(call->signature.collective).hasOwnCounts;
    mayBeLarge && workspace_->lease() != nullptr ? runWithLease(*call, plan)
                                                 : runInSlots(*call, plan, workspace_->onDevice());
  }
}

// If a launch throws, the call never ends for the lease, and so its slots stay taken.
void CudaGroup::runWithLease(const call::Call& call, KernelPlan plan) {
  SlotLease& lease = *workspace_->lease();
  const bool isCaptured = launcher_->capture() != 0;
  workspace_->offerPoolSlots();
  protocol::Addresses at = workspace_->onDevice();
  if (lease.beginCall(isCaptured, at)) launch::Planner(choice_, at).chooseAlgorithm(plan);
  runInSlots(call, plan, at);
  if (!isCaptured) lease.endCall(launcher_->ticket());
}

void CudaGroup::runInSlots(const call::Call& call, const KernelPlan& plan,
                           const protocol::Addresses& at) {
  traitsOf(call.signature.collective).hasOwnCounts ? runAlltoallv(call, plan, at)
                                                   : launcher_->run(plan, at);
}

void CudaGroup::run(std::span<const CollectiveOp> ops, devices::Stream stream) {
  struct Built {
    std::optional<api::DeviceArray> array;
    call::Call call;
  };
  const call::CallBuilder builder = callBuilder();
  std::list<Built> built;
  for (const CollectiveOp& op : ops) {
    if (op.array != nullptr) {
      Built& one = built.emplace_back();
      one.call = builder.buildInPlace(
          op, one.array
                  .emplace(*op.array, builder.accessToArray(op), nameOf(op.collective),
                           globalRank(), workspace_->onDevice())
                  .view());
      continue;
    }
    const call::Call call = builder.build(op);
    if (!op.batch) built.push_back({{}, call});
    for (const Buffer buffer : op.batch.value_or(std::span<const Buffer>()))
      built.push_back({{}, builder.buildInPlace(op, buffer)});
  }
  if (built.empty()) return;
  std::vector<nccl::PlannedCall> calls;
  for (const auto& [array, call] : built)
    calls.push_back({&call, planner_->collective(call, size()),
                     array ? array->layout() : std::span<const Word>()});
  enqueue(nameOf(ops.front().collective), stream, [&](Target target) {
    for (auto planned = calls.begin(); const auto& [array, call] : built)
      requireUsable(target, call, planned++->plan, array ? &*array : nullptr);
    return [&] { runCollectives(calls); };
  });
}

// What `plan` does not move goes as messages. On the proxy path that is everything, and `plan` is a
// barrier. The one after the messages keeps any rank from succeeding if one pair disagrees.
void CudaGroup::runAlltoallv(const call::Call& call, const KernelPlan& plan,
                             const protocol::Addresses& at) {
  std::vector<Word> from;
  std::vector<Word> to;
  launch::boundsOf(call.counts, call.elementSize, from);
  launch::boundsOf(call.outputCounts, call.elementSize, to);
  const bool usesProxy = choice_.usesProxy();
  const std::size_t moved = usesProxy ? 0 : plan.sliceBytes;
  std::vector<CudaSend> sends;
  std::vector<CudaReceive> receives;
  for (int peer = 0; peer < size(); ++peer) {
    if (usesProxy || from[peer] + moved < from[peer + 1])
      sends.push_back(
          {std::span(call.input + from[peer] + moved, call.input + from[peer + 1]), peer});
    if (usesProxy || to[peer] + moved < to[peer + 1])
      receives.push_back(
          {std::span(call.output + to[peer] + moved, call.output + to[peer + 1]), peer});
  }
  from.insert(from.end(), to.begin(), to.end());
  if (!usesProxy) launcher_->setTable(from);
  KernelPlan opening = plan;
  opening.isCounted = !usesProxy;
  launcher_->run(opening, at);
  if (sends.empty() && receives.empty()) return;
  for (const KernelPlan& message :
       planMessages(launch::Planner(choice_, at), rank(), size(), sends, receives))
    launcher_->run(message, at);
  // After a failure, either of these poisons the whole output.
  usesProxy ? launcher_->run(plan)
            : launcher_->runRegardless(launch::Planner::local(plan, nullptr, plan.output, 0));
}

void CudaGroup::sendReceive(std::span<const CudaSend> sends, std::span<const CudaReceive> receives,
                            devices::Stream stream, const api::DeviceArray* array) {
  const std::string_view what = sends.empty()      ? "receive"
                                : receives.empty() ? "send"
                                                   : "sendReceive";
  std::vector<int> peers;
  for (const auto& [data, peer, typeLabel] : sends) {
    call::checkBuffer(what, globalRank(), "message", data);
    peers.push_back(peer);
  }
  for (const auto& [data, peer, typeLabel] : receives) {
    call::checkBuffer(what, globalRank(), "buffer", data);
    peers.push_back(peer);
  }
  const auto prepare = [&](Target target) {
    const auto take = [&](ConstBuffer data, int peer) {
      if (peer < 0 || peer >= size()) {
        throw ArgumentError(
            fmt::format("the peer is {}, but must be from 0 to {}", peer, size() - 1));
      }
      if (array != nullptr) return takeArray(target, *array);
      if (data.bytes() > 0) takeBuffer(target, "buffer", data.data());
    };
    for (const CudaSend& send : sends) take(send.data, send.destination);
    for (const CudaReceive& receive : receives) take(receive.data, receive.source);
    return [&, plans = planMessages(*planner_, rank(), size(), sends, receives)] {
      const std::span layout = array != nullptr ? array->layout() : std::span<const Word>();
      if (nccl_) return nccl_->runMessages(what, plans, layout);
      launcher_->setTable(layout);
      for (const KernelPlan& plan : plans) launcher_->run(plan);
    };
  };
  enqueue(what, stream, prepare, peers);
}

void CudaGroup::allreduceReplicas(std::span<const Buffer> buffers, std::size_t own,
                                  const Reduction& op, devices::Stream stream) {
  call::Call call = callBuilder().allreduceReplicas(buffers, op);
  call.input = call.output = static_cast<std::byte*>(buffers[own].data());
  const int ownDivisor = engines::divisorOfReplicas(call.signature, buffers.size());
  KernelPlan plan =
      planner_->collective(call, static_cast<double>(size() * buffers.size()) / ownDivisor);
  enqueue("allreduce", stream, [&](Target target) {
    requireUsable(target, call, plan);
    return [&, replicas = launch::Replicas(buffers, *device_, *launcher_, workspace_->scratch())] {
      replicas.fold(plan, ownDivisor);
      plan.factor = 1;
      runCollectives(std::array{nccl::PlannedCall{&call, plan, {}}});
      replicas.spreadFrom(plan.output);
    };
  });
}

void CudaGroup::broadcastReplicas(std::span<const Buffer> buffers, std::size_t own, int root,
                                  std::size_t source, devices::Stream stream) {
  const call::Call call = callBuilder().buildInPlace(
      {.collective = Collective::kBroadcast, .root = root}, buffers[own]);
  const KernelPlan plan = planner_->collective(call, size());
  enqueue("broadcast", stream, [&](Target target) {
    if (source >= buffers.size() && root == rank()) {
      throw ArgumentError(fmt::format("the list has no buffer {}", source));
    }
    requireUsable(target, call, plan);
    return [&, replicas = launch::Replicas(buffers, *device_, *launcher_, workspace_->scratch())] {
      if (root == rank()) launcher_->copy(plan.output, buffers[source].data(), plan.partBytes);
      runCollectives(std::array{nccl::PlannedCall{&call, plan, {}}});
      replicas.spreadFrom(plan.output);
    };
  });
}

}  // namespace wigwag::detail::gpu::group
