#pragma once

#include <cstddef>
#include <vector>

#include "benchmarks/contender.h"
#include "benchmarks/pattern.h"

namespace wigwag::bench {

// One collective at one size, as one rank sees it: the arguments, where the input and the output
// lie in one block of memory, what goes in, and what must come out.
class Workload {
 public:
  // Fills in the counts of `call`. As in nccl-tests, `bytes` is the size of the larger buffer. It
  // is rounded down to whole elements and equal parts, but not to nothing.
  Workload(Call call, std::size_t bytes, int rank, int ranks);

  const Call& call() const { return call_; }

  // The size after rounding, which is the same on all ranks.
  std::size_t count() const { return count_; }
  std::size_t bytes() const { return count_ * sizeOf(call_.type); }

  // What turns bytes a second into nccl-tests' bus bandwidth.
  double busFactor() const;

  std::size_t blockBytes() const { return blockBytes_; }
  std::size_t inputOffset() const { return inputOffset_; }
  std::size_t outputOffset() const { return outputOffset_; }

  // How many calls a block is good for before its input must be written again.
  std::size_t safeRepeats() const;

  // Each `variant` has other values, so that the result of an earlier call does not pass.
  void writeInput(std::byte* block, std::size_t variant);

  // Makes every element of the output wrong. It goes before `writeInput`, as they may overlap.
  void poisonOutput(std::byte* block) const;

  // The wrong elements of the output after one call, and the changed ones of a separate input.
  std::size_t countWrong(const std::byte* block, std::size_t variant);

 private:
  // A stretch of the output: `count` elements from `position` in the input of `source`.
  struct Piece {
    int source;
    std::size_t position;
    std::size_t count;
  };

  void describeWhole();
  void describeAlltoall();
  // These return where this rank's part starts in the larger buffer.
  std::size_t describeGather();
  std::size_t describeScatter();

  Call call_;
  int rank_;
  int ranks_;
  std::size_t count_;
  Pattern pattern_;
  std::vector<Piece> pieces_;
  std::size_t inputOffset_ = 0;
  std::size_t outputOffset_ = 0;
  std::size_t blockBytes_ = 0;
};

}  // namespace wigwag::bench
