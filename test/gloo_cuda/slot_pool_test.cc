// A rank's later groups share its pool of large slots.

#include "gloo_cuda/group/slot_pool.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "gloo_cuda/group/cuda_group.h"
#include "test/gloo_cuda/rig.h"

namespace wigwag::test {
namespace {

using detail::gpu::group::CudaGroup;
using detail::gpu::group::SlotLease;
using detail::gpu::group::SlotPool;
using detail::gpu::protocol::HostControl;

// The two sides of one group's lease, with no GPU behind them.
struct Leases : testing::Test {
  SlotLease sideOf(int rank) {
    return {{controls, std::bit_cast<std::byte*>(controls.get())}, rank, {pools, pools}, 1};
  }

  // Gives whether the call is leased.
  bool call(int rank, bool isCaptured = false) {
    detail::gpu::protocol::Addresses at;
    const bool isLeased = sides[rank].beginCall(isCaptured, at);
    if (!isCaptured) sides[rank].endCall(++tickets[rank]);
    return isLeased;
  }

  void finishOnGpu(int rank) { controls[rank].ticket = tickets[rank]; }

  const std::shared_ptr<HostControl[]> controls{new HostControl[2]()};
  std::byte pools[1]{};
  std::array<SlotLease, 2> sides{sideOf(0), sideOf(1)};
  std::array<detail::gpu::Word, 2> tickets{};
};

TEST_F(Leases, BeginOnlyWhenAllHaveOfferedAndAreLevel) {
  sides[0].offer(0);
  EXPECT_FALSE(call(0));
  sides[1].offer(0);
  EXPECT_FALSE(call(0)) << "rank 1 has yet to make the first call";
  EXPECT_FALSE(call(1));
  EXPECT_FALSE(call(1));
  EXPECT_TRUE(call(1));
  EXPECT_TRUE(call(0));
}

TEST_F(Leases, EndOnlyWhenEveryRanksCallsHaveEnded) {
  for (SlotLease& side : sides) side.offer(0);
  ASSERT_TRUE(call(0));
  finishOnGpu(0);
  EXPECT_FALSE(sides[0].tryToWithdraw()) << "rank 1 has yet to make the call";
  ASSERT_TRUE(call(1));
  EXPECT_FALSE(sides[0].tryToWithdraw()) << "rank 1's GPU may be reading";
  finishOnGpu(1);
  EXPECT_TRUE(sides[0].tryToWithdraw());
  EXPECT_FALSE(call(1));
}

TEST_F(Leases, LastFromACaptureUntilAllHaveLeft) {
  for (SlotLease& side : sides) side.offer(0);
  ASSERT_TRUE(call(0, /*isCaptured=*/true));
  EXPECT_TRUE(call(1));
  finishOnGpu(1);
  controls[0].hasReleased = 1;
  EXPECT_FALSE(sides[0].tryToWithdraw());
  controls[1].hasReleased = 1;
  EXPECT_TRUE(sides[0].tryToWithdraw());
}

TEST_F(Leases, NeverBeginAfterACaptureWithoutOne) {
  ASSERT_FALSE(call(0, /*isCaptured=*/true));
  for (SlotLease& side : sides) side.offer(0);
  EXPECT_FALSE(call(1));
}

bool leases(const Setting& setting) {
  return setting.isProcesses && setting.route.starts_with("the direct");
}

// More of them than the pool has pairs, and a count that their own slots take in several slices.
struct LaterGroups {
  explicit LaterGroups(Rank& r) {
    while (all.size() < SlotPool::kPairs + 3) all.push_back(r.join());
    for (const CudaCommunicator& group : all) {
      EXPECT_NE(CudaGroup::of(group).workspace().lease(), nullptr);
      count = std::max(count, CudaGroup::of(group).workspace().onDevice().slotBytes / 2 + 5);
    }
  }

