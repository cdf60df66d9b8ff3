// The calls on contiguous buffers.

#include <algorithm>
#include <cstdint>

#include "c_api/handle.h"

namespace c = wigwag::detail::c;

namespace {

using wigwag::Counts;

template <class Void>
wigwag::BasicBuffer<Void> bufferOf(Void* data, size_t count, WigwagType type) {
  return {data, count, c::typeOf(type)};
}

// The counts of a buffer with a part for each rank. One that overflows stays too large, so the call
// refuses it.

size_t wholeOf(size_t count, int ranks) {
  size_t whole = 0;
  return __builtin_mul_overflow(count, ranks, &whole) ? SIZE_MAX : whole;
}

size_t wholeOf(Counts counts) {
  size_t whole = 0;
  for (const size_t count : counts) whole += std::min(count, SIZE_MAX - whole);
  return whole;
}

Counts countsOf(const size_t* counts, int ranks) {
  return {&c::required(counts, "list of counts"), static_cast<size_t>(ranks)};
}

}  // namespace

WigwagStatus wigwagAllreduce(WigwagComm* comm, const void* input, void* output, size_t count,
                             WigwagType type, WigwagOp op) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.allreduce(bufferOf(input, count, type), bufferOf(output, count, type), stream...,
                    c::reductionOf(op));
  });
}

WigwagStatus wigwagReduce(WigwagComm* comm, const void* input, void* output, size_t count,
                          WigwagType type, WigwagOp op, int root) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.reduce(bufferOf(input, count, type), bufferOf(output, count, type), root, stream...,
                 c::reductionOf(op));
  });
}

WigwagStatus wigwagReduceScatter(WigwagComm* comm, const void* input, void* output, size_t count,
                                 WigwagType type, WigwagOp op) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.reduceScatter(bufferOf(input, wholeOf(count, group.size()), type),
                        bufferOf(output, count, type), stream..., c::reductionOf(op));
  });
}

WigwagStatus wigwagReduceScatterv(WigwagComm* comm, const void* input, void* output,
                                  const size_t* counts, WigwagType type, WigwagOp op) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const Counts parts = countsOf(counts, group.size());
    group.reduceScatterv(bufferOf(input, wholeOf(parts), type), parts,
                         bufferOf(output, parts[group.rank()], type), stream...,
                         c::reductionOf(op));
  });
}

WigwagStatus wigwagBroadcast(WigwagComm* comm, void* data, size_t count, WigwagType type,
                             int root) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.broadcast(bufferOf(data, count, type), root, stream...);
  });
}

WigwagStatus wigwagAllgather(WigwagComm* comm, const void* input, void* output, size_t count,
                             WigwagType type) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.allgather(bufferOf(input, count, type),
                    bufferOf(output, wholeOf(count, group.size()), type), stream...);
  });
}

WigwagStatus wigwagAllgatherv(WigwagComm* comm, const void* input, void* output,
                              const size_t* counts, WigwagType type) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const Counts parts = countsOf(counts, group.size());
    group.allgatherv(bufferOf(input, parts[group.rank()], type),
                     bufferOf(output, wholeOf(parts), type), parts, stream...);
  });
}

WigwagStatus wigwagGather(WigwagComm* comm, const void* input, void* output, size_t count,
                          WigwagType type, int root) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.gather(bufferOf(input, count, type), bufferOf(output, wholeOf(count, group.size()), type),
                 root, stream...);
  });
}

WigwagStatus wigwagGatherv(WigwagComm* comm, const void* input, void* output, const size_t* counts,
                           WigwagType type, int root) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const Counts parts = countsOf(counts, group.size());
    group.gatherv(bufferOf(input, parts[group.rank()], type),
                  bufferOf(output, wholeOf(parts), type), parts, root, stream...);
  });
}

WigwagStatus wigwagScatter(WigwagComm* comm, const void* input, void* output, size_t count,
                           WigwagType type, int root) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.scatter(bufferOf(input, wholeOf(count, group.size()), type),
                  bufferOf(output, count, type), root, stream...);
  });
}

WigwagStatus wigwagScatterv(WigwagComm* comm, const void* input, void* output, const size_t* counts,
                            WigwagType type, int root) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const Counts parts = countsOf(counts, group.size());
    group.scatterv(bufferOf(input, wholeOf(parts), type), parts,
                   bufferOf(output, parts[group.rank()], type), root, stream...);
  });
}

WigwagStatus wigwagAlltoall(WigwagComm* comm, const void* input, void* output, size_t count,
                            WigwagType type) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const size_t whole = wholeOf(count, group.size());
    group.alltoall(bufferOf(input, whole, type), bufferOf(output, whole, type), stream...);
  });
}

WigwagStatus wigwagAlltoallv(WigwagComm* comm, const void* input, void* output,
                             const size_t* inputCounts, const size_t* outputCounts,
                             WigwagType type) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const Counts given = countsOf(inputCounts, group.size());
    const Counts taken = countsOf(outputCounts, group.size());
    group.alltoallv(bufferOf(input, wholeOf(given), type), given,
                    bufferOf(output, wholeOf(taken), type), taken, stream...);
  });
}

WigwagStatus wigwagBarrier(WigwagComm* comm) {
  return c::on(comm, [](auto& group, auto... stream) { group.barrier(stream...); });
}

WigwagStatus wigwagSend(WigwagComm* comm, const void* data, size_t count, WigwagType type,
                        int destination, int64_t tag) {
  return c::on(comm, [&](auto& group, auto... stream) {
    group.send(bufferOf(data, count, type), destination, c::tagOrStream(tag, stream...));
  });
}

WigwagStatus wigwagReceive(WigwagComm* comm, void* data, size_t count, WigwagType type, int source,
                           int64_t tag, WigwagReceived* received) {
  return c::on(comm, [&](auto& group, auto... stream) {
    const auto last = c::tagOrStream(tag, stream...);
    c::reportReceive([&] { return group.receive(bufferOf(data, count, type), source, last); },
                     {source, count}, received);
  });
}
