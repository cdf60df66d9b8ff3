#pragma once

#include <wigwag/buffer.h>
#include <wigwag/reduction.h>

#include <cstddef>
#include <span>

#include "communicator/address.h"
#include "communicator/signature.h"
#include "core/reducer.h"

namespace wigwag::detail {

// One collective, with its arguments checked. It borrows its counts, lists, array and reduction.
//
// `signature.count` is the elements in the whole of the larger buffer, or 0 for alltoallv. A buffer
// that this rank does not have is null.
struct Call {
  Signature signature;
  std::size_t elementSize = 1;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  const StridedArray* array = nullptr;  // if set, it stands for both of those
  Counts counts;                        // uneven parts; for alltoallv, those of the input
  Counts outputCounts;                  // alltoallv
  Reducer reducer;

  // For an allreduce of several buffers: a batch, by the signature's form, or else replicas.
  std::span<const Buffer> buffers;
  const Reduction* reduction = nullptr;

  // If the call is one piece of a larger one: the signature that the ranks compare and report.
  const Signature* presented = nullptr;

  ConstAddress inputAt(std::size_t offset) const { return {input, array, offset}; }
  Address outputAt(std::size_t offset) const { return {output, array, offset}; }
  const Signature& shownSignature() const { return presented != nullptr ? *presented : signature; }
};

// Makes the calls of one rank. Throws ArgumentError. Null `counts` mean even parts.
class CallMaker {
 public:
  CallMaker(int rank, int size) noexcept : rank_(rank), size_(size) {}

  Call allreduce(ConstBuffer input, Buffer output, const Reduction& op) const;
  Call allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) const;
  Call allreduceBatch(std::span<const Buffer> batch, const Reduction& op) const;
  Call reduce(ConstBuffer input, Buffer output, int root, const Reduction& op) const;
  Call reduceScatter(ConstBuffer input, const Counts* counts, Buffer output,
                     const Reduction& op) const;
  Call broadcast(ConstBuffer input, Buffer output, int root) const;
  Call allgather(Buffer data) const;
  Call allgather(ConstBuffer input, Buffer output, const Counts* counts) const;
  Call gather(ConstBuffer input, Buffer output, const Counts* counts, int root) const;
  Call scatter(ConstBuffer input, const Counts* counts, Buffer output, int root) const;
  Call alltoall(ConstBuffer input, Buffer output) const;
  Call alltoallv(ConstBuffer input, Counts inputCounts, Buffer output, Counts outputCounts) const;
  Call barrier() const { return {}; }

 private:
  int rank_;
  int size_;
};

// Throws ArgumentError if `buffer` cannot be real memory. `where` begins the message.
void checkBuffer(std::string_view where, int rank, std::string_view role, ConstBuffer buffer);

}  // namespace wigwag::detail
