#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "core/wire.h"

namespace wigwag::detail::control {

// A set of ranks, as a bitmap that leaves out its empty words. So both one rank and all of 16,384
// are small.
class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(std::span<const int> ranks);
  RankSet(std::initializer_list<int> ranks) : RankSet(std::span(ranks)) {}

  // Ranks 0 to `size` - 1.
  static RankSet all(int size);

  bool empty() const { return words_.empty(); }
  int size() const;
  bool contains(int rank) const;
  bool includes(const RankSet& other) const;
  // Ascending.
  std::vector<int> ranks() const;

  // Each returns whether the set has grown.
  bool insert(int rank) { return !contains(rank) && merge({rank}); }
  bool merge(const RankSet& other);

  friend RankSet operator|(RankSet one, const RankSet& other) {
    one.merge(other);
    return one;
  }
  friend RankSet operator-(const RankSet& one, const RankSet& other);
  friend RankSet operator&(const RankSet& one, const RankSet& other) { return one - (one - other); }
  friend bool operator==(const RankSet&, const RankSet&) = default;

  void write(WireWriter& writer) const;
  // Throws Error if it holds a rank of `size` or more.
  static RankSet read(WireReader& reader, int size);

 private:
  static constexpr int kBits = 64;

  struct Word {
    int index;
    std::uint64_t bits;  // never 0

    friend bool operator==(const Word&, const Word&) = default;
  };

  std::vector<Word> words_;  // by index
};

}  // namespace wigwag::detail::control
