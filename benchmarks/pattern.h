#pragma once

#include <wigwag/reduction.h>
#include <wigwag/types.h>

#include <cstddef>
#include <map>
#include <vector>

namespace wigwag::bench {

// The values that the ranks send. They depend on rank and position, and are chosen so that their
// reduction is exact in any order: one answer then holds for every algorithm and every peer.
class Pattern {
 public:
  // As a source: the reduction over all ranks.
  static constexpr int kReduced = -1;

  Pattern(DataType type, ReduceOp op, int ranks);

  // Writes `count` of the elements of `source`, a rank or `kReduced`, starting with `position`.
  void write(std::byte* data, std::size_t count, int source, std::size_t position);

  // How many of the elements at `data` are not what `write` would put there.
  std::size_t countWrong(const std::byte* data, std::size_t count, int source,
                         std::size_t position);

  // How often a buffer can be reduced in place while its floats stay finite and normal.
  std::size_t safeRepeats() const;

 private:
  const std::vector<std::byte>& periodOf(int source);
  bool isCloseEnough(const std::byte* actual, const std::byte* expected) const;

  DataType type_;
  ReduceOp op_;
  int ranks_;
  std::map<int, std::vector<std::byte>> periods_;
};

}  // namespace wigwag::bench
