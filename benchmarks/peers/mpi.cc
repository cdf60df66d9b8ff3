// MPI as a peer of wigwag-bench. It is compiled once for each family of MPI.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <exception>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include "benchmarks/contender.h"

namespace wigwag::bench {
namespace {

MPI_Datatype mpiTypeOf(DataType type) {
  switch (type) {
    case DataType::kInt8:
      return MPI_INT8_T;
    case DataType::kInt16:
      return MPI_INT16_T;
    case DataType::kInt32:
      return MPI_INT32_T;
    case DataType::kInt64:
      return MPI_INT64_T;
    case DataType::kUInt32:
      return MPI_UINT32_T;
    case DataType::kUInt64:
      return MPI_UINT64_T;
    case DataType::kFloat32:
      return MPI_FLOAT;
    case DataType::kFloat64:
      return MPI_DOUBLE;
    case DataType::kComplex64:
      return MPI_C_FLOAT_COMPLEX;
    case DataType::kComplex128:
      return MPI_C_DOUBLE_COMPLEX;
    default:  // also for the types that MPI can move but not reduce
      return sizeOf(type) == 1 ? MPI_UINT8_T : MPI_UINT16_T;
  }
}

bool canReduce(DataType type) {
  return type != DataType::kBool && type != DataType::kFloat8E4M3 &&
         type != DataType::kFloat8E5M2 && type != DataType::kFloat16 && type != DataType::kBFloat16;
}

MPI_Op mpiOpOf(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return MPI_SUM;
    case ReduceOp::kProduct:
      return MPI_PROD;
    case ReduceOp::kMin:
      return MPI_MIN;
    case ReduceOp::kMax:
      return MPI_MAX;
    case ReduceOp::kBitAnd:
      return MPI_BAND;
    case ReduceOp::kBitOr:
      return MPI_BOR;
    case ReduceOp::kBitXor:
      return MPI_BXOR;
    default:
      return MPI_OP_NULL;
  }
}

struct Parts {
  Parts() = default;
  explicit Parts(const std::vector<std::size_t>& sizes)
      : counts(sizes.begin(), sizes.end()), starts(sizes.size()) {
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
  }

  std::vector<int> counts;
  std::vector<int> starts;
};

// MPI's default error handler ends the job, so no call's status needs checking.
class Mpi final : public Contender {
 public:
  explicit Mpi(const Job& job) {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    if (rank_ != job.rank || size_ != job.size) {
      throw std::runtime_error("--peer mpi: " + version() + " sees " + std::to_string(size_) +
                               " of the " + std::to_string(job.size) +
                               " ranks. Use its own mpirun, or a plug-in built for this one.");
    }
  }
  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;

  ~Mpi() override {
    if (std::uncaught_exceptions() == 0) MPI_Finalize();  // it would wait for a rank that failed
  }

  std::string name() const override { return "mpi"; }

  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    const std::string whole = text.data();
    std::istringstream words(whole.substr(0, whole.find_first_of(",\n")));
    std::string version;
    for (std::string word; words >> word;) {
      if (word != "Version:") version += (version.empty() ? "" : " ") + word;
    }
    return version;
  }

  std::string prepare(const Call& call) override {
    if (reduces(call.collective) && !canReduce(call.type)) return "it cannot reduce this type";
    if (reduces(call.collective) && mpiOpOf(call.op) == MPI_OP_NULL)
      return "it lacks this operation";
    if (call.collective == Collective::kReduceScatter && call.inPlace) {
      return "in place, it leaves the result elsewhere; compare with --out-of-place";
    }
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION < 50000000
    if (call.collective == Collective::kReduce && call.inPlace && call.root != 0) {
      return "MPICH before 5 can crash in place at a root other than 0";
    }
#endif
    if (std::max(call.inputCount, call.outputCount) > INT_MAX) return "its counts are ints";
    call_ = call;
    type_ = mpiTypeOf(call.type);
    op_ = mpiOpOf(call.op);
    inputParts_ = Parts(call.inputCounts);
    outputParts_ = Parts(call.outputCounts);
    return {};
  }

  void run(void* input, void* output) override {
    const int inputCount = static_cast<int>(call_.inputCount);
    const int outputCount = static_cast<int>(call_.outputCount);
    const int root = call_.root;
    const bool inPlace = call_.inPlace && (!hasRoot(call_.collective) || rank_ == root);
    const void* source = inPlace ? MPI_IN_PLACE : input;
    MPI_Comm world = MPI_COMM_WORLD;

    switch (call_.collective) {
      case Collective::kAllreduce:
        MPI_Allreduce(source, output, outputCount, type_, op_, world);
        break;
      case Collective::kBroadcast:
        // MPI has only the form in place, so a root that wants a copy makes it.
        MPI_Bcast(rank_ == root ? input : output, outputCount, type_, root, world);
        if (rank_ == root && !inPlace) {
          std::copy_n(static_cast<const std::byte*>(input), call_.outputCount * sizeOf(call_.type),
                      static_cast<std::byte*>(output));
        }
        break;
      case Collective::kReduce:
        MPI_Reduce(source, output, inputCount, type_, op_, root, world);
        break;
      case Collective::kAllgather:
        MPI_Allgather(source, inputCount, type_, output, inputCount, type_, world);
        break;
      case Collective::kAllgatherv:
        MPI_Allgatherv(source, inputCount, type_, output, outputParts_.counts.data(),
                       outputParts_.starts.data(), type_, world);
        break;
      case Collective::kReduceScatter:
        MPI_Reduce_scatter_block(input, output, outputCount, type_, op_, world);
        break;
      case Collective::kGather:
        MPI_Gather(source, inputCount, type_, output, inputCount, type_, root, world);
        break;
      case Collective::kScatter:
        MPI_Scatter(input, outputCount, type_, inPlace ? MPI_IN_PLACE : output, outputCount, type_,
                    root, world);
        break;
      case Collective::kAlltoall:
        MPI_Alltoall(input, inputCount / size_, type_, output, outputCount / size_, type_, world);
        break;
      case Collective::kAlltoallv:
        MPI_Alltoallv(input, inputParts_.counts.data(), inputParts_.starts.data(), type_, output,
                      outputParts_.counts.data(), outputParts_.starts.data(), type_, world);
        break;
      case Collective::kBarrier:
        barrier();
        break;
      case Collective::kSendrecv:
        MPI_Sendrecv(input, inputCount, type_, (rank_ + 1) % size_, 0, output, outputCount, type_,
                     (rank_ + size_ - 1) % size_, 0, world, MPI_STATUS_IGNORE);
        break;
    }
  }

  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

 private:
  int rank_ = 0;
  int size_ = 0;
  Call call_;
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
  MPI_Op op_ = MPI_OP_NULL;
  Parts inputParts_;
  Parts outputParts_;
};

}  // namespace
}  // namespace wigwag::bench

wigwag::bench::Contender* wigwagBenchPeer(const wigwag::bench::Job& job) {
  return new wigwag::bench::Mpi(job);
}
