// What each collective and message of c10d::Backend means in the library's terms.

#include <wigwag/communicator.h>

#include <algorithm>
#include <utility>

#include "core/call_labels.h"
#include "core/collective.h"
#include "python/backend/c10d/backend.h"
#include "python/backend/c10d/work.h"
#include "python/backend/common.h"
#include "python/backend/cuda/cuda_failures.h"

namespace wigwag::python {
namespace {

using c10d::OpType;

template <class T>
const T& only(const std::vector<T>& list) {
  WIGWAG_REQUIRE(list.size() == 1, "expected a list of one, but got ", list.size(), " elements");
  return list.front();
}

const Backend::Tensors& oneForEachRank(const Backend::Tensors& tensors, int size) {
  WIGWAG_REQUIRE(std::ssize(tensors) == size, "expected one tensor for each of the ", size,
                 " ranks, but got ", tensors.size());
  return tensors;
}

void checkPairs(const Backend::Tensors& outputs, const Backend::Tensors& inputs) {
  WIGWAG_REQUIRE(!inputs.empty() && outputs.size() == inputs.size(),
                 "expected one or more inputs and as many outputs, but got ", inputs.size(),
                 " and ", outputs.size());
}

// The library would take any two dtypes that travel as bytes for the same.
void checkSameDtype(const at::Tensor& output, const at::Tensor& input) {
  WIGWAG_REQUIRE(output.dtype() == input.dtype(), "the input is ", input.dtype(),
                 ", but the output is ", output.dtype());
}

void checkAllLike(at::TensorList parts, const at::Tensor& model) {
  for (const at::Tensor& part : parts) {
    checkSameDtype(part, model);
    WIGWAG_REQUIRE(part.numel() == model.numel(), "each tensor of the list must have ",
                   model.numel(), " elements, but one has ", part.numel());
  }
}

Reduction reductionOf(const c10d::ReduceOp& op, const at::Tensor& tensor) {
  WIGWAG_REQUIRE(dataTypeOf(tensor.scalar_type()) != DataType::kOpaque, "wigwag can move ",
                 tensor.dtype(), " tensors, but cannot reduce them");
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return ReduceOp::kSum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::kAverage;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::kProduct;
    case c10d::ReduceOp::MIN:
      return ReduceOp::kMin;
    case c10d::ReduceOp::MAX:
      return ReduceOp::kMax;
    case c10d::ReduceOp::BAND:
      return ReduceOp::kBitAnd;
    case c10d::ReduceOp::BOR:
      return ReduceOp::kBitOr;
    case c10d::ReduceOp::BXOR:
      return ReduceOp::kBitXor;
    default:
      break;
  }
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  WIGWAG_REQUIRE(op.op_ == c10d::ReduceOp::PREMUL_SUM && factor != nullptr,
                 "expected a ReduceOp, with a factor if it is PREMUL_SUM");
  return Reduction::premultipliedSum(factor->tensor_factor.defined()
                                         ? factor->tensor_factor.item<double>()
                                         : factor->double_factor);
}

// Splits count indices of the first dimension, or rows. No splits stand for equal ones.
std::vector<std::size_t> countsOfSplits(const at::Tensor& tensor,
                                        const std::vector<std::int64_t>& splits, int size) {
  const std::int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (splits.empty()) {
    WIGWAG_REQUIRE(rows % size == 0, rows, " rows do not divide among ", size, " ranks");
    std::vector<std::size_t> equal(size, countOf(tensor) / size);
    return equal;
  }
  WIGWAG_REQUIRE(std::ssize(splits) == size && std::ranges::min(splits) >= 0 &&
                     c10::sum_integers(splits) == rows,
                 "expected ", size, " split sizes that add up to the tensor's ", rows,
                 " rows, but got ", c10::IntArrayRef(splits));
  const std::size_t perRow = rows == 0 ? 0 : countOf(tensor) / rows;
  std::vector<std::size_t> counts;
  counts.reserve(size);
  for (const std::int64_t split : splits) counts.push_back(split * perRow);
  return counts;
}

// Adds a call that reads `inputs` and writes `outputs`. Either is empty if only the root has it.
OwnedCollectiveOp& addCall(TorchOp& operation, Collective collective, at::TensorList outputs,
                           at::TensorList inputs) {
  if (!outputs.empty() && !inputs.empty()) checkSameDtype(outputs.front(), inputs.front());
  OwnedCollectiveOp& op = operation.collectives.emplace_back(collective);
  op.label.type = typeLabelOf(inputs.empty() ? outputs.front() : inputs.front());
  if (!inputs.empty()) op.input = operation.staging.read(inputs);
  if (!outputs.empty()) op.output = operation.staging.write(outputs);
  operation.results.append(outputs.begin(), outputs.end());
  return op;
}

// Adds a call with one buffer, which `stage` makes unless the library takes the tensor as an array.
OwnedCollectiveOp& addCallInPlace(TorchOp& operation, Collective collective,
                                  const at::Tensor& tensor,
                                  Buffer (Staging::*stage)(at::TensorList)) {
  OwnedCollectiveOp& op = operation.collectives.emplace_back(collective);
  op.label.type = typeLabelOf(tensor);
  const bool takesArray = detail::traitsOf(collective).output == detail::BufferShape::kWhole;
  if (takesArray && Staging::canDescribe(tensor)) {
    op.setArray(operation.staging.describe(tensor));
  } else {
    op.input = op.output = (operation.staging.*stage)(tensor);
  }
  operation.results.push_back(tensor);
  return op;
}

// `parts` is a tensor for each rank, or one tensor for all.
void setCountsIfUneven(OwnedCollectiveOp& op, at::TensorList parts) {
  const auto differ = [](const at::Tensor& a, const at::Tensor& b) {
    return a.numel() != b.numel();
  };
  if (std::ranges::adjacent_find(parts, differ) != parts.end()) op.setCounts(countsOf(parts));
}

void addAllgather(TorchOp& operation, at::TensorList outputs, const at::Tensor& input) {
  setCountsIfUneven(addCall(operation, Collective::kAllgather, outputs, input), outputs);
}

void addReduceScatter(TorchOp& operation, const at::Tensor& output, at::TensorList inputs,
                      const c10d::ReduceOp& reduceOp) {
  OwnedCollectiveOp& op = addCall(operation, Collective::kReduceScatter, output, inputs);
  setCountsIfUneven(op, inputs);
  op.reduction = reductionOf(reduceOp, output);
}

TorchOp messageOp(OpType type, const at::Tensor& tensor, int peer, int tag) {
  const bool isSend = type == OpType::SEND;
  TorchOp operation(isSend ? "wigwag:send" : "wigwag:recv", type);
  P2pOp& op = operation.messages.emplace_back(
      P2pOp{isSend, peer, tag, {typeLabelOf(tensor)}, tensor.scalar_type()});
  if (Staging::canDescribe(tensor)) {
    op.array = operation.staging.describe(tensor);
  } else {
    op.stageBuffer(operation.staging, tensor);
  }
  operation.results.push_back(tensor);
  return operation;
}

}  // namespace

