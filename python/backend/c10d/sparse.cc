#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <utility>

#include "python/backend/c10d/backend.h"
#include "python/backend/c10d/work.h"
#include "python/backend/common.h"

namespace wigwag::python {
namespace {

// Each rank's `entries`, one rank after the other along the first dimension.
at::Tensor gatherEntries(Backend& backend, const at::Tensor& entries, at::IntArrayRef lengths,
                         std::chrono::milliseconds timeout) {
  std::vector<std::int64_t> shape = entries.sizes().vec();
  shape.front() = c10::sum_integers(lengths);
  at::Tensor all = at::empty(shape, entries.options());
  backend.allgatherUnrecorded(all.split_with_sizes(lengths), entries, timeout);
  return all;
}

// The number of entries that each rank holds. Throws on all ranks if their shapes differ.
std::vector<std::int64_t> gatherLengths(Backend& backend, const at::Tensor& tensor,
                                        std::chrono::milliseconds timeout) {
  std::vector<std::int64_t> mine{tensor._nnz(), tensor.sparse_dim()};
  mine.insert(mine.end(), tensor.sizes().begin(), tensor.sizes().end());
  const std::vector<std::int64_t> oneEach(backend.getSize(), 1);
  const at::Tensor all = gatherEntries(backend, at::tensor(mine).unsqueeze(0), oneEach, timeout);

  std::vector<std::int64_t> lengths;
  for (int rank = 0; rank < backend.getSize(); ++rank) {
    const c10::IntArrayRef theirs(all[rank].const_data_ptr<std::int64_t>(), mine.size());
    if (theirs.slice(1) != c10::IntArrayRef(mine).slice(1)) {
      const GroupIdentity identity = backend.identity();
      throw MismatchError(
          c10::str("sparse allreduce on rank ", identity.globalRankOf(backend.getRank()), ": rank ",
                   identity.globalRankOf(rank), " passed the shape ", theirs.slice(2), " with ",
                   theirs[1], " sparse dimensions, this rank ", tensor.sizes(), " with ",
                   tensor.sparse_dim()),
          {rank});
    }
    lengths.push_back(theirs.front());
  }
  return lengths;
}

}  // namespace

// Every rank gathers all entries and adds up those with equal indices. The size of the result must
// be known on the host, so the call blocks even if it is asynchronous.
WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  WIGWAG_REQUIRE(tensors.size() == 1, "expected one tensor, but got ", tensors.size());
  const at::Tensor& tensor = tensors.front();
  if (!tensor.is_sparse()) return allreduce(tensors, options);
  const bool average = options.reduceOp.op_ == c10d::ReduceOp::AVG;
  WIGWAG_REQUIRE(options.reduceOp.op_ == c10d::ReduceOp::SUM || average,
                 "sparse tensors can be reduced only with SUM or AVG");
  WIGWAG_REQUIRE(!average || tensor.is_floating_point() || tensor.is_complex(),
                 "the average of sparse tensors needs a floating-point dtype");

  const RecordedCall recorded =
      record({"all_reduce", tensors, tensors}, /*isMessage=*/false, sequence_ + 1);
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  const at::Tensor mine = tensor.coalesce();
  const std::vector<std::int64_t> lengths = gatherLengths(*this, mine, options.timeout);
  const at::Tensor indices =
      gatherEntries(*this, mine._indices().t(), lengths, options.timeout).t();
  const at::Tensor values = gatherEntries(*this, mine._values(), lengths, options.timeout);
  finishCudaCollectives(options.timeout);  // a failed call leaves indices that must not be used
  const at::Tensor sum =
      at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()).coalesce();
  if (average) sum._values().div_(size_);
  tensor.copy_(sum);
  recorded.complete();
  return coalesce(finishedWork(rank_, c10d::OpType::_ALLREDUCE_SPARSE, tensors));
}

}  // namespace wigwag::python
