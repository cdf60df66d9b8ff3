#include "algorithms/schedule/geometry.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "algorithms/analysis/verifier.h"

namespace wigwag::detail::schedule {
namespace {

using testing::HasSubstr;

// What a geometry has to respect.
struct Bounds {
  std::size_t elementSize = 1;
  std::size_t slotBytes = 0;
};

// Writes down, as schedules, what the shared-memory engine and the GPU kernels do with a geometry.
// A step becomes a round, the slots become scratch, and a read of another rank's slot becomes a
// transfer. The buffer is cut into chunks wherever any slice begins or ends, so a gap or an overlap
// is a chunk of its own. Schedules know nothing of bytes, so those are checked here.
template <class Geometry>
class StagedRun {
 public:
  StagedRun(const Geometry& geometry, Bounds bounds, Collective collective)
      : geometry_(geometry), bounds_(bounds), collective_(collective), schedules_(geometry.ranks) {}

  std::string fault() {
    cutIntoChunks();
    const std::size_t steps = geometry_.steps();
    for (step_ = 0; step_ <= steps; ++step_) {
      for (int rank = 0; rank < geometry_.ranks; ++rank) fillSlot(rank);
      for (int rank = 0; rank < geometry_.ranks && step_ < steps; ++rank) readSlots(rank);
    }
    for (Schedule& schedule : schedules_) {
      schedule.chunks = static_cast<int>(cuts_.size()) - 1;
      schedule.rounds = static_cast<int>(step_);
      schedule.scratchSlots = static_cast<int>(scratch_.size());
    }
    if (!fault_.empty()) return fault_;
    return analysis::findFault(schedules_, collective_, root(), /*inRankOrder=*/true)
        .value_or("none");
  }

 private:
  static constexpr bool kIsTwoShot = std::is_base_of_v<TwoShot, Geometry>;

  int root() const { return geometry_.ranks / 2; }
  bool hasOutput(int rank) const { return !hasRoot(collective_) || rank == root(); }
  bool reducesSlices(int rank) const { return kIsTwoShot || hasOutput(rank); }

  StagedSlice contribution(std::size_t index, [[maybe_unused]] int reader) const {
    if constexpr (kIsTwoShot) {
      return geometry_.contribution(index, reader);
    } else {
      return geometry_.contribution(index);
    }
  }

  void require(bool holds, const char* fault) {
    if (!holds && fault_.empty()) fault_ = fault;
  }

  void cutIntoChunks() {
    cuts_ = {0, geometry_.bytes};
    for (std::size_t index = 0; index < geometry_.slices(); ++index) {
      for (int rank = 0; rank < geometry_.ranks; ++rank) {
        const Extent data = contribution(index, rank).data;
        cuts_.insert(cuts_.end(), {data.offset, data.offset + data.bytes});
      }
    }
    std::ranges::sort(cuts_);
    cuts_.erase(std::unique(cuts_.begin(), cuts_.end()), cuts_.end());
    require(cuts_.back() == geometry_.bytes, "a slice ends beyond the buffer");
    for (const std::size_t cut : cuts_) require(cut % bounds_.elementSize == 0, "cuts an element");
  }

  template <class Visitor>
  void forEachChunk(Extent data, Visitor visit) {
    auto cut = std::lower_bound(cuts_.begin(), cuts_.end(), data.offset);
    for (; cut != cuts_.end() && *cut < data.offset + data.bytes; ++cut) {
      visit(static_cast<int>(cut - cuts_.begin()));
    }
  }

  // Areas 0 and 1 are a rank's slots. Area 2 + r holds what it has read from rank r's.
  Place scratch(std::size_t area, const StagedSlice& slice, int chunk) {
    const std::size_t offset = slice.offsetInSlot + cuts_[chunk] - slice.data.offset;
    const int next = static_cast<int>(scratch_.size());
    return {Space::kScratch, chunk, scratch_.try_emplace({area, offset}, next).first->second};
  }