// A sharded optimizer has calls for all of its weights in flight at once, each with a copy.
template <class TorchOptions>
TorchOp Backend::makeOp(const char* name, OpType type, const TorchOptions& options) {
  TorchOp operation(name, type, options);
  if (!operation.async || !cuda::isUpdatingWeights || cuda::isCapturingGraph()) return operation;
  if (const auto open = groupIfOpen(); open && open->cuda()) {
    if (const auto stream = open->cuda()->asyncStream()) operation.staging.allocateOn(*stream);
  }
  return operation;
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  TorchOp operation = makeOp("wigwag:broadcast", OpType::BROADCAST, options);
  const at::Tensor& tensor = only(tensors);
  const int root = checkedRank(options.rootRank, "root");
  const auto stage = rank_ == root ? &Staging::read : &Staging::write;
  addCallInPlace(operation, Collective::kBroadcast, tensor, stage).root = root;
  return submit(std::move(operation), {"broadcast", tensors, tensors});
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  if (tensor.is_sparse()) return allreduce_sparse(tensors, options);
  TorchOp operation = makeOp("wigwag:all_reduce", OpType::ALLREDUCE, options);
  addCallInPlace(operation, Collective::kAllreduce, tensor, &Staging::update).reduction =
      reductionOf(options.reduceOp, tensor);
  return submit(std::move(operation), {"all_reduce", tensors, tensors});
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  WIGWAG_REQUIRE(!tensors.empty(), "expected one or more tensors");
  TorchOp operation = makeOp("wigwag:all_reduce_coalesced", OpType::ALLREDUCE_COALESCED, options);
  for (const at::Tensor& tensor : tensors) {
    const Buffer buffer = operation.staging.update(tensor);
    // The buffers of a batch have one type.
    auto op = std::ranges::find(operation.collectives, buffer.type(), [](const CollectiveOp& made) {
      return made.batch->front().type();
    });
    if (op == operation.collectives.end()) {
      op = &operation.collectives.emplace_back(Collective::kAllreduce);
      op->reduction = reductionOf(options.reduceOp, tensor);
    }
    op->addToBatch(buffer);
    operation.results.push_back(tensor);
  }
  return submit(std::move(operation), {"allreduce_coalesced", tensors, tensors});
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  TorchOp operation = makeOp("wigwag:reduce", OpType::REDUCE, options);
  const at::Tensor& tensor = only(tensors);
  const int root = checkedRank(options.rootRank, "root");
  const auto stage = rank_ == root ? &Staging::update : &Staging::read;
  OwnedCollectiveOp& op = addCallInPlace(operation, Collective::kReduce, tensor, stage);
  op.root = root;
  op.reduction = reductionOf(options.reduceOp, tensor);
  return submit(std::move(operation), {"reduce", tensors, tensors});
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  TorchOp operation = makeOp("wigwag:all_gather", OpType::ALLGATHER, options);
  addAllgather(operation, oneForEachRank(only(outputs), size_), only(inputs));
  return submit(std::move(operation), {"all_gather", inputs, outputs.front()});
}

