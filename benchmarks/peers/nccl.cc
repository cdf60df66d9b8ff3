// Plain NCCL, as a peer of wigwag-bench on GPU buffers. It is called as nccl-tests calls it, and
// takes its settings from NCCL's own variables.

#include <nccl.h>

#include <cstring>
#include <optional>
#include <stdexcept>
#include <utility>

#include "benchmarks/contender.h"

namespace wigwag::bench {
namespace {

std::optional<ncclDataType_t> ncclTypeOf(DataType type) {
  constexpr std::pair<DataType, ncclDataType_t> kTypes[] = {
      {DataType::kInt8, ncclInt8},       {DataType::kUInt8, ncclUint8},
      {DataType::kInt32, ncclInt32},     {DataType::kInt64, ncclInt64},
      {DataType::kFloat16, ncclFloat16}, {DataType::kBFloat16, ncclBfloat16},
      {DataType::kFloat32, ncclFloat32}, {DataType::kFloat64, ncclFloat64}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return {};
}

std::optional<ncclRedOp_t> ncclOpOf(ReduceOp op) {
  constexpr std::pair<ReduceOp, ncclRedOp_t> kOps[] = {{ReduceOp::kSum, ncclSum},
                                                       {ReduceOp::kProduct, ncclProd},
                                                       {ReduceOp::kMin, ncclMin},
                                                       {ReduceOp::kMax, ncclMax},
                                                       {ReduceOp::kAverage, ncclAvg}};
  for (const auto& [ours, theirs] : kOps) {
    if (ours == op) return theirs;
  }
  return {};
}

class NcclPeer final : public Contender {
 public:
  explicit NcclPeer(const Job& job) : job_(job), stream_(static_cast<cudaStream_t>(job.stream)) {
    ncclUniqueId id{};
    if (job.rank == 0) finish(ncclGetUniqueId(&id));
    std::memcpy(&id, job.exchange({id.internal, sizeof id})[0].data(), sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    finish(ncclCommInitRankConfig(&comm_, job.size, id, job.rank, &config));
  }

  ~NcclPeer() override { ncclCommDestroy(comm_); }

  std::string name() const override { return "nccl"; }

  std::string version() const override {
    int number = 0;
    ncclGetVersion(&number);
    return "NCCL " + std::to_string(number / 10000) + "." + std::to_string(number / 100 % 100) +
           "." + std::to_string(number % 100);
  }

  std::string prepare(const Call& call) override {
    using enum Collective;
    const Collective which = call.collective;
    if (which == kAllgatherv || which == kGather || which == kScatter || which == kAlltoallv ||
        which == kBarrier)
      return "its plug-in has no such call";
    const std::optional<ncclDataType_t> type = ncclTypeOf(call.type);
    const std::optional<ncclRedOp_t> op = ncclOpOf(call.op);
    if (!type || !op) return "it has no such type or operation";
    call_ = call;
    type_ = *type;
    op_ = *op;
    return {};
  }

  void run(void* input, void* output) override {
    const std::size_t count = call_.inputCount;
    if (call_.collective == Collective::kAllreduce) {
      finish(ncclAllReduce(input, output, count, type_, op_, comm_, stream_));
    } else if (call_.collective == Collective::kBroadcast) {
      finish(ncclBroadcast(input, output, call_.outputCount, type_, call_.root, comm_, stream_));
    } else if (call_.collective == Collective::kReduce) {
      finish(ncclReduce(input, output, count, type_, op_, call_.root, comm_, stream_));
    } else if (call_.collective == Collective::kAllgather) {
      finish(ncclAllGather(input, output, count, type_, comm_, stream_));
    } else if (call_.collective == Collective::kReduceScatter) {
      finish(ncclReduceScatter(input, output, call_.outputCount, type_, op_, comm_, stream_));
    } else {
      exchange(static_cast<char*>(input), static_cast<char*>(output));
    }
  }

  void barrier() override { job_.exchange(""); }

 private:
  void exchange(char* input, char* output) {
    const int size = job_.size;
    const bool isRing = call_.collective == Collective::kSendrecv;
    const std::size_t bytes = call_.inputCount * sizeOf(call_.type) / (isRing ? 1 : size);
    ncclGroupStart();
    for (int part = 0; part < (isRing ? 1 : size); ++part) {
      ncclSend(input + part * bytes, bytes, ncclUint8, isRing ? (job_.rank + 1) % size : part,
               comm_, stream_);
      ncclRecv(output + part * bytes, bytes, ncclUint8,
               isRing ? (job_.rank + size - 1) % size : part, comm_, stream_);
    }
    finish(ncclGroupEnd());
  }

  // A call is left in progress only under NCCL_COMM_BLOCKING=0.
  void finish(ncclResult_t result) {
    while (result == ncclInProgress) ncclCommGetAsyncError(comm_, &result);
    if (result != ncclSuccess)
      throw std::runtime_error(std::string("NCCL: ") + ncclGetErrorString(result) + ": " +
                               ncclGetLastError(nullptr));
  }

  const Job job_;
  const cudaStream_t stream_;
  ncclComm_t comm_ = nullptr;
  Call call_;
  ncclDataType_t type_ = ncclFloat32;
  ncclRedOp_t op_ = ncclSum;
};

}  // namespace
}  // namespace wigwag::bench

wigwag::bench::Contender* wigwagBenchPeer(const wigwag::bench::Job& job) {
  return new wigwag::bench::NcclPeer(job);
}
