#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "algorithms/cost/selection.h"
#include "communicator/call/layout.h"
#include "communicator/context.h"
#include "communicator/engines/operation.h"
#include "communicator/fault/group_health.h"

namespace wigwag::detail::engines {

// Runs schedules over links.
//
// A call is cut into slices that fit the cache. Slice s is the whole schedule, run on the s-th
// `sliceBytes_` of every chunk. Slices follow each other in a wavefront: in stage t, slice s runs
// round t - s * stride. A send and its receive are in the same round, hence in the same stage, so
// no rank waits for a later stage of another.
class Executor final : public Operation {
 public:
  Executor(communicator::Context& context, fault::GroupHealth& health, cost::Topology topology,
           std::size_t scratchBytes, LogLevel log);

  void start(const call::Call& call, std::uint64_t sequence) override;
  progress::Progress advance() override;
  void arm(progress::SleepPlan& plan) override;
  void disarm() noexcept override;
  std::vector<int> awaited() const override;
  bool mayStillFinish() const override { return !hasFault_; }
  void cancel() noexcept override;

  // The scratch with which `call` could run as one slice. It is the same on all ranks.
  std::size_t scratchFor(const call::Call& call);
  // Between calls, with the same limit on all ranks. It frees the scratch that there is.
  void resetScratch(std::size_t limit) noexcept;
  // Between calls. Frees the schedules and the buffers, which the next call then makes again.
  void trim() noexcept;

 private:
  // A schedule, with where each round's steps begin.
  struct IndexedSchedule {
    schedule::Schedule schedule;
    std::vector<std::size_t> roundStarts;
    bool isHierarchical = false;
  };

  void layOut(const call::Call& call);
  const IndexedSchedule& scheduleFor(const call::Call& call);
  void cutIntoSlices();
  void registerBuffers();
  void postStage();
  void postRound(std::size_t slice, std::size_t round);
  void prepareInput(std::size_t slice);
  void runLocally(const schedule::Step& step, std::size_t slice);
  void postTransfer(const schedule::Step& step, std::size_t slice);
  bool isFlushing() const { return busyPeers_.empty() && stage_ == stages_; }
  mux::Lane& laneTo(int peer) const { return *lanes_[static_cast<std::size_t>(peer)]; }
  bool failIfDead(int peer);
  void report(int peer, const mux::LaneState& state);

  const call::Layout& outputLayout() const {
    return call_->outputCounts.empty() ? layout_ : outputLayout_;
  }
  std::size_t bytesOf(schedule::Place place, std::size_t slice) const;
  std::size_t widthOf(bool wide) const { return wide ? widening_ : 1; }
  call::ConstAddress readable(const schedule::Step& step, schedule::Place place,
                              std::size_t slice) const;
  call::Address writable(const schedule::Step& step, schedule::Place place,
                         std::size_t slice) const;
  call::ConstAddress inCallersInput(int chunk, std::size_t slice) const;
  std::byte* inScratch(std::size_t slot, std::size_t slice) const;
  std::byte* preparedInput(int chunk, std::size_t slice) const;

  communicator::Context& context_;
  fault::GroupHealth& health_;
  const cost::Topology topology_;
  // By `Rounding`. Those of narrow floats are made on first use.
  std::array<std::optional<cost::Selector>, 3> selectors_;
  std::size_t scratchLimit_;
  const LogLevel log_;
  std::map<std::tuple<Collective, collectives::AlgorithmId, int>, IndexedSchedule> schedules_;
  std::unique_ptr<std::byte[]> scratch_;
  std::size_t scratchBytes_ = 0;

  const call::Call* call_ = nullptr;
  CollectiveTraits traits_{};
  const IndexedSchedule* current_ = nullptr;
  std::uint64_t sequence_ = 0;
  std::uint64_t stamp_ = 0;
  call::Layout layout_;
  call::Layout outputLayout_;  // if the call has output counts of its own
  std::size_t sliceBytes_ = 0;
  std::size_t slices_ = 0;
  std::size_t stride_ = 1;
  std::size_t banks_ = 1;        // the slices in flight, each with scratch of its own
  std::size_t slots_ = 0;        // of `sliceBytes_` each, in a bank
  std::size_t widening_ = 1;     // how many of those a slot of the schedule takes
  reduce::Reducer wideReducer_;  // for what arrives wide
  std::size_t stage_ = 0;
  std::size_t stages_ = 0;
  bool hasFault_ = false;
  std::optional<int> endedPeer_;  // whose link has ended too soon for this call

  transport::MemoryHandles registered_;   // a large call's buffers
  std::vector<mux::Transfer> transfers_;  // of this stage
  call::Combiner combiner_;
  std::vector<int> busyPeers_;
  std::vector<int> unflushedPeers_;  // ascending: those that this call has sent to
  // By rank. After the transfers that they point to.
  std::vector<std::unique_ptr<mux::Lane>> lanes_;
};

}  // namespace wigwag::detail::engines
