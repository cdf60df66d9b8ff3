#pragma once

#include <wigwag/wigwag.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "test/support/ranks.h"
#include "test/support/reference.h"

namespace wigwag::test {

// The collective calls of a Communicator. Those that reduce come first.
enum class Call : std::uint8_t {
  kAllreduce,
  kAllreduceReplicas,
  kAllreduceBatch,
  kReduce,
  kReduceScatter,
  kReduceScatterv,
  kBroadcast,
  kAllgather,
  kAllgatherv,
  kGather,
  kGatherv,
  kScatter,
  kScatterv,
  kAlltoall,
  kAlltoallv,
  kBarrier,
};

constexpr bool reduces(Call call) { return call <= Call::kReduceScatterv; }

// Every enumerator up to `last`.
template <class Enum>
std::vector<Enum> allUpTo(Enum last) {
  std::vector<Enum> all;
  for (int i = 0; i <= static_cast<int>(last); ++i) all.push_back(static_cast<Enum>(i));
  return all;
}

// Where the buffers lie. In the last, those of every other rank are in a `SharedBuffer`.
enum class Memory : std::uint8_t { kPrivate, kShared, kMixed };

// One collective call, as all ranks make it.
struct Scenario {
  Call call = Call::kAllreduce;
  std::size_t count = 0;  // of a whole buffer or, where there are parts, of an average part
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Values values = Values::kExact;
  int root = 0;
  bool inPlace = false;  // where the call allows it
  bool async = false;
  bool misaligned = false;  // each buffer of each rank by another number of bytes
  Memory memory = Memory::kPrivate;
  std::uint64_t seed = 1;  // for the values, the uneven parts and the misalignments
};

// A scenario with every rank's input and right output, worked out in one process.
class Case {
 public:
  Case(const Scenario& scenario, int ranks);

  // Makes the call. Fails the test unless the output is right and no other byte has changed: none
  // of the input, of an output that is to be ignored, or of the guards around them.
  void check(Communicator& world) const;

 private:
  void planReduction();
  void planMove();
  std::size_t startOfPart(int rank) const;
  void invoke(Communicator& world, Buffer input, Buffer output) const;
  std::string describe() const;

  Scenario scenario_;
  int ranks_;
  std::size_t elementSize_;
  ReferenceReduction reference_;
  std::vector<std::size_t> parts_;              // for each rank, or for each buffer of a batch
  std::vector<std::vector<std::size_t>> sent_;  // in an alltoall: [from][to]
  std::vector<Bytes> inputs_;
  std::vector<Bytes> outputs_;
};

// The options that bear on a result, for a failure's message.
std::string describe(const Options& options);

// Runs the scenarios back to back on one communicator, once for each placement.
void checkScenarios(std::span<const Scenario> scenarios, int ranks,
                    std::span<const Placement> placements = kPlacements,
                    const Options& options = testOptions());

}  // namespace wigwag::test