void Backend::allgatherForSparse(at::TensorList outputs, const at::Tensor& input,
                                 std::chrono::milliseconds timeout) {
  TorchOp operation("wigwag:all_gather", OpType::ALLGATHER);
  operation.async = false;
  operation.timeout = timeout;
  addAllgather(operation, outputs, input);
  if (input.is_cpu()) operation.collectives.front().label = detail::kSparseCallLabel;
  submit(std::move(operation), {});
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  TorchOp operation = makeOp("wigwag:all_gather", OpType::_ALLGATHER_BASE, options);
  addCall(operation, Collective::kAllgather, output, input);
  return submit(std::move(operation), {"_all_gather_base", input, output});
}

// `outputs[r][i]` becomes `inputs[i]` of rank r.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  WIGWAG_REQUIRE(std::ssize(outputs) == size_, "expected one list of outputs for each of the ",
                 size_, " ranks, but got ", outputs.size());
  Tensors flat;
  for (const Tensors& ofRank : outputs) {
    checkPairs(ofRank, inputs);
    flat.insert(flat.end(), ofRank.begin(), ofRank.end());
  }
  TorchOp operation = makeOp("wigwag:all_gather_coalesced", OpType::ALLGATHER_COALESCED, options);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Tensors parts;
    for (const Tensors& ofRank : outputs) parts.push_back(ofRank[i]);
    addAllgather(operation, parts, inputs[i]);
  }
  return submit(std::move(operation), {"allgather_coalesced", inputs, flat});
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  checkPairs(outputs, inputs);
  TorchOp operation = makeOp("wigwag:all_gather_coalesced", OpType::COALESCED, options);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    addCall(operation, Collective::kAllgather, outputs[i], inputs[i]);
  }
  return submit(std::move(operation), {"all_gather_into_tensor_coalesced", inputs, outputs});
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  TorchOp operation = makeOp("wigwag:gather", OpType::GATHER, options);
  const int root = checkedRank(options.rootRank, "root");
  at::TensorList parts;
  if (rank_ == root) parts = oneForEachRank(only(outputs), size_);
  checkAllLike(parts, only(inputs));
  addCall(operation, Collective::kGather, parts, only(inputs)).root = root;
  return submit(std::move(operation), {"gather", inputs, parts});
}

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  TorchOp operation = makeOp("wigwag:gather", OpType::GATHER, options);
  const int root = checkedRank(options.rootRank, "root");
  const at::TensorList outputs = rank_ == root ? at::TensorList(output) : at::TensorList();
  addCall(operation, Collective::kGather, outputs, input).root = root;
  return submit(std::move(operation), {"gather", input, outputs});
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  TorchOp operation = makeOp("wigwag:scatter", OpType::SCATTER, options);
  const int root = checkedRank(options.rootRank, "root");
  at::TensorList parts;
  if (rank_ == root) parts = oneForEachRank(only(inputs), size_);
  checkAllLike(parts, only(outputs));
  addCall(operation, Collective::kScatter, only(outputs), parts).root = root;
  return submit(std::move(operation), {"scatter", parts, outputs});
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  TorchOp operation = makeOp("wigwag:reduce_scatter", OpType::REDUCE_SCATTER, options);
  addReduceScatter(operation, only(outputs), oneForEachRank(only(inputs), size_), options.reduceOp);
  return submit(std::move(operation), {"reduce_scatter", inputs.front(), outputs});
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  TorchOp operation = makeOp("wigwag:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, options);
  addReduceScatter(operation, output, input, options.reduceOp);
  return submit(std::move(operation), {"_reduce_scatter_base", input, output});
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  checkPairs(outputs, inputs);
  TorchOp operation = makeOp("wigwag:reduce_scatter_coalesced", OpType::COALESCED, options);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    addReduceScatter(operation, outputs[i], inputs[i], options.reduceOp);
  }
  return submit(std::move(operation), {"reduce_scatter_tensor_coalesced", inputs, outputs});
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& outputSplits,
                               std::vector<int64_t>& inputSplits,
                               const c10d::AllToAllOptions& options) {
  TorchOp operation = makeOp("wigwag:all_to_all", OpType::ALLTOALL_BASE, options);
  // Always the general form: all ranks must make the same call, and others may pass splits where
  // this one does not.
  OwnedCollectiveOp& op = addCall(operation, Collective::kAlltoallv, output, input);
  op.setCounts(countsOfSplits(input, inputSplits, size_));
  op.setOutputCounts(countsOfSplits(output, outputSplits, size_));
  return submit(std::move(operation), {"all_to_all_single", input, output});
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  TorchOp operation = makeOp("wigwag:all_to_all", OpType::ALLTOALL, options);
  OwnedCollectiveOp& op = addCall(operation, Collective::kAlltoallv, oneForEachRank(outputs, size_),
                                  oneForEachRank(inputs, size_));
  op.setCounts(countsOf(inputs));
  op.setOutputCounts(countsOf(outputs));
  return submit(std::move(operation), {"all_to_all", inputs, outputs});
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  finishCudaCollectives(options.timeout);
  TorchOp operation = makeOp("wigwag:barrier", OpType::BARRIER, options);
  operation.collectives.emplace_back(Collective::kBarrier);
  return submit(std::move(operation), {"barrier"});
}

// Any barrier that times out names every absent rank, on every rank that is present.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*waitAllRanks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  barrier(blocking);
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return submitMessage([&] {
    return submit(
        messageOp(OpType::SEND, only(tensors), checkedRank(destination, "destination"), tag),
        {"send " + std::to_string(rank_) + "->" + std::to_string(destination), tensors});
  });
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return submitMessage([&] {
    return submit(messageOp(OpType::RECV, only(tensors), checkedRank(source, "source"), tag),
                  {"recv " + std::to_string(rank_) + "<-" + std::to_string(source), {}, tensors});
  });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return submitMessage([&] {
    return submit(messageOp(OpType::RECVANYSOURCE, only(tensors), kAnySource, tag),
                  {"recv " + std::to_string(rank_) + "<-?", {}, tensors});
  });
}

}  // namespace wigwag::python
