#pragma once

#include <wigwag/shared_buffer.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "benchmarks/device.h"
#include "benchmarks/settings.h"
#include "benchmarks/workload.h"

namespace wigwag::bench {

// How one contender did at one size. Times are seconds a call, on the slowest rank.
struct Score {
  double time = 0;  // the median over the rounds of a round's mean
  double p50 = 0;
  double p99 = 0;
  std::size_t callsPerRound = 0;
  std::optional<std::uint64_t> wrong;  // elements, over all ranks; empty when unchecked
};

// The contenders' turns at one workload, on the same buffers unless Wigwag's are to be shared.
class Trial {
 public:
  Trial(Communicator& world, Device& device, Workload& workload, const Settings& settings);

  // A collective. The contenders must have prepared the workload's call.
  std::vector<Score> run(std::span<Contender* const> contenders);

 private:
  void useMemoryOf(const Contender& contender);
  std::uint64_t countWrong(Contender& contender, std::size_t variant);
  std::size_t chooseCallsPerRound(Contender& contender);
  double timeCalls(Contender& contender, std::size_t calls, std::vector<double>* eachCall);
  Batch nextBatch(std::size_t calls);

  Communicator& world_;
  Device& device_;
  Workload& workload_;
  const Settings& settings_;

  // Cold buffers are many blocks, used in turn. Otherwise there is one.
  std::size_t blocks_ = 1;
  std::size_t stride_ = 0;
  std::byte* ordinary_ = nullptr;
  SharedBuffer shared_;
  std::byte* memory_ = nullptr;  // one of those two
  std::size_t nextBlock_ = 0;
  std::size_t repeatsLeft_ = 0;  // the calls that each block can still take
};

}  // namespace wigwag::bench
