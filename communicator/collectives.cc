// The public collectives. Each named method is a short form of `run` or `runAsync`.

#include <wigwag/communicator.h>

#include "communicator/call/call.h"
#include "communicator/group.h"
#include "communicator/progress/call_queue.h"

namespace wigwag {
namespace {

using detail::communicator::Group;
using enum Collective;

// Checks `op` and hands it to `start`, together with the array that the call may borrow.
template <class Start>
auto withCall(const Group& group, const CollectiveOp& op, Start start) {
  const detail::call::CallBuilder builder = group.callBuilder();
  if (op.array == nullptr) return start(builder.build(op));
  const detail::StridedArray array(*op.array, builder.accessToArray(op),
                                   detail::nameOf(op.collective), group.roster().globalRank());
  detail::call::Call call = builder.buildInPlace(op, array.asBuffer());
  if (!array.isContiguous()) call.array = &array;
  return start(call);
}

}  // namespace

void Communicator::run(const CollectiveOp& op) {
  const Group& group = Group::of(*this);
  withCall(group, op, [&](const detail::call::Call& call) { group.calls().run(call); });
}

void Communicator::runForSetUp(const CollectiveOp& op) {
  const Group& group = Group::of(*this);
  withCall(group, op, [&](detail::call::Call call) {
    detail::call::Signature shown = call.signature;
    shown.form = detail::call::Form::kSetUp;
    call.presented = &shown;
    group.health().expectSetUpCall();
    group.calls().run(call);
  });
}

Request Communicator::runAsync(const CollectiveOp& op) {
  const Group& group = Group::of(*this);
  return Request(withCall(
      group, op, [&](const detail::call::Call& call) { return group.calls().submit(call); }));
}

void Communicator::allreduce(Buffer data, const Reduction& op) {
  run({.collective = kAllreduce, .input = data, .output = data, .reduction = op});
}

Request Communicator::allreduceAsync(Buffer data, const Reduction& op) {
  return runAsync({.collective = kAllreduce, .input = data, .output = data, .reduction = op});
}

void Communicator::allreduce(ConstBuffer input, Buffer output, const Reduction& op) {
  run({.collective = kAllreduce, .input = input, .output = output, .reduction = op});
}

Request Communicator::allreduceAsync(ConstBuffer input, Buffer output, const Reduction& op) {
  return runAsync({.collective = kAllreduce, .input = input, .output = output, .reduction = op});
}

void Communicator::allreduceBatch(std::span<const Buffer> batch, const Reduction& op) {
  run({.collective = kAllreduce, .reduction = op, .batch = batch});
}

Request Communicator::allreduceBatchAsync(std::span<const Buffer> batch, const Reduction& op) {
  return runAsync({.collective = kAllreduce, .reduction = op, .batch = batch});
}

void Communicator::allreduceArray(const ArrayDescriptor& data, const Reduction& op) {
  run({.collective = kAllreduce, .reduction = op, .array = &data});
}

Request Communicator::allreduceArrayAsync(const ArrayDescriptor& data, const Reduction& op) {
  return runAsync({.collective = kAllreduce, .reduction = op, .array = &data});
}

void Communicator::reduce(Buffer data, int root, const Reduction& op) {
  run({.collective = kReduce, .input = data, .output = data, .root = root, .reduction = op});
}

Request Communicator::reduceAsync(Buffer data, int root, const Reduction& op) {
  return runAsync(
      {.collective = kReduce, .input = data, .output = data, .root = root, .reduction = op});
}

void Communicator::reduce(ConstBuffer input, Buffer output, int root, const Reduction& op) {
  run({.collective = kReduce, .input = input, .output = output, .root = root, .reduction = op});
}

Request Communicator::reduceAsync(ConstBuffer input, Buffer output, int root, const Reduction& op) {
  return runAsync(
      {.collective = kReduce, .input = input, .output = output, .root = root, .reduction = op});
}

void Communicator::reduceScatter(ConstBuffer input, Buffer output, const Reduction& op) {
  run({.collective = kReduceScatter, .input = input, .output = output, .reduction = op});
}

Request Communicator::reduceScatterAsync(ConstBuffer input, Buffer output, const Reduction& op) {
  return runAsync(
      {.collective = kReduceScatter, .input = input, .output = output, .reduction = op});
}

void Communicator::reduceScatterv(ConstBuffer input, Counts counts, Buffer output,
                                  const Reduction& op) {
  run({.collective = kReduceScatter,
       .input = input,
       .output = output,
       .counts = counts,
       .reduction = op});
}

Request Communicator::reduceScattervAsync(ConstBuffer input, Counts counts, Buffer output,
                                          const Reduction& op) {
  return runAsync({.collective = kReduceScatter,
                   .input = input,
                   .output = output,
                   .counts = counts,
                   .reduction = op});
}

void Communicator::broadcast(Buffer data, int root) {
  run({.collective = kBroadcast, .input = data, .output = data, .root = root});
}

Request Communicator::broadcastAsync(Buffer data, int root) {
  return runAsync({.collective = kBroadcast, .input = data, .output = data, .root = root});
}

void Communicator::broadcast(ConstBuffer input, Buffer output, int root) {
  run({.collective = kBroadcast, .input = input, .output = output, .root = root});
}

Request Communicator::broadcastAsync(ConstBuffer input, Buffer output, int root) {
  return runAsync({.collective = kBroadcast, .input = input, .output = output, .root = root});
}

void Communicator::broadcastArray(const ArrayDescriptor& data, int root) {
  run({.collective = kBroadcast, .root = root, .array = &data});
}

Request Communicator::broadcastArrayAsync(const ArrayDescriptor& data, int root) {
  return runAsync({.collective = kBroadcast, .root = root, .array = &data});
}

void Communicator::allgather(ConstBuffer input, Buffer output) {
  run({.collective = kAllgather, .input = input, .output = output});
}

Request Communicator::allgatherAsync(ConstBuffer input, Buffer output) {
  return runAsync({.collective = kAllgather, .input = input, .output = output});
}

void Communicator::allgatherv(ConstBuffer input, Buffer output, Counts counts) {
  run({.collective = kAllgather, .input = input, .output = output, .counts = counts});
}

Request Communicator::allgathervAsync(ConstBuffer input, Buffer output, Counts counts) {
  return runAsync({.collective = kAllgather, .input = input, .output = output, .counts = counts});
}

void Communicator::gather(ConstBuffer input, Buffer output, int root) {
  run({.collective = kGather, .input = input, .output = output, .root = root});
}

Request Communicator::gatherAsync(ConstBuffer input, Buffer output, int root) {
  return runAsync({.collective = kGather, .input = input, .output = output, .root = root});
}

void Communicator::gatherv(ConstBuffer input, Buffer output, Counts counts, int root) {
  run({.collective = kGather, .input = input, .output = output, .counts = counts, .root = root});
}

Request Communicator::gathervAsync(ConstBuffer input, Buffer output, Counts counts, int root) {
  return runAsync(
      {.collective = kGather, .input = input, .output = output, .counts = counts, .root = root});
}

void Communicator::scatter(ConstBuffer input, Buffer output, int root) {
  run({.collective = kScatter, .input = input, .output = output, .root = root});
}

Request Communicator::scatterAsync(ConstBuffer input, Buffer output, int root) {
  return runAsync({.collective = kScatter, .input = input, .output = output, .root = root});
}

void Communicator::scatterv(ConstBuffer input, Counts counts, Buffer output, int root) {
  run({.collective = kScatter, .input = input, .output = output, .counts = counts, .root = root});
}

Request Communicator::scattervAsync(ConstBuffer input, Counts counts, Buffer output, int root) {
  return runAsync(
      {.collective = kScatter, .input = input, .output = output, .counts = counts, .root = root});
}

void Communicator::alltoall(ConstBuffer input, Buffer output) {
  run({.collective = kAlltoall, .input = input, .output = output});
}

Request Communicator::alltoallAsync(ConstBuffer input, Buffer output) {
  return runAsync({.collective = kAlltoall, .input = input, .output = output});
}

void Communicator::alltoallv(ConstBuffer input, Counts inputCounts, Buffer output,
                             Counts outputCounts) {
  run({.collective = kAlltoallv,
       .input = input,
       .output = output,
       .counts = inputCounts,
       .outputCounts = outputCounts});
}

Request Communicator::alltoallvAsync(ConstBuffer input, Counts inputCounts, Buffer output,
                                     Counts outputCounts) {
  return runAsync({.collective = kAlltoallv,
                   .input = input,
                   .output = output,
                   .counts = inputCounts,
                   .outputCounts = outputCounts});
}

void Communicator::barrier() { run({.collective = kBarrier}); }

Request Communicator::barrierAsync() { return runAsync({.collective = kBarrier}); }

void Communicator::allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) {
  const Group& group = Group::of(*this);
  group.calls().run(group.callBuilder().allreduceReplicas(replicas, op));
}

Request Communicator::allreduceReplicasAsync(std::span<const Buffer> replicas,
                                             const Reduction& op) {
  const Group& group = Group::of(*this);
  return Request(group.calls().submit(group.callBuilder().allreduceReplicas(replicas, op)));
}

void Communicator::allgather(Buffer data) {
  allgather(Group::of(*this).callBuilder().ownPartOf(data), data);
}

Request Communicator::allgatherAsync(Buffer data) {
  return allgatherAsync(Group::of(*this).callBuilder().ownPartOf(data), data);
}

}  // namespace wigwag
