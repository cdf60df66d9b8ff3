// The calls on contiguous buffers.

#include <algorithm>
#include <cstdint>
#include <optional>

#include "c_api/handle.h"
#include "core/collective.h"

namespace c = wigwag::detail::c;

namespace {

using wigwag::Counts;
using wigwag::detail::BufferShape;
using enum wigwag::Collective;

// The elements of a C call's buffers: one `count`, or lists with a count for each rank's part.
struct Sizes {
  size_t count = 0;
  std::optional<const size_t*> counts{};
  std::optional<const size_t*> outputCounts{};  // if they differ from the input's
};

// A total that overflows stays too large, so that the call refuses it.
size_t totalOf(size_t count, const std::optional<Counts>& counts, int ranks) {
  size_t total = 0;
  if (!counts) return __builtin_mul_overflow(count, ranks, &total) ? SIZE_MAX : total;
  for (const size_t part : *counts) total += std::min(part, SIZE_MAX - total);
  return total;
}

// C passes no buffer's length, so each one is derived from the collective's traits.
WigwagStatus runCollective(WigwagComm* comm, wigwag::Collective collective, const void* input,
                           void* output, const Sizes& sizes, WigwagType type, int root = 0,
                           WigwagOp op = kWigwagSum) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    const auto listOf = [&](std::optional<const size_t*> counts) -> std::optional<Counts> {
      if (!counts) return std::nullopt;
      return Counts(&c::required(*counts, "list of counts"), static_cast<size_t>(group.size()));
    };
    const std::optional<Counts> counts = listOf(sizes.counts);
    const std::optional<Counts> outputCounts = listOf(sizes.outputCounts);

    const wigwag::detail::CollectiveTraits traits = wigwag::detail::traitsOf(collective);
    const bool hasParts = traits.gathers() || traits.scatters() || traits.exchanges();
    const auto lengthOf = [&](BufferShape shape, const std::optional<Counts>& parts) {
      if (shape == BufferShape::kOwnPart) return parts ? (*parts)[group.rank()] : sizes.count;
      return hasParts ? totalOf(sizes.count, parts, group.size()) : sizes.count;
    };
    group.run({.collective = collective,
               .input = {input, lengthOf(traits.input, counts), c::typeOf(type)},
               .output = {output, lengthOf(traits.output, outputCounts ? outputCounts : counts),
                          c::typeOf(type)},
               .counts = counts,
               .outputCounts = outputCounts.value_or(Counts()),
               .root = root,
               .reduction = c::reductionOf(op)},
              stream...);
  });
}

}  // namespace

WigwagStatus wigwagAllreduce(WigwagComm* comm, const void* input, void* output, size_t count,
                             WigwagType type, WigwagOp op) {
  return runCollective(comm, kAllreduce, input, output, {count}, type, /*root=*/0, op);
}

WigwagStatus wigwagReduce(WigwagComm* comm, const void* input, void* output, size_t count,
                          WigwagType type, WigwagOp op, int root) {
  return runCollective(comm, kReduce, input, output, {count}, type, root, op);
}

WigwagStatus wigwagReduceScatter(WigwagComm* comm, const void* input, void* output, size_t count,
                                 WigwagType type, WigwagOp op) {
  return runCollective(comm, kReduceScatter, input, output, {count}, type, /*root=*/0, op);
}

WigwagStatus wigwagReduceScatterv(WigwagComm* comm, const void* input, void* output,
                                  const size_t* counts, WigwagType type, WigwagOp op) {
  return runCollective(comm, kReduceScatter, input, output, {.counts = counts}, type, /*root=*/0,
                       op);
}

WigwagStatus wigwagBroadcast(WigwagComm* comm, void* data, size_t count, WigwagType type,
                             int root) {
  return runCollective(comm, kBroadcast, data, data, {count}, type, root);
}

WigwagStatus wigwagAllgather(WigwagComm* comm, const void* input, void* output, size_t count,
                             WigwagType type) {
  return runCollective(comm, kAllgather, input, output, {count}, type);
}

WigwagStatus wigwagAllgatherv(WigwagComm* comm, const void* input, void* output,
                              const size_t* counts, WigwagType type) {
  return runCollective(comm, kAllgather, input, output, {.counts = counts}, type);
}

WigwagStatus wigwagGather(WigwagComm* comm, const void* input, void* output, size_t count,
                          WigwagType type, int root) {
  return runCollective(comm, kGather, input, output, {count}, type, root);
}

WigwagStatus wigwagGatherv(WigwagComm* comm, const void* input, void* output, const size_t* counts,
                           WigwagType type, int root) {
  return runCollective(comm, kGather, input, output, {.counts = counts}, type, root);
}

WigwagStatus wigwagScatter(WigwagComm* comm, const void* input, void* output, size_t count,
                           WigwagType type, int root) {
  return runCollective(comm, kScatter, input, output, {count}, type, root);
}

WigwagStatus wigwagScatterv(WigwagComm* comm, const void* input, void* output, const size_t* counts,
                            WigwagType type, int root) {
  return runCollective(comm, kScatter, input, output, {.counts = counts}, type, root);
}

WigwagStatus wigwagAlltoall(WigwagComm* comm, const void* input, void* output, size_t count,
                            WigwagType type) {
  return runCollective(comm, kAlltoall, input, output, {count}, type);
}

WigwagStatus wigwagAlltoallv(WigwagComm* comm, const void* input, void* output,
                             const size_t* inputCounts, const size_t* outputCounts,
                             WigwagType type) {
  return runCollective(comm, kAlltoallv, input, output,
                       {.counts = inputCounts, .outputCounts = outputCounts}, type);
}

WigwagStatus wigwagBarrier(WigwagComm* comm) {
  return runCollective(comm, kBarrier, nullptr, nullptr, {}, kWigwagUInt8);
}

WigwagStatus wigwagSend(WigwagComm* comm, const void* data, size_t count, WigwagType type,
                        int destination, int64_t tag) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    group.send(wigwag::ConstBuffer(data, count, c::typeOf(type)), destination,
               c::tagOrStream(tag, stream...));
  });
}

WigwagStatus wigwagReceive(WigwagComm* comm, void* data, size_t count, WigwagType type, int source,
                           int64_t tag, WigwagReceived* received) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    const auto last = c::tagOrStream(tag, stream...);
    const wigwag::Buffer buffer(data, count, c::typeOf(type));
    c::reportReceive([&] { return group.receive(buffer, source, last); }, {source, count},
                     received);
  });
}
