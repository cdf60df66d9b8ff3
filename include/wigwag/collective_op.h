#pragma once

#include <wigwag/array.h>
#include <wigwag/buffer.h>
#include <wigwag/reduction.h>

#include <cstdint>
#include <optional>
#include <span>

namespace wigwag {

/// The collectives. A form with counts, such as `allgatherv`, has the value of its even form.
/// `alltoallv` has its own, because there each rank passes different counts.
enum class Collective : std::uint8_t {
  kAllreduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllgather,
  kGather,
  kScatter,
  kAlltoall,
  kAlltoallv,
  kBarrier,
};

/// One collective call as a value, for frameworks and bindings that choose the collective at run
/// time. `Communicator::run` and `CudaCommunicator::run` take it, and their named methods are short
/// forms of it. It borrows everything but its reduction. For a call in place, `input` is `output`,
/// or this rank's part of it.
struct CollectiveOp {
  Collective collective = Collective::kBarrier;
  ConstBuffer input{};
  Buffer output{};

  /// The elements in each rank's part, if the parts are not even. For `kAlltoallv`, what this rank
  /// sends to each rank.
  std::optional<Counts> counts{};
  /// For `kAlltoallv`, what this rank receives from each rank.
  Counts outputCounts{};

  int root = 0;           ///< ignored by a collective that has none
  Reduction reduction{};  ///< ignored by a collective that only moves data

  /// If set, this strided array is both the input and the output of an allreduce or a broadcast.
  const ArrayDescriptor* array = nullptr;
  /// If set, an allreduce reduces each of these buffers in place, and ignores `input` and `output`.
  std::optional<std::span<const Buffer>> batch{};
};

}  // namespace wigwag
