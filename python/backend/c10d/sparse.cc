#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>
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
  backend.allgatherForSparse(all.split_with_sizes(lengths), entries, timeout);
  return all;
}

// What each rank says of its call before any entries move. It has one size for all tensors, so
// that the ranks can always compare it.
struct SparseHeader {
  static constexpr std::int64_t kMostDimensions = 64;

  // What the ranks must agree on.
  std::string describe() const {
    return c10::str("the shape ", c10::IntArrayRef(shape.data(), dimensions), " with ",
                    sparseDimensions, " sparse dimensions, ", static_cast<at::ScalarType>(dtype),
                    " and ", isAverage != 0 ? "AVG" : "SUM");
  }

  std::int64_t length;
  std::int64_t isAverage;
  std::int64_t dtype;
  std::int64_t sparseDimensions;
  std::int64_t dimensions;
  std::array<std::int64_t, kMostDimensions> shape{};
};

// The number of entries that each rank holds. Throws on all ranks if their calls differ.
std::vector<std::int64_t> gatherLengths(Backend& backend, const at::Tensor& tensor, bool isAverage,
                                        std::chrono::milliseconds timeout) {
  using Words = std::array<std::int64_t, sizeof(SparseHeader) / sizeof(std::int64_t)>;
  WIGWAG_REQUIRE(tensor.dim() <= SparseHeader::kMostDimensions, "a sparse tensor may have ",
                 SparseHeader::kMostDimensions, " dimensions, but has ", tensor.dim());
  SparseHeader mine{tensor._nnz(), isAverage, static_cast<std::int64_t>(tensor.scalar_type()),
                    tensor.sparse_dim(), tensor.dim()};
  std::ranges::copy(tensor.sizes(), mine.shape.begin());
  const auto myWords = std::bit_cast<Words>(mine);
  const std::vector<std::int64_t> oneEach(backend.getSize(), 1);
  const at::Tensor all =
      gatherEntries(backend, at::tensor(c10::IntArrayRef(myWords)).unsqueeze(0), oneEach, timeout);

  std::vector<std::int64_t> lengths;
  for (int rank = 0; rank < backend.getSize(); ++rank) {
    Words words{};
    std::copy_n(all[rank].const_data_ptr<std::int64_t>(), words.size(), words.begin());
    const auto theirs = std::bit_cast<SparseHeader>(words);
    if (!std::equal(words.begin() + 1, words.end(), myWords.begin() + 1)) {
      const GroupIdentity identity = backend.identity();
      throw MismatchError(
          c10::str("sparse allreduce on rank ", identity.globalRankOf(backend.getRank()), ": rank ",
                   identity.globalRankOf(rank), " passed ", theirs.describe(), "; this rank ",
                   mine.describe()),
          {rank});
    }
    lengths.push_back(theirs.length);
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
  const std::vector<std::int64_t> lengths = gatherLengths(*this, mine, average, options.timeout);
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
