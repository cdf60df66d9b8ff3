#include <fmt/core.h>
#include <wigwag/cuda/communicator.h>

#include <algorithm>
#include <utility>

#include "gloo_cuda/devices/cuda_device.h"
#include "gloo_cuda/devices/host_device.h"
#include "gloo_cuda/group/cuda_group.h"
#include "gloo_cuda/runtime/platform.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag {
namespace {

namespace devices = detail::gpu::devices;
namespace runtime = detail::gpu::runtime;
using enum Collective;
using detail::Access;
using detail::gpu::group::CudaGroup;

// The set-up reports the lack of a GPU, to all ranks.
int currentDeviceIfAny() { return cudaDeviceCount() > 0 ? runtime::currentDevice() : -1; }

std::unique_ptr<devices::Device> makeCurrentDevice() {
  return devices::makeCudaDevice(runtime::currentDevice());
}

// 0 if its stream is in none.
unsigned long long captureOf(const detail::CudaPointerBase& buffer) {
  const CudaDeviceGuard onDevice(buffer.getDeviceID());
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  runtime::require(cudaStreamGetCaptureInfo(buffer.getStream(), &status, &id), "query a stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

}  // namespace

CudaCommunicator::CudaCommunicator(Communicator& world)
    : CudaCommunicator(CudaGroup::form(world, makeCurrentDevice, currentDeviceIfAny())) {}

CudaCommunicator::CudaCommunicator(Communicator& world, const CudaFailureDomain& domain)
    : CudaCommunicator(CudaGroup::form(world, makeCurrentDevice, currentDeviceIfAny(), &domain)) {}

CudaCommunicator CudaCommunicator::onHost(Communicator& world) {
  return CudaGroup::form(world, [] { return std::make_unique<devices::HostDevice>(); }, -1);
}

CudaCommunicator::CudaCommunicator(std::shared_ptr<CudaGroup> group) noexcept
    : group_(std::move(group)) {}

CudaCommunicator::CudaCommunicator(CudaCommunicator&&) noexcept = default;

CudaCommunicator& CudaCommunicator::operator=(CudaCommunicator&& other) noexcept {
  CudaCommunicator taken(std::move(other));
  std::swap(group_, taken.group_);
  return *this;
}

CudaCommunicator::~CudaCommunicator() {
  if (!group_) return;
  if (group_->isInherited()) {
    // Its threads and mappings stayed with the parent, so it can only be left alone.
    static_cast<void>(std::make_unique<std::shared_ptr<CudaGroup>>(std::move(group_)).release());
    return;
  }
  group_->drain();
  group_.reset();
  runtime::Reclaimer::sweep();
}

int CudaCommunicator::rank() const { return CudaGroup::of(*this).rank(); }
int CudaCommunicator::size() const { return CudaGroup::of(*this).size(); }
int CudaCommunicator::getDeviceID() const { return CudaGroup::of(*this).ordinal(); }

void CudaCommunicator::run(const CollectiveOp& op, cudaStream_t stream) {
  CudaGroup::of(*this).run({&op, 1}, stream);
}

void CudaCommunicator::runTogether(std::span<const CollectiveOp> ops, cudaStream_t stream) {
  CudaGroup::of(*this).run(ops, stream);
}

void CudaCommunicator::allreduce(Buffer data, cudaStream_t stream, const Reduction& op) {
  run({.collective = kAllreduce, .input = data, .output = data, .reduction = op}, stream);
}

void CudaCommunicator::allreduce(ConstBuffer input, Buffer output, cudaStream_t stream,
                                 const Reduction& op) {
  run({.collective = kAllreduce, .input = input, .output = output, .reduction = op}, stream);
}

void CudaCommunicator::allreduceArray(const ArrayDescriptor& data, cudaStream_t stream,
                                      const Reduction& op) {
  run({.collective = kAllreduce, .reduction = op, .array = &data}, stream);
}

void CudaCommunicator::reduce(Buffer data, int root, cudaStream_t stream, const Reduction& op) {
  run({.collective = kReduce, .input = data, .output = data, .root = root, .reduction = op},
      stream);
}

void CudaCommunicator::reduce(ConstBuffer input, Buffer output, int root, cudaStream_t stream,
                              const Reduction& op) {
  run({.collective = kReduce, .input = input, .output = output, .root = root, .reduction = op},
      stream);
}

void CudaCommunicator::reduceScatter(ConstBuffer input, Buffer output, cudaStream_t stream,
                                     const Reduction& op) {
  run({.collective = kReduceScatter, .input = input, .output = output, .reduction = op}, stream);
}

void CudaCommunicator::reduceScatterv(ConstBuffer input, Counts counts, Buffer output,
                                      cudaStream_t stream, const Reduction& op) {
  run({.collective = kReduceScatter,
       .input = input,
       .output = output,
       .counts = counts,
       .reduction = op},
      stream);
}

void CudaCommunicator::broadcast(Buffer data, int root, cudaStream_t stream) {
  run({.collective = kBroadcast, .input = data, .output = data, .root = root}, stream);
}

void CudaCommunicator::broadcast(ConstBuffer input, Buffer output, int root, cudaStream_t stream) {
  run({.collective = kBroadcast, .input = input, .output = output, .root = root}, stream);
}

void CudaCommunicator::broadcastArray(const ArrayDescriptor& data, int root, cudaStream_t stream) {
  run({.collective = kBroadcast, .root = root, .array = &data}, stream);
}

void CudaCommunicator::allgather(ConstBuffer input, Buffer output, cudaStream_t stream) {
  run({.collective = kAllgather, .input = input, .output = output}, stream);
}

void CudaCommunicator::allgatherv(ConstBuffer input, Buffer output, Counts counts,
                                  cudaStream_t stream) {
  run({.collective = kAllgather, .input = input, .output = output, .counts = counts}, stream);
}

void CudaCommunicator::gather(ConstBuffer input, Buffer output, int root, cudaStream_t stream) {
  run({.collective = kGather, .input = input, .output = output, .root = root}, stream);
}

void CudaCommunicator::gatherv(ConstBuffer input, Buffer output, Counts counts, int root,
                               cudaStream_t stream) {
  run({.collective = kGather, .input = input, .output = output, .counts = counts, .root = root},
      stream);
}

void CudaCommunicator::scatter(ConstBuffer input, Buffer output, int root, cudaStream_t stream) {
  run({.collective = kScatter, .input = input, .output = output, .root = root}, stream);
}

void CudaCommunicator::scatterv(ConstBuffer input, Counts counts, Buffer output, int root,
                                cudaStream_t stream) {
  run({.collective = kScatter, .input = input, .output = output, .counts = counts, .root = root},
      stream);
}

void CudaCommunicator::alltoall(ConstBuffer input, Buffer output, cudaStream_t stream) {
  run({.collective = kAlltoall, .input = input, .output = output}, stream);
}

void CudaCommunicator::alltoallv(ConstBuffer input, Counts inputCounts, Buffer output,
                                 Counts outputCounts, cudaStream_t stream) {
  run({.collective = kAlltoallv,
       .input = input,
       .output = output,
       .counts = inputCounts,
       .outputCounts = outputCounts},
      stream);
}

void CudaCommunicator::barrier(cudaStream_t stream) { run({.collective = kBarrier}, stream); }

void CudaCommunicator::allgather(Buffer data, cudaStream_t stream) {
  allgather(CudaGroup::of(*this).callBuilder().ownPartOf(data), data, stream);
}

void CudaCommunicator::send(ConstBuffer data, int destination, cudaStream_t stream) {
  const CudaSend message{data, destination};
  sendReceive({&message, 1}, {}, stream);
}

void CudaCommunicator::receive(Buffer data, int source, cudaStream_t stream) {
  const CudaReceive message{data, source};
  sendReceive({}, {&message, 1}, stream);
}

void CudaCommunicator::sendReceive(std::span<const CudaSend> sends,
                                   std::span<const CudaReceive> receives, cudaStream_t stream) {
  CudaGroup::of(*this).sendReceive(sends, receives, stream);
}

void CudaCommunicator::sendArray(const ConstArrayDescriptor& data, int destination,
                                 cudaStream_t stream) {
  CudaGroup& group = CudaGroup::of(*this);
  const auto array = group.describe(data, Access::kRead, "send");
  const CudaSend message{array.view(), destination};
  group.sendReceive({&message, 1}, {}, stream, &array);
}

void CudaCommunicator::receiveArray(const ArrayDescriptor& data, int source, cudaStream_t stream) {
  CudaGroup& group = CudaGroup::of(*this);
  const auto array = group.describe(data, Access::kWrite, "receive");
  const CudaReceive message{array.view(), source};
  group.sendReceive({}, {&message, 1}, stream, &array);
}

void CudaCommunicator::abort(std::string_view reason) noexcept {
  if (group_ && !group_->isInherited()) group_->abort(reason);
}

void CudaCommunicator::check() const { CudaGroup::of(*this).check("check"); }

bool CudaCommunicator::usesNccl() const { return CudaGroup::of(*this).pathChoice().usesNccl(); }

bool CudaCommunicator::isTimeSliced() const {
  return CudaGroup::of(*this).pathChoice().isTimeSliced;
}

std::uint64_t CudaCommunicator::ticket() const { return CudaGroup::of(*this).launcher().ticket(); }

void CudaCommunicator::await(std::uint64_t ticket, cudaStream_t stream) {
  const auto& launcher = CudaGroup::of(*this).launcher();
  if (ticket > launcher.ticket()) throw ArgumentError("await: no such ticket has been given out");
  if (launcher.admit(stream).capture != 0) throw ArgumentError("await cannot be captured");
  launcher.await(ticket, stream);
}

bool CudaCommunicator::isIdle() const { return CudaGroup::of(*this).isIdle(); }

const std::uint64_t* CudaCommunicator::failureFlag() const {
  return CudaGroup::of(*this).failureFlag();
}

void CudaCommunicator::setTimeout(std::chrono::milliseconds timeout) {
  CudaGroup::of(*this).setTimeout(timeout);
}

void CudaCommunicator::track(detail::CudaPointerBase& buffer) {
  buffer.uses().add(group_->status(), /*isCaptured=*/false);
  buffer.markEnqueued();
}

void CudaCommunicator::allreduceList(const List& list, const Reduction& op) {
  runOnList("allreduce", list, [&](std::size_t own, cudaStream_t stream) {
    group_->allreduceReplicas(list.views, own, op, stream);
  });
}

void CudaCommunicator::broadcastList(const List& list, int root, std::size_t source) {
  runOnList("broadcast", list, [&](std::size_t own, cudaStream_t stream) {
    group_->broadcastReplicas(list.views, own, root, source, stream);
  });
}

// The work goes on the stream of the first buffer on this rank's GPU. It waits for the other
// buffers' streams, and they for it.
void CudaCommunicator::runOnList(std::string_view what, const List& list,
                                 const std::function<void(std::size_t, cudaStream_t)>& run) {
  const auto own =
      std::ranges::find(list.owners, getDeviceID(), &detail::CudaPointerBase::getDeviceID);
  if (own == list.owners.end()) {
    throw ArgumentError(fmt::format("{} on rank {}: the list has no buffer on this rank's GPU {}",
                                    what, group_->globalRank(), getDeviceID()));
  }
  detail::CudaPointerBase& lead = **own;
  for (const detail::CudaPointerBase* other : list.owners) {
    if (captureOf(*other) == captureOf(lead)) continue;
    throw ArgumentError(fmt::format(
        "{} on rank {}: to be captured, all of the list's streams must be in one capture", what,
        group_->globalRank()));
  }
  for (detail::CudaPointerBase* other : list.owners) {
    if (other != &lead) lead.follow(*other);
  }
  run(static_cast<std::size_t>(own - list.owners.begin()), lead.getStream());
  for (detail::CudaPointerBase* other : list.owners) {
    if (other != &lead) other->follow(lead);
    track(*other);
  }
}

}  // namespace wigwag
