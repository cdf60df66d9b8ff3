// The public collectives. Each has its arguments checked into a Call, and runs or queues that.

#include <wigwag/communicator.h>

#include "communicator/call.h"
#include "communicator/call_queue.h"
#include "communicator/group.h"

namespace wigwag {
namespace {

detail::CallMaker make(const Communicator& communicator) {
  return detail::Group::of(communicator).callMaker();
}

void run(const Communicator& communicator, const detail::Call& call) {
  detail::Group::of(communicator).calls().run(call);
}

Request submit(const Communicator& communicator, const detail::Call& call) {
  return Request(detail::Group::of(communicator).calls().submit(call));
}

}  // namespace

void Communicator::allreduce(Buffer data, const Reduction& op) {
  run(*this, make(*this).allreduce(data, data, op));
}

Request Communicator::allreduceAsync(Buffer data, const Reduction& op) {
  return submit(*this, make(*this).allreduce(data, data, op));
}

void Communicator::allreduce(ConstBuffer input, Buffer output, const Reduction& op) {
  run(*this, make(*this).allreduce(input, output, op));
}

Request Communicator::allreduceAsync(ConstBuffer input, Buffer output, const Reduction& op) {
  return submit(*this, make(*this).allreduce(input, output, op));
}

void Communicator::allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) {
  run(*this, make(*this).allreduceReplicas(replicas, op));
}

Request Communicator::allreduceReplicasAsync(std::span<const Buffer> replicas,
                                             const Reduction& op) {
  return submit(*this, make(*this).allreduceReplicas(replicas, op));
}

void Communicator::allreduceBatch(std::span<const Buffer> batch, const Reduction& op) {
  run(*this, make(*this).allreduceBatch(batch, op));
}

Request Communicator::allreduceBatchAsync(std::span<const Buffer> batch, const Reduction& op) {
  return submit(*this, make(*this).allreduceBatch(batch, op));
}

void Communicator::reduce(Buffer data, int root, const Reduction& op) {
  run(*this, make(*this).reduce(data, data, root, op));
}

Request Communicator::reduceAsync(Buffer data, int root, const Reduction& op) {
  return submit(*this, make(*this).reduce(data, data, root, op));
}

void Communicator::reduce(ConstBuffer input, Buffer output, int root, const Reduction& op) {
  run(*this, make(*this).reduce(input, output, root, op));
}

Request Communicator::reduceAsync(ConstBuffer input, Buffer output, int root, const Reduction& op) {
  return submit(*this, make(*this).reduce(input, output, root, op));
}

void Communicator::reduceScatter(ConstBuffer input, Buffer output, const Reduction& op) {
  run(*this, make(*this).reduceScatter(input, nullptr, output, op));
}

Request Communicator::reduceScatterAsync(ConstBuffer input, Buffer output, const Reduction& op) {
  return submit(*this, make(*this).reduceScatter(input, nullptr, output, op));
}

void Communicator::reduceScatterv(ConstBuffer input, Counts counts, Buffer output,
                                  const Reduction& op) {
  run(*this, make(*this).reduceScatter(input, &counts, output, op));
}

Request Communicator::reduceScattervAsync(ConstBuffer input, Counts counts, Buffer output,
                                          const Reduction& op) {
  return submit(*this, make(*this).reduceScatter(input, &counts, output, op));
}

void Communicator::broadcast(Buffer data, int root) {
  run(*this, make(*this).broadcast(data, data, root));
}

Request Communicator::broadcastAsync(Buffer data, int root) {
  return submit(*this, make(*this).broadcast(data, data, root));
}

void Communicator::broadcast(ConstBuffer input, Buffer output, int root) {
  run(*this, make(*this).broadcast(input, output, root));
}

Request Communicator::broadcastAsync(ConstBuffer input, Buffer output, int root) {
  return submit(*this, make(*this).broadcast(input, output, root));
}

void Communicator::allgather(Buffer data) { run(*this, make(*this).allgather(data)); }

Request Communicator::allgatherAsync(Buffer data) {
  return submit(*this, make(*this).allgather(data));
}

void Communicator::allgather(ConstBuffer input, Buffer output) {
  run(*this, make(*this).allgather(input, output, nullptr));
}

Request Communicator::allgatherAsync(ConstBuffer input, Buffer output) {
  return submit(*this, make(*this).allgather(input, output, nullptr));
}

void Communicator::allgatherv(ConstBuffer input, Buffer output, Counts counts) {
  run(*this, make(*this).allgather(input, output, &counts));
}

Request Communicator::allgathervAsync(ConstBuffer input, Buffer output, Counts counts) {
  return submit(*this, make(*this).allgather(input, output, &counts));
}

void Communicator::gather(ConstBuffer input, Buffer output, int root) {
  run(*this, make(*this).gather(input, output, nullptr, root));
}

Request Communicator::gatherAsync(ConstBuffer input, Buffer output, int root) {
  return submit(*this, make(*this).gather(input, output, nullptr, root));
}

void Communicator::gatherv(ConstBuffer input, Buffer output, Counts counts, int root) {
  run(*this, make(*this).gather(input, output, &counts, root));
}

Request Communicator::gathervAsync(ConstBuffer input, Buffer output, Counts counts, int root) {
  return submit(*this, make(*this).gather(input, output, &counts, root));
}

void Communicator::scatter(ConstBuffer input, Buffer output, int root) {
  run(*this, make(*this).scatter(input, nullptr, output, root));
}

Request Communicator::scatterAsync(ConstBuffer input, Buffer output, int root) {
  return submit(*this, make(*this).scatter(input, nullptr, output, root));
}

void Communicator::scatterv(ConstBuffer input, Counts counts, Buffer output, int root) {
  run(*this, make(*this).scatter(input, &counts, output, root));
}

Request Communicator::scattervAsync(ConstBuffer input, Counts counts, Buffer output, int root) {
  return submit(*this, make(*this).scatter(input, &counts, output, root));
}

void Communicator::alltoall(ConstBuffer input, Buffer output) {
  run(*this, make(*this).alltoall(input, output));
}

Request Communicator::alltoallAsync(ConstBuffer input, Buffer output) {
  return submit(*this, make(*this).alltoall(input, output));
}

void Communicator::alltoallv(ConstBuffer input, Counts inputCounts, Buffer output,
                             Counts outputCounts) {
  run(*this, make(*this).alltoallv(input, inputCounts, output, outputCounts));
}

Request Communicator::alltoallvAsync(ConstBuffer input, Counts inputCounts, Buffer output,
                                     Counts outputCounts) {
  return submit(*this, make(*this).alltoallv(input, inputCounts, output, outputCounts));
}

void Communicator::barrier() { run(*this, make(*this).barrier()); }

Request Communicator::barrierAsync() { return submit(*this, make(*this).barrier()); }

}  // namespace wigwag
