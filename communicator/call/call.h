#pragma once

// This folder describes one collective call, and has no threads or locks.
//
// `CallBuilder` checks a user's `CollectiveOp` and turns it into a `Call`, which the engines run.
// Its `Signature` is what all ranks must agree on, and `CallHistory` keeps the latest signatures
// for error messages. `Layout` maps chunks to bytes, and an `Address` points into a buffer or an
// array.

#include <wigwag/buffer.h>
#include <wigwag/collective_op.h>
#include <wigwag/reduction.h>

#include <cstddef>
#include <span>

#include "communicator/call/address.h"
#include "communicator/call/signature.h"
#include "core/reduce/reducer.h"

namespace wigwag::detail::call {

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
  reduce::Reducer reducer;

  // For an allreduce of several buffers: a batch, by the signature's form, or else replicas.
  std::span<const Buffer> buffers;
  const Reduction* reduction = nullptr;

  // If the call is one step of a larger one: the signature that the ranks compare and report.
  const Signature* presented = nullptr;
  // If not 0, the caller has entered that larger call under this number, and times and finishes it.
  std::uint64_t enteredAs = 0;

  ConstAddress inputAt(std::size_t offset) const { return {input, array, offset}; }
  Address outputAt(std::size_t offset) const { return {output, array, offset}; }
  const Signature& shownSignature() const { return presented != nullptr ? *presented : signature; }
};

// Checks the arguments of one rank's calls against the table of collectives. Throws ArgumentError.
class CallBuilder {
 public:
  // The errors give `globalRank`.
  CallBuilder(int rank, int size, int globalRank) noexcept
      : rank_(rank), size_(size), globalRank_(globalRank) {}

  // The call borrows from `op`. Its array is the caller's to resolve, with the next two.
  Call build(const CollectiveOp& op) const;

  Access accessToArray(const CollectiveOp& op) const;
  // With `data` as the input and the output.
  Call buildInPlace(const CollectiveOp& op, Buffer data) const;

  Call allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) const;

  // This rank's part of the one buffer of an allgather.
  ConstBuffer ownPartOf(Buffer whole) const;

 private:
  Call build(const CollectiveOp& op, const ConstBuffer& input, const Buffer& output) const;
  template <std::size_t kIndex>
  Call buildAs(const CollectiveOp& op, const ConstBuffer& input, const Buffer& output) const;
  Call buildBatch(const CollectiveOp& op) const;

  int rank_;
  int size_;
  int globalRank_;
};

// Throws ArgumentError if `buffer` cannot be real memory. `where` begins the message.
void checkBuffer(std::string_view where, int rank, std::string_view role, ConstBuffer buffer);

}  // namespace wigwag::detail::call