  Place inSlot(const StagedSlice& slice, int chunk) {
    require(slice.step == step_, "uses a slot out of its turn");
    return scratch(slice.step % 2, slice, chunk);
  }

  void add(int rank, Step step) {
    step.round = static_cast<int>(step_);
    schedules_[rank].steps.push_back(step);
  }

  void claim(const StagedSlice& slice) {
    if (slice.data.bytes == 0) return;
    const std::size_t end = slice.offsetInSlot + slice.data.bytes;
    require(end <= std::min(geometry_.slotBytes(), bounds_.slotBytes), "overflows the slot");
    for (const Extent other : claimed_) {
      require(end <= other.offset || other.offset + other.bytes <= slice.offsetInSlot,
              "two slices overlap in a slot");
    }
    claimed_.push_back({slice.offsetInSlot, slice.data.bytes});
  }

  void stage(int rank, const StagedSlice& slice, Space from) {
    claim(slice);
    forEachChunk(slice.data, [&](int chunk) {
      add(rank, {.target = inSlot(slice, chunk), .source = {from, chunk}});
    });
  }

  template <class Target>
  void reduce(int rank, const StagedSlice& slice, Target targetOf) {
    std::vector<Place>& operands = schedules_[rank].operands;
    forEachChunk(slice.data, [&](int chunk) {
      add(rank, {.kind = StepKind::kReduce,
                 .finishes = true,
                 .target = targetOf(chunk),
                 .source = {},
                 .firstOperand = static_cast<int>(operands.size()),
                 .operandCount = geometry_.ranks});
      for (int position = 0; position < geometry_.ranks; ++position) {
        const int from = geometry_.contributor(position);
        operands.push_back(from == rank ? Place{Space::kInput, chunk}
                                        : scratch(2 + from, slice, chunk));
      }
    });
  }

  // All that a rank does between reading the slots of one step and the barrier of the next.
  void fillSlot(int rank) {
    claimed_.clear();
    if (step_ > 0 && step_ <= geometry_.slices() && reducesSlices(rank)) {
      const StagedSlice own = contribution(step_ - 1, rank);
      if (hasOutput(rank))
        reduce(rank, own, [](int chunk) { return Place{Space::kOutput, chunk}; });
      if constexpr (kIsTwoShot) {
        const StagedSlice result = geometry_.result(step_ - 1, rank);
        if (hasOutput(rank)) {
          stage(rank, result, Space::kOutput);
        } else {
          claim(result);
          reduce(rank, own, [&](int chunk) { return inSlot(result, chunk); });
        }
      }
    }
    if (step_ >= geometry_.slices()) return;
    for (int distance = 1; distance < (kIsTwoShot ? geometry_.ranks : 2); ++distance) {
      stage(rank, contribution(step_, geometry_.peer(rank, distance)), Space::kInput);
    }
  }

  void read(int rank, int peer, const StagedSlice& slice, bool isResult) {
    forEachChunk(slice.data, [&](int chunk) {
      const Place to = isResult ? Place{Space::kOutput, chunk} : scratch(2 + peer, slice, chunk);
      add(peer,
          {.kind = StepKind::kSend, .peer = rank, .target = {}, .source = inSlot(slice, chunk)});
      add(rank, {.kind = StepKind::kReceive, .peer = peer, .target = to, .source = {}});
    });
  }

  void readSlots(int rank) {
    for (int distance = 1; distance < geometry_.ranks; ++distance) {
      const int peer = geometry_.peer(rank, distance);
      if (step_ < geometry_.slices() && reducesSlices(rank))
        read(rank, peer, contribution(step_, rank), /*isResult=*/false);
      if constexpr (kIsTwoShot) {
        if (step_ > 0 && hasOutput(rank))
          read(rank, peer, geometry_.result(step_ - 1, peer), /*isResult=*/true);
      }
    }
  }

