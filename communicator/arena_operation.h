#pragma once

#include <cstddef>
#include <vector>

#include "communicator/arena.h"
#include "communicator/layout.h"
#include "communicator/monitor.h"
#include "communicator/operation.h"

namespace wigwag::detail {

// Every collective of a group that lies on one host, as steps through the arena. Each rank waits
// for all in every step, so none can succeed in a call that another made differently. Reductions
// take all ranks' inputs at once, in rank order: they round once, and are always reproducible.
class ArenaOperation final : public Operation {
 public:
  ArenaOperation(Arena arena, Monitor& monitor);

  void start(const Call& call, std::uint64_t sequence) override;
  Progress advance() override;
  void arm(SleepPlan& plan) override;
  void disarm() noexcept override { arena_.disarm(); }
  std::vector<int> awaited() const override { return arena_.awaited(); }
  // A rank that had finished the call would have seen every flag that this one waits for.
  bool mayStillFinish() const override { return false; }
  void cancel() noexcept override {}

 private:
  // A way of using the slots: what to put into this rank's before a step, what to take out of
  // the others' after it, and which part of another rank's slot that reads first.
  struct Pattern {
    void (ArenaOperation::*post)();
    void (ArenaOperation::*collect)();
    Extent (ArenaOperation::*wanted)(int rank) const;
  };

  // The sizes at which one way of working gives way to another.
  struct Limits {
    explicit Limits(const Arena& arena, int size);

    std::size_t step;           // the most of a slot that a step fills
    std::size_t oneShot;        // the largest reduction that takes a single step
    std::size_t costlyOneShot;  // the same, for costly arithmetic
    std::size_t readAhead;      // how much of each rank's slot to fetch as soon as it is published
    std::size_t reclaim;        // the largest outbox to take back ahead of time
  };

  void readAhead();

  // Each rank shows a piece of its own data to all: broadcast, allgather, gather, barrier.
  void startSpread();
  void postSpread();
  void collectSpread();
  Extent spreadBy(int rank) const;
  Extent wantedOfSpread(int rank) const;

  // Each slot is cut into a part for each other rank: scatter, alltoall, reduce_scatter.
  void startExchange(std::size_t longest);
  std::size_t exchangeOffset(int writer, int reader) const;
  void postExchange();
  void collectExchange();
  void collectReduceScatter();
  Extent wantedOfExchange(int rank) const;

  // Alltoallv begins with a step in which the ranks compare counts.
  void postCounts();
  void collectCounts();

  // Allreduce and reduce.
  void startReduction();
  void postOneShot();
  void collectOneShot();
  void postTwoShot();
  void collectTwoShot();
  void postPair();
  void collectPair();
  Extent shareOf(int rank, std::size_t step) const;
  Extent wantedOfTwoShot(int rank) const;
  Extent wantedWhole(int /*rank*/) const { return {0, getsResult() ? filled_ : 0}; }

  void stage(std::byte* target, Extent ofInput) const;
  template <class OffsetInSlot>
  void combine(Address target, Extent ofInput, OffsetInSlot offsetInSlot);
  std::size_t partOffset(int rank) const { return static_cast<std::size_t>(rank) * piece_; }
  int rankAfter(int distance) const {
    return rank_ + distance - (rank_ + distance < size_ ? 0 : size_);
  }
  bool getsResult() const;

  Arena arena_;
  Monitor& monitor_;
  const int rank_;
  const int size_;
  const Limits limits_;

  const Call* call_ = nullptr;
  std::uint64_t sequence_ = 0;
  std::uint64_t stamp_ = 0;
  Pattern pattern_{};
  Layout layout_;
  Layout outputLayout_;     // alltoallv
  std::size_t bytes_ = 0;   // of the whole buffer
  std::size_t piece_ = 0;   // the most that goes from one rank to another in a step
  std::size_t filled_ = 0;  // how much of a slot a step uses
  std::size_t step_ = 0;
  std::size_t steps_ = 0;
  int heard_ = 0;  // the ranks below this one have been read ahead
  bool isPublished_ = false;
  bool hasFault_ = false;
  Combiner combiner_;
  std::vector<std::byte> scaled_;  // this rank's own piece of a premultiplied sum
};

}  // namespace wigwag::detail
