#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace wigwag::detail::schedule {

// Chunk indices. Both ends of a transfer list them in the same order.
using Chunks = std::span<const int>;

// The ranks that run one algorithm together: all of them, those of a host, or one from each host.
//
// Members are numbered from 0, and the numbers wrap around, so `me() - 1` is always a member. Each
// owns some of the chunks, its part, which may be empty: what it ends with in a reduce-scatter, and
// starts with in an allgather.
class Team {
 public:
  // `self` is the rank whose schedule is being built, and `root` the rank that trees grow from.
  // Neither need join; the root is then the first member.
  Team(int self, int root) : selfRank_(self), rootRank_(root) {}

  void addMember(int rank) {
    me_ = rank == selfRank_ ? size() : me_;
    root_ = rank == rootRank_ ? size() : root_;
    members_.push_back({rank, chunks_.size()});
  }

  // Adds to the part of the member that joined last.
  void addChunk(int chunk) { chunks_.push_back(chunk); }

  int size() const { return static_cast<int>(members_.size()); }
  bool includesMe() const { return me_ >= 0; }
  int me() const { return me_; }
  int root() const { return root_; }

  // For members from -size() to 2 * size() - 1.
  int wrap(int member) const {
    if (member < 0) {
      return member + size();
    }
    return member < size() ? member : member - size();
  }

  int rankOf(int member) const { return members_[wrap(member)].rank; }
  Chunks partOf(int member) const { return partsOf(wrap(member), 1); }
  Chunks allChunks() const { return chunks_; }

  // The parts of `count` members in a row, which must not wrap around.
  Chunks partsOf(int first, int count) const {
    const std::size_t begin = members_[first].firstChunk;
    const std::size_t end =
        first + count < size() ? members_[first + count].firstChunk : chunks_.size();
    return allChunks().subspan(begin, end - begin);
  }

 private:
  struct Member {
    int rank;
    std::size_t firstChunk;
  };

  int selfRank_;
  int rootRank_;
  int me_ = -1;
  int root_ = 0;
  std::vector<Member> members_;
  std::vector<int> chunks_;
};

}  // namespace wigwag::detail::schedule