  const Geometry geometry_;
  const Bounds bounds_;
  const Collective collective_;
  std::vector<Schedule> schedules_;
  std::vector<std::size_t> cuts_;  // chunk c lies between cuts c and c + 1
  std::map<std::pair<std::size_t, std::size_t>, int> scratch_;  // by area and offset
  std::vector<Extent> claimed_;                                 // in the slot being filled
  std::size_t step_ = 0;
  std::string fault_;
};

template <class Geometry>
std::string faultOf(const Geometry& geometry, Bounds bounds,
                    Collective collective = Collective::kAllreduce) {
  return StagedRun<Geometry>(geometry, bounds, collective).fault();
}

template <class Geometry>
void verify(const Geometry& geometry, Bounds bounds,
            Collective collective = Collective::kAllreduce) {
  ASSERT_EQ(faultOf(geometry, bounds, collective), "none")
      << nameOf(collective) << " of " << geometry.bytes << " bytes in elements of "
      << bounds.elementSize << ", " << geometry.ranks << " ranks, slices of " << geometry.sliceBytes
      << " in slots of " << bounds.slotBytes;
}

// Calls `check(ranks, bounds, bytes)` for buffers that end just before, at and just after the
// places where a cut changes. Elements of 3 and 24 bytes stand for a user's own types.
template <class Check>
void forEachCase(std::initializer_list<std::size_t> slotSizes, Check check) {
  for (const int ranks : {2, 3, 4, 5, 7, 8, 13, 32}) {
    for (const std::size_t elementSize : {1, 3, 4, 16, 24}) {
      if (ranks > 8 && elementSize != 3) continue;  // the work grows with the square of the ranks
      for (const std::size_t slotBytes : slotSizes) {
        const std::size_t slot = slotBytes / elementSize;
        const std::size_t few = 16 * static_cast<std::size_t>(ranks);
        for (const std::size_t count :
             {std::size_t{1}, few + 1, slot / 3, slot - 1, slot, slot + 1, 3 * slot + few}) {
          if (testing::Test::HasFailure()) return;
          check(ranks, Bounds{elementSize, slotBytes}, count * elementSize);
        }
      }
    }
  }
}

// A step fills between an eighth and a quarter of L2, or a slot if memory is short.
TEST(Geometry, OfTheSharedMemoryEngineIsRight) {
  forEachCase({3 << 10, 160 << 10}, [](int ranks, Bounds bounds, std::size_t bytes) {
    const HostSlicing slicing{bounds.elementSize, bounds.slotBytes};
    for (const Collective collective : {Collective::kAllreduce, Collective::kReduce}) {
      if (bytes <= bounds.slotBytes) verify(slicing.oneShot(ranks, bytes), bounds, collective);
      verify(slicing.twoShot(ranks, bytes), bounds, collective);
    }
  });
}

// Slots have 4 or 16 MiB, and down to a KiB for each rank if memory is short.
TEST(Geometry, OfTheGpuKernelsIsRight) {
  forEachCase({32 << 10, 16 << 20}, [](int ranks, Bounds bounds, std::size_t bytes) {
    const DeviceSlicing slicing{bounds.elementSize, bounds.slotBytes};
    verify(slicing.oneShot(ranks, bytes), bounds);
    verify(slicing.oneShot(ranks, bytes), bounds, Collective::kReduce);
    verify(slicing.twoShot(ranks, bytes), bounds);
    verify(slicing.zeroCopy(ranks, bytes), {bounds.elementSize, /*slotBytes=*/SIZE_MAX});
    EXPECT_EQ(slicing.zeroCopy(ranks, bytes).slices(), 1U);
  });
}

TEST(Geometry, OfPipelinedGpuKernelsIsRight) {
  forEachCase({4 << 20}, [](int ranks, Bounds bounds, std::size_t bytes) {
    const DeviceSlicing slicing{bounds.elementSize, bounds.slotBytes, /*pipelines=*/true};
    verify(slicing.oneShot(ranks, bytes), bounds);
    verify(slicing.twoShot(ranks, bytes), bounds);
  });
}

// The engines' speed was measured with these cuts.
static_assert(HostSlicing{4, 256 << 10}.twoShot(3, 4000).sliceBytes == 1344);
static_assert(HostSlicing{4, 256 << 10}.twoShot(3, 1 << 20).sliceBytes == 87296);
static_assert(DeviceSlicing{1, 4 << 20}.twoShot(3, 64 << 20).sliceBytes == 1397760);
static_assert(DeviceSlicing{1, 4 << 20, true}.twoShot(4, 64 << 20).sliceBytes == 1 << 20);
static_assert(DeviceSlicing{1, 4 << 20, true}.oneShot(2, 1 << 20).sliceBytes == 512 << 10);
static_assert(DeviceSlicing{}.zeroCopy(3, 4000).sliceBytes == 1536);

// Each of these has one mistake.

struct FoldsBackwards : TwoShot {
  int contributor(int position) const { return ranks - 1 - position; }
};

struct FoldsOneRankTwice : OneShot {
  int contributor(int position) const { return std::max(position, 1); }
};

struct SkipsAPeer : OneShot {
  int peer(int rank, int distance) const { return OneShot::peer(rank, std::min(distance, 2)); }
};

struct DropsTheTail : TwoShot {
  std::size_t slices() const { return bytes / slotBytes(); }
  std::size_t steps() const { return slices() + 1; }
};

struct EndsAStepEarly : TwoShot {
  std::size_t steps() const { return slices(); }
};

struct RepeatsASlice : OneShot {
  std::size_t slices() const { return OneShot::slices() + 1; }
  std::size_t steps() const { return slices(); }
  StagedSlice contribution(std::size_t index) const {
    return {OneShot::contribution(index % OneShot::slices()).data, index, 0};
  }
};

struct PutsResultsFirstInTheSlot : TwoShot {
  StagedSlice result(std::size_t index, int owner) const {
    return {TwoShot::result(index, owner).data, index + 1, 0};
  }
};

struct PutsResultsIntoTheSlotBeingRead : TwoShot {
  StagedSlice result(std::size_t index, int owner) const { return contribution(index, owner); }
};

TEST(Geometry, WithAMistakeIsRejected) {
  constexpr Bounds kBounds{4, 1024};
  constexpr OneShot kOneShot{{4}, 2500, 1024};
  constexpr TwoShot kTwoShot{{4}, 2500, 256};
  EXPECT_EQ(faultOf(kOneShot, kBounds), "none");
  EXPECT_EQ(faultOf(kTwoShot, kBounds), "none");

  EXPECT_THAT(faultOf(FoldsBackwards{kTwoShot}, kBounds), HasSubstr("in rank order"));
  EXPECT_THAT(faultOf(FoldsOneRankTwice{kOneShot}, kBounds), HasSubstr("not the full reduction"));
  EXPECT_THAT(faultOf(SkipsAPeer{kOneShot}, kBounds), HasSubstr("transfers write the same place"));
  EXPECT_THAT(faultOf(DropsTheTail{kTwoShot}, kBounds), HasSubstr("is never written"));
  EXPECT_THAT(faultOf(EndsAStepEarly{kTwoShot}, kBounds), HasSubstr("is never written"));
  EXPECT_THAT(faultOf(RepeatsASlice{kOneShot}, kBounds), HasSubstr("if the call is in place"));
  EXPECT_THAT(faultOf(PutsResultsFirstInTheSlot{kTwoShot}, kBounds), HasSubstr("overlap"));
  EXPECT_THAT(faultOf(PutsResultsIntoTheSlotBeingRead{kTwoShot}, kBounds), HasSubstr("its turn"));
  EXPECT_THAT(faultOf(TwoShot{{4}, 2500, 250}, kBounds), HasSubstr("cuts an element"));
  EXPECT_THAT(faultOf(TwoShot{{4}, 2500, 260}, kBounds), HasSubstr("overflows the slot"));
}

}  // namespace
}  // namespace wigwag::detail::schedule
