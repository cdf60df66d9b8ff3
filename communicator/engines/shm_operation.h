#pragma once

#include <cstddef>
#include <vector>

#include "algorithms/schedule/geometry.h"
#include "communicator/call/layout.h"
#include "communicator/engines/operation.h"
#include "communicator/engines/shm_buffer.h"
#include "communicator/engines/single_copy.h"
#include "communicator/fault/group_health.h"

namespace wigwag::detail::engines {

// Runs every collective of a group that lies on one host, as steps through an ShmBuffer. Each rank
// waits for all in every step, so none can succeed in a call that another made differently.
// Reductions take all ranks' inputs at once, in rank order: they round once, and are reproducible.
// A large call is first offered to a `SingleCopy`, whose steps come before any that stage data.
class ShmOperation final : public Operation {
 public:
  ShmOperation(ShmBuffer buffer, PeerMappings& mappings, fault::GroupHealth& health,
               const Options& options);

  void start(const call::Call& call, std::uint64_t sequence) override;
  progress::Progress advance() override;
  void arm(progress::SleepPlan& plan) override;
  // The buffer stays armed until the step is over. See ShmBuffer::arm.
  void disarm() noexcept override {}
  std::vector<int> awaited() const override { return buffer_.awaited(); }
  // A rank that had finished the call would have seen every flag that this one waits for.
  bool mayStillFinish() const override { return false; }
  void cancel() noexcept override;

 private:
  using Extent = schedule::Extent;

  // A way of using the slots.
  struct Pattern {
    void (ShmOperation::*put)();                        // fills this rank's, before a step
    void (ShmOperation::*get)();                        // reads the others', after it
    Extent (ShmOperation::*firstRead)(int rank) const;  // what `get` reads first in `rank`'s
  };

  // The sizes, in bytes, at which one way of working gives way to another.
  struct Limits {
    Limits(const ShmBuffer& buffer, int size);

    std::size_t step;           // the most of a slot that a step fills
    std::size_t oneShot;        // the largest reduction that takes a single step
    std::size_t costlyOneShot;  // the same, for costly arithmetic
    std::size_t peerPrefetch;   // how much of a peer's slot to fetch as soon as it is published
    std::size_t ownPrefetch;    // the largest slot of this rank's to fetch ahead of filling it
    std::size_t demoted;        // the largest slot to push to the shared cache once it is filled
  };

  void offerSingleCopy(std::size_t inputBytes, std::size_t longest,
                       const call::Layout* parts = nullptr);
  progress::Progress endSingleCopyStep();

  // All read the same slice from a slot: allgather, gather, broadcast and barrier.
  void startShared(std::size_t longest, std::size_t sliceBytes);
  void putShared();
  void getShared();
  Extent firstReadOfShared(int rank) const;
  Extent outputFrom(int rank) const;

  // A slot holds a slice for each other rank: scatter, alltoall and reduce_scatter.
  void startExchange(std::size_t longest);
  void putExchange();
  void getExchange();
  void getReduceScatter();
  Extent firstReadOfExchange(int rank) const;
  Extent outputOfExchange(int rank) const;
  std::size_t exchangeOffset(int writer, int reader) const;

  // Alltoallv begins with a step in which the ranks compare counts.
  void startCounts();
  void putCounts();
  void getCounts();
  std::size_t countOf(int rank, int index) const;
  std::size_t countsBytes() const { return (size_ + 1) * sizeof(std::size_t); }

  // Allreduce and reduce, as geometry.h lays them out.
  void startReduction();
  void putOneShot();
  void getOneShot();
  void putTwoShot();
  void getTwoShot();
  void putTwoShotOfPair();
  void getTwoShotOfPair();
  Extent firstReadOfTwoShot(int rank) const;
  Extent firstReadOfWhole(int /*rank*/) const { return {0, hasOutput_ ? filled_ : 0}; }
  schedule::OneShot oneShot() const { return {{size_}, bytes_, sliceBytes_}; }
  schedule::TwoShot twoShot() const { return {{size_}, bytes_, sliceBytes_}; }

  void prefetchPublished();
  void stage(std::size_t offsetInSlot, Extent ofInput) const;
  void copyInput(std::byte* target, Extent ofInput) const;
  template <class OffsetInSlot>
  void combine(call::Address target, Extent ofInput, OffsetInSlot offsetInSlot);

  void cutIntoParts();
  Extent partOf(int rank) const { return {layout_[rank].offset, layout_[rank].bytes}; }
  Extent sliceOf(Extent part) const { return part.slice(step_, sliceBytes_); }
  int peer(int distance) const { return schedule::RankOrder{size_}.peer(rank_, distance); }
  bool hasInput(int rank) const {
    return traits_.input != BufferShape::kWholeAtRoot || rank == call_->signature.root;
  }

  ShmBuffer buffer_;
  fault::GroupHealth& health_;
  const int rank_;
  const int size_;
  const Limits limits_;
  SingleCopy singleCopy_;

  const call::Call* call_ = nullptr;
  CollectiveTraits traits_{};
  std::uint64_t sequence_ = 0;
  std::uint64_t stamp_ = 0;
  Pattern pattern_{};
  call::Layout layout_;
  call::Layout outputLayout_;   // alltoallv
  std::size_t bytes_ = 0;       // of the whole buffer
  std::size_t sliceBytes_ = 0;  // the most that goes from one rank to another in a step
  std::size_t filled_ = 0;      // how much of a slot a step uses
  std::size_t step_ = 0;
  std::size_t steps_ = 0;
  int prefetched_ = 0;  // the slots of the ranks below this one have been prefetched
  bool hasOutput_ = false;
  bool bypassesCaches_ = false;  // in writing the output
  bool wasOffered_ = false;      // to `singleCopy_`
  bool isSingleCopy_ = false;    // it has not handed the call back
  bool stagesInMemory_ = false;  // it has, for slots that are filled with non-temporal stores
  bool isPublished_ = false;
  bool hasFault_ = false;
  call::Combiner combiner_;
  std::vector<std::byte> scaled_;  // this rank's own slice of a premultiplied sum
};

}  // namespace wigwag::detail::engines