  std::deque<CudaCommunicator> all;
  std::size_t count = 0;
};

int kernelsOfSum(Rank& r, CudaCommunicator& group, std::size_t count) {
  const int before = simulatedKernels;
  EXPECT_TRUE(r.sumsCorrectly(group, count));
  r.world.barrier();
  return simulatedKernels - before;
}

TEST_P(Promises, GiveEveryGroupInTurnSlotsAsLargeAsTheFirstOnes) {
  if (!leases(GetParam())) GTEST_SKIP() << "needs processes on one GPU";
  runOn(GetParam(), [](Rank& r) {
    LaterGroups groups(r);
    const int ofFirst = kernelsOfSum(r, r.gpu, groups.count);
    for (CudaCommunicator& group : groups.all) {
      int slowCalls = 0;
      while (kernelsOfSum(r, group, groups.count) != ofFirst) ASSERT_LT(++slowCalls, 20);
    }
  });
}

TEST_P(Promises, LeaveTheSlotsWhereTheyAreWhileTooManyGroupsTakeTurns) {
  if (!leases(GetParam()) || GetParam().isReal) GTEST_SKIP() << "counts simulated kernels";
  runOn(GetParam(), [](Rank& r) {
    LaterGroups groups(r);
    const int ofFirst = kernelsOfSum(r, r.gpu, groups.count);
    for (int turn = 0; turn < 4; ++turn) {
      const auto fast = std::ranges::count_if(groups.all, [&](CudaCommunicator& group) {
        const int kernels = kernelsOfSum(r, group, groups.count);
        return kernelsOfSum(r, group, groups.count) + kernels == 2 * ofFirst;
      });
      EXPECT_TRUE(turn < 2 || fast == SlotPool::kPairs) << fast << " in turn " << turn;
    }
  });
}

TEST(SlotPools, AreLeftOutOnAllRanksIfOneHasNoRoom) {
  const Setting setting{.isProcesses = true, .largestAllocation = 40 << 20};
  runOn(setting, [&](Rank& r) {
    const std::size_t before = simulatedBytes;
    r.world.barrier();
    CudaCommunicator second = r.join();
    EXPECT_LT(simulatedBytes, before + setting.largestAllocation);
    EXPECT_EQ(CudaGroup::of(second).pathChoice().describe(),
              CudaGroup::of(r.gpu).pathChoice().describe());
    EXPECT_EQ(CudaGroup::of(second).workspace().lease(), nullptr);
    EXPECT_TRUE(r.sumsCorrectly(second));
  });
}

TEST_P(Promises, LetGroupsThatShareSlotsRunInAnyOrder) {
  if (!leases(GetParam()) || GetParam().isReal) GTEST_SKIP() << "needs a queue for each stream";
  runOn(GetParam(), [](Rank& r) {
    LaterGroups groups(r);
    const int last = static_cast<int>(groups.all.size()) - 1;
    std::vector<cudaStream_t> streams;
    for (int i = 0; i <= last; ++i) streams.push_back(r.rig.newStream());
    for (int turn = 0; turn < 2; ++turn) {
      std::vector<Array> arrays;
      for (int i = 0; i <= last; ++i)
        arrays.push_back(r.put(times(patternOf<float>(r.rank, groups.count), i + 1)));
      for (int step = 0; step <= last; ++step) {
        const int i = r.rank == turn ? step : last - step;
        groups.all[i].allreduce(arrays[i], streams[i]);
      }
      for (int i = 0; i <= last; ++i) {
        r.rig.synchronize(streams[i]);
        EXPECT_TRUE(areEqual(r.get<float>(arrays[i]),
                             times(sumOfPatterns<float>(r.size, groups.count), i + 1)));
      }
    }
  });
}

// The ranks make the same calls, but each waits for its stream at moments of its own.
TEST_P(Promises, KeepGroupsApartWhileTheyTakeSlotsFromEachOther) {
  if (!leases(GetParam())) GTEST_SKIP() << "needs processes on one GPU";
  runOn(GetParam(), [](Rank& r) {
    constexpr int kCalls = 30;
    LaterGroups groups(r);
    const std::size_t part = groups.count / r.size;
    const std::vector<std::size_t> counts(r.size, part);
    const std::vector<float> own = patternOf<float>(r.rank, part * r.size);
    std::vector<Array> inputs;
    std::vector<Array> outputs;
    for (int call = 0; call < kCalls; ++call) {
      inputs.push_back(r.put(times(own, call + 1)));
      outputs.push_back(r.put(own));
    }
    std::minstd_rand common(7);
    std::minstd_rand mine(testing::UnitTest::GetInstance()->random_seed() + r.rank + 1);
    for (int call = 0, chosen = 0; call < kCalls; ++call) {
      if (common() % 2 == 0) chosen = static_cast<int>(common() % groups.all.size());
      call % 3 == 0
          ? groups.all[chosen].alltoallv(inputs[call], counts, outputs[call], counts, r.stream)
          : groups.all[chosen].allreduce(inputs[call], outputs[call], r.stream);
      if (mine() % 3 == 0) r.rig.synchronize(r.stream);
    }
    std::vector<float> exchanged;
    for (int peer = 0; peer < r.size; ++peer) {
      const std::vector<float> theirs = patternOf<float>(peer, own.size());
      exchanged.insert(exchanged.end(), &theirs[r.rank * part], &theirs[r.rank * part] + part);
    }
    const std::vector<float> sums = sumOfPatterns<float>(r.size, own.size());
    for (int call = 0; call < kCalls; ++call) {
      EXPECT_TRUE(
          areEqual(r.get<float>(outputs[call]), times(call % 3 == 0 ? exchanged : sums, call + 1)))
          << "call " << call;
    }
  });
}

TEST_P(Promises, MeetAReplayWithADirectCallInAGroupThatSharesSlots) {
  if (!leases(GetParam()) || GetParam().isSerialised) GTEST_SKIP() << "needs processes and graphs";
  runOn(GetParam(), [](Rank& r) {
    LaterGroups groups(r);
    // The first has a pair from its set-up, and the last has none.
    for (CudaCommunicator* group : {&groups.all.front(), &groups.all.back()}) {
      const Array input = r.put(patternOf<float>(r.rank, groups.count));
      const Array output = r.put(vectorOf<float>(groups.count));
      const Rig::Graph direct = [&](cudaStream_t on) { group->allreduce(input, output, on); };
      const Rig::Graph call =
          r.rank == 0 ? r.rig.capture(r.stream, [&] { direct(r.stream); }) : direct;
      r.world.barrier();
      for (std::size_t other = 1; other <= SlotPool::kPairs; ++other) {
        call(r.stream);
        EXPECT_TRUE(areEqual(r.get<float>(output), sumOfPatterns<float>(r.size, groups.count)));
        kernelsOfSum(r, groups.all[other], groups.count);
      }
      group->check();
    }
  });
}

TEST_P(Promises, GiveLaterGroupsLargeSlotsThoughFailedOnesHaveKeptTheirs) {
  if (!leases(GetParam()) || GetParam().isSerialised) GTEST_SKIP() << "needs calls that enqueue";
  runOn(GetParam(), [](Rank& r) {
    const CudaCommunicator keepsThePool = r.join();
    const std::size_t count = CudaGroup::of(r.gpu).workspace().onDevice().slotBytes / 2;
    const int ofFirst = kernelsOfSum(r, r.gpu, count);
    const Array data = r.put(vectorOf<float>(count));
    std::deque<CudaCommunicator> ofLateRank;
    for (int i = 0; i <= SlotPool::kPairs; ++i) {
      CudaCommunicator group = r.join();
      EXPECT_EQ(kernelsOfSum(r, group, count), ofFirst) << "group " << i;
      if (r.rank != 1) group.allreduce(data, r.stream);
      r.world.barrier();
      group.abort("a test");
      r.rig.synchronize(r.stream);
      errorOf<Error>([&] { group.check(); });
      if (r.rank == 1) ofLateRank.push_back(std::move(group));
    }
  });
}

}  // namespace
}  // namespace wigwag::test
