#pragma once

// What wigwag-bench times: Wigwag itself, or a peer that it loads as a plug-in. A plug-in needs
// this header and Wigwag's public ones, and links to nothing of Wigwag's.

#include <wigwag/communicator.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace wigwag::bench {

enum class Collective : std::uint8_t {
  kAllreduce,
  kBroadcast,
  kReduce,
  kAllgather,
  kAllgatherv,
  kReduceScatter,
  kGather,
  kScatter,
  kAlltoall,
  kAlltoallv,
  kBarrier,
  kSendrecv,  // every rank sends to the next and receives from the previous
};

constexpr bool reduces(Collective collective) {
  return collective == Collective::kAllreduce || collective == Collective::kReduce ||
         collective == Collective::kReduceScatter;
}

constexpr bool hasRoot(Collective collective) {
  return collective == Collective::kBroadcast || collective == Collective::kReduce ||
         collective == Collective::kGather || collective == Collective::kScatter;
}

// One rank's arguments to a collective, but for the addresses of its buffers.
struct Call {
  Collective collective = Collective::kAllreduce;
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  bool inPlace = false;  // the smaller buffer is this rank's part of the larger one

  // Elements. A buffer that only the root uses has none on the other ranks.
  std::size_t inputCount = 0;
  std::size_t outputCount = 0;

  // For each rank, in the uneven collectives.
  std::vector<std::size_t> inputCounts;
  std::vector<std::size_t> outputCounts;
};

// All ranks make the same calls on their contenders, in the same order.
class Contender {
 public:
  virtual ~Contender() = default;

  // One word, for the head of a column.
  virtual std::string name() const = 0;
  virtual std::string version() const = 0;

  // Sets up for `call`, outside the timing. Returns why it cannot run it, or else an empty string.
  virtual std::string prepare(const Call& call) = 0;

  // Makes the prepared call once.
  virtual void run(void* input, void* output) = 0;

  // Its own barrier, so that nothing of another contender's is in flight when the clock starts.
  virtual void barrier() = 0;
};

struct Job {
  int rank = 0;
  int size = 1;
  Communicator::Exchange exchange;  // an allgather, for set-up
  void* stream = nullptr;           // the cudaStream_t of the calls on GPU buffers
};

}  // namespace wigwag::bench

// A plug-in's entry point. The caller owns the result. Throws if the peer cannot serve this job.
extern "C" WIGWAG_API wigwag::bench::Contender* wigwagBenchPeer(const wigwag::bench::Job& job);
