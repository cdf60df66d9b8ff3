// What is particular to the NCCL path. It keeps the other promises in the settings named Nccl.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "gloo_cuda/group/cuda_group.h"
#include "test/gloo_cuda/rig.h"
#include "test/gloo_cuda/simulated_nccl.h"
#include "test/support/processes.h"
#include "test/support/test_clock.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::gpu::Word;
using detail::gpu::group::CudaGroup;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;

class Nccl : public testing::Test {
 protected:
  static Setting ranks(int size) {
    return {.size = size,
            .placement = Placement::kUnevenHosts,
            .isProcesses = true,
            .hasOwnGpus = true};
  }

  // No communicator may leak, whatever has happened to it.
  void TearDown() override {
    nccl.rankThatCannotSetUp = -1;
    nccl.dropsAllData = nccl.isNetworkDown = nccl.destroysTogether = false;
    waitUntil([this] {
      detail::gpu::runtime::Reclaimer::sweep();
      return nccl.communicators == 0;
    });
    useRealClock();
  }

  SimulatedNccl& nccl = SimulatedNccl::get();
};

TEST_F(Nccl, TakesOneGroupForACallAndInAFailureDomainNoKernelOfWigwags) {
  runOn(ranks(3), [&](Rank& r) {
    const Array in = r.put(patternOf<float>(r.rank, 300'000));
    const Array out = r.put(vectorOf<float>(300'000));
    const Buffer part = out.view.slice(0, 100'000);
    const std::vector<std::size_t> counts = {200'000, 0, 100'000};
    const std::vector<std::size_t> thirds(3, 100'000);
    const std::array batch{in.view, out.view};
    const std::array<CollectiveOp, 2> together = {
        {{Collective::kAllgather, in.view.slice(0, 1), out.view.slice(0, 3)},
         {Collective::kReduceScatter, in.view.slice(3, 3), out.view.slice(3, 1)}}};
    const CudaSend send{in, (r.rank + 1) % 3};
    const CudaReceive receive{out, (r.rank + 2) % 3};
    const auto expectCalls = [&](int calls, const auto& call) {
      r.world.barrier();
      const std::array before{nccl.groups.load(), nccl.calls.load(), simulatedKernels};
      r.world.barrier();
      call();
      r.rig.synchronize(r.stream);
      r.world.barrier();
      EXPECT_THAT(before, ElementsAre(nccl.groups - 3, nccl.calls - 3 * calls, simulatedKernels));
    };
    const CudaFailureDomain domain;
    CudaCommunicator gpu = r.rig.join(r.world, &domain);
    expectCalls(1, [&] { gpu.allreduce(in, out, r.stream, ReduceOp::kAverage); });
    expectCalls(1, [&] { gpu.allreduce(in, out, r.stream, Reduction::premultipliedSum(0.3)); });
    expectCalls(1, [&] { gpu.reduce(in, out, 1, r.stream); });
    expectCalls(1, [&] { gpu.reduceScatter(in, part, r.stream); });
    expectCalls(
        2, [&] { gpu.reduceScatterv(in, counts, out.view.slice(0, counts[r.rank]), r.stream); });
    expectCalls(1, [&] { gpu.broadcast(in, 2, r.stream); });
    expectCalls(1, [&] { gpu.allgather(out, r.stream); });
    expectCalls(2,
                [&] { gpu.allgatherv(in.view.slice(0, counts[r.rank]), out, counts, r.stream); });
    expectCalls(2, [&] { gpu.gather(in.view.slice(0, 100'000), out, 1, r.stream); });
    expectCalls(2, [&] { gpu.scatter(in, part, 1, r.stream); });
    expectCalls(6, [&] { gpu.alltoallv(in, thirds, out, thirds, r.stream); });
    expectCalls(1, [&] { gpu.barrier(r.stream); });
    expectCalls(2,
                [&] { gpu.run({.collective = Collective::kAllreduce, .batch = batch}, r.stream); });
    expectCalls(2, [&] { gpu.runTogether(together, r.stream); });
    expectCalls(2, [&] { gpu.sendReceive({&send, 1}, {&receive, 1}, r.stream); });
    gpu.check();
  });
}

TEST_F(Nccl, IsDoneWithoutIfARankCannotSetItUp) {
  nccl.rankThatCannotSetUp = 1;
  testing::internal::CaptureStderr();
  runOn(ranks(3), [](Rank& r) {
    EXPECT_FALSE(r.usesNccl());
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::ContainsRegex("through host memory.*rank 1 .* cannot use NCCL: .*invalid usage"));
}

TEST_F(Nccl, IsDoneWithoutIfItsDataDoesNotGetThrough) {
  nccl.dropsAllData = true;
  const Setting setting = ranks(2);
  Options options = testOptions();
  options.linkTimeout = 10s;
  useTestClock();
  const std::jthread clock([this, groups = nccl.groups.load()] {
    waitUntil([&] { return nccl.groups == groups + 2; });  // both ranks try to send
    advanceClock(10s);
  });
  const auto machine = makeSimulatedMachine(setting);
  const auto body = [&](Communicator& world) {
    const std::unique_ptr<Rig> rig = makeSimulatedRig(machine, world.rank());
    Rank r{setting, world, *rig};
    EXPECT_FALSE(r.usesNccl());
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  };
  runRanks(2, Placement::kOneHost, body, options);
}

TEST_F(Nccl, IsNamedIfItsNetworkBreaksAndEveryRankGoesOn) {
  runOn(ranks(3), [&](Rank& r) {
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
    r.world.barrier();
    nccl.isNetworkDown = true;
    r.world.barrier();
    EXPECT_THAT(errorOf<PeerError>([&] {
                  r.sumsCorrectly(r.gpu);
                  waitUntil([&] { return r.gpu.check(), false; });
                }),
                AllOf(HasSubstr("NCCL failed on rank"), HasSubstr("remote error")));
    r.world.barrier();
    nccl.isNetworkDown = false;
    Communicator all = r.world.shrink();
    Rank again{r.setting, all, r.rig};
    EXPECT_TRUE(again.size == 3 && again.usesNccl() && again.sumsCorrectly(again.gpu));
    r.world = std::move(all);
  });
}

// On one host, NCCL's destroy waits for the other ranks'.
TEST_F(Nccl, LetsRanksEndTheirCommunicatorsInAnyOrder) {
  runOn(ranks(2), [&](Rank& r) {
    std::array<std::optional<CudaCommunicator>, 2> both = {r.join(), r.join()};
    nccl.destroysTogether = true;
    both[r.rank].reset();
    both[1 - r.rank].reset();
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

// NCCL would cut the two sides' data differently.
TEST_F(Nccl, FailsRanksThatGroupTheSameCollectivesDifferently) {
  runOn(ranks(2), [](Rank& r) {
    const Array data = r.put(patternOf<float>(r.rank, 200));
    const std::array batch{data.view.slice(0, 100), data.view.slice(100, 100)};
    const std::string error = errorOf<MismatchError>([&] {
      if (r.rank == 0) r.gpu.run({.collective = Collective::kAllreduce, .batch = batch}, r.stream);
      for (int i = 0; r.rank == 1 && i < 2; ++i) r.gpu.allreduce(batch[i], r.stream);
      r.rig.synchronize(r.stream);
      r.gpu.check();
    });
    EXPECT_THAT(error, HasSubstr("allreduce of 100 float32 with sum (batch"));
    r.rig.synchronize(r.stream);
  });
}

// Its exit aborts its kernel, which then sends rubbish into a call that the ranks have compared.
TEST_F(Nccl, NamesARankThatExitsBeforeItsGpuHasFinished) {
  runOn(ranks(3), [](Rank& r) {
    const CudaGroup& group = CudaGroup::of(r.gpu);
    const Array data = r.put(patternOf<float>(r.rank, 100));
    std::shared_ptr<void> block = r.rank == 2 ? r.rig.block(r.stream) : nullptr;
    r.gpu.allreduce(data, r.stream);
    const auto& progress = group.workspace().control().nccl;
    waitUntil([&] { return detail::gpu::loadWord(progress.verified) >= 1; });
    r.world.barrier();
    if (r.rank == 1) group.health().onExit();
    waitUntil([&] { return detail::gpu::loadWord(group.workspace().control().stop) != 0; });
    r.world.barrier();
    block.reset();
    EXPECT_THAT(r.get<float>(data), Each(IsNan()));
    EXPECT_THAT(errorOf<PeerError>([&] { r.gpu.check(); }),
                testing::ContainsRegex("allreduce #1 .* rank 1 \\(.*\\) exited before its GPU"));
  });
}

TEST_F(Nccl, LetsARankExitOnceItsGpuHasFinished) {
  runOn(ranks(2), [](Rank& r) {
    const CudaGroup& group = CudaGroup::of(r.gpu);
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
    if (r.rank == 0) group.health().onExit();
    if (r.rank == 1) waitUntil([&] { return group.health().departureOf(0).has_value(); });
    EXPECT_TRUE(r.rank == 0 || !group.health().hasFailed());
  });
}

TEST_F(Nccl, ReducesInRankOrderOverMoreRanksThanAKernelCanList) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "too many threads";
  const auto body = [](Rank& r) {
    for (const std::size_t count : {5, 5000}) {
      std::vector<BFloat16> values = patternOf<BFloat16>(r.rank, count);
      const Array data = r.put(values);
      r.gpu.allreduce(data, r.stream, ReduceOp::kAverage);
      r.world.allreduce(std::span(values), ReduceOp::kAverage);
      EXPECT_TRUE(
          std::ranges::equal(r.get<BFloat16>(data), values, {}, &BFloat16::bits, &BFloat16::bits));
    }
  };
  runOn(ranks(detail::gpu::protocol::kMaxSources + 2), body, /*isReproducible=*/true);
}

void runOnNccl(const Setting& setting, const std::function<void(Rank&)>& body) {
  if (!setting.hasOwnGpus) GTEST_SKIP() << "needs NCCL, and a peer";
  runOn(setting, body);
}

TEST_P(Promises, KeepTheirOwnArithmeticOnNccl) {
  runOnNccl(GetParam(), [](Rank& r) {
    for (const std::size_t count : kCounts) {
      std::vector<float> values = patternOf<float>(r.rank, count);
      values[count - 1 - r.rank] = std::numeric_limits<float>::quiet_NaN();
      const Array data = r.put(values);
      r.gpu.allreduce(data, r.stream, ReduceOp::kMax);
      const auto isNan = [](float value) { return std::isnan(value); };
      EXPECT_EQ(std::ranges::count_if(r.get<float>(data), isNan), r.size);

      // As a bfloat16 the factor is 1, and the products would all be 255.
      const Array narrow = r.put(std::vector(count, BFloat16(r.rank == 0 ? 255.0F : 0.0F)));
      r.gpu.allreduce(narrow, r.stream, Reduction::premultipliedSum(1.003));
      EXPECT_EQ(static_cast<float>(r.get<BFloat16>(narrow).back()), 256);
    }
  });
}

// Its host has made the call, and the ranks have compared it.
TEST_P(Promises, NameTheRankWhoseGpuIsLateForNccl) {
  runOnNccl(GetParam(), [](Rank& r) {
    // A rank's position is the one that its watchdog has seen.
    const detail::status::Activity& seen = CudaGroup::of(r.gpu).health().activity();
    const auto before = seen.latestBegin();
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
    waitUntil([&] { return seen.latestBegin() != before && !seen.running(); });
    const Array data = r.put(patternOf<float>(r.rank, 1001));
    std::shared_ptr<void> block = r.rank == 1 ? r.rig.block(r.stream) : nullptr;
    r.gpu.allreduce(data, r.stream);
    const auto& progress = CudaGroup::of(r.gpu).workspace().control().nccl;
    waitUntil([&] { return detail::gpu::loadWord(progress.verified) >= 2; });
    waitUntil([&] { return r.rank == 1 || seen.running(); });
    r.world.barrier();
    if (r.rank == 0) r.gpu.setTimeout(50ms);
    if (r.rank != 1) r.rig.synchronize(r.stream);
    r.world.barrier();

    // The others' kernels have been aborted, and may have left it rubbish that looks like data.
    block.reset();
    EXPECT_THAT(r.get<float>(data), Each(IsNan()));
    EXPECT_NE(r.get<std::uint64_t>(std::span(r.gpu.failureFlag(), 1))[0], 0U);
    EXPECT_THAT(errorOf<TimeoutError>([&] { r.gpu.check(); }),
                testing::ContainsRegex(
                    "allreduce #2 .* rank 1 \\(.*\\) is alive but has not made call #2"));
  });
}

// The first message between two ranks waits inside NCCL until both have come.
TEST_P(Promises, EndALaunchThatWaitsInsideNccl) {
  runOnNccl(GetParam(), [](Rank& r) {
    for (const bool isCaptured : {false, true}) {
      CudaCommunicator gpu = r.join();
      const Array data = r.put(patternOf<float>(r.rank, 100));
      if (r.rank == 0) {
        gpu.setTimeout(50ms);
        const auto send = [&] { gpu.send(data, 1, r.stream); };
        EXPECT_THAT(
            errorOf<TimeoutError>([&] {
              isCaptured ? void(r.rig.capture(r.stream, send)) : send();
              gpu.check();
            }),
            testing::ContainsRegex("rank 1 \\(.*\\) is alive but has not come to the send"));
      }
      r.world.barrier();
    }
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

TEST_P(Promises, FinishAnNcclCallThatHadBegunBeforeItsEpochFailed) {
  runOnNccl(GetParam(), [](Rank& r) {
    const CudaFailureDomain domain;
    CudaCommunicator gpu = r.rig.join(r.world, &domain);
    EXPECT_TRUE(r.sumsCorrectly(gpu));
    const Array data = r.put(patternOf<float>(r.rank, 1001));
    if (r.rank == 0) {
      gpu.allreduce(data, r.stream);
      const auto& progress = CudaGroup::of(gpu).workspace().control().nccl;
      waitUntil([&] { return detail::gpu::loadWord(progress.begun) >= 2; });
      domain.fail(0, std::make_exception_ptr(PeerError("rank 9 died")));
    }
    r.world.barrier();
    if (r.rank != 0) gpu.allreduce(data, r.stream);
    EXPECT_TRUE(areEqual(r.get<float>(data), sumOfPatterns<float>(r.size, 1001)));
    EXPECT_NO_THROW(gpu.check());
    r.world.barrier();
  });
}

// A hold that each failing call set again would cost each a turn of the watchdog.
TEST_P(Promises, SetTheHoldOfAnEpochOnlyAtItsFirstFailure) {
  runOnNccl(GetParam(), [](Rank& r) {
    const CudaFailureDomain domain;
    CudaCommunicator gpu = r.rig.join(r.world, &domain);
    EXPECT_TRUE(r.sumsCorrectly(gpu));
    const Array data = r.put(patternOf<float>(r.rank, 1001));
    for (int call = 0; r.rank == 0 && call < 5; ++call) gpu.allreduce(data, r.stream);
    r.world.barrier();
    if (r.rank == 1) gpu.abort("out of coffee");
    if (r.rank == 0) {
      const Word* const hold = &CudaGroup::of(gpu).workspace().onDevice().domain->holdOf(0);
      EXPECT_THAT(r.get<Word>(std::span(hold, 1)), ElementsAre(0));
      EXPECT_THROW(gpu.check(), AbortError);
    }
    r.world.barrier();
  });
}

// Rank 1 comes only once rank 0's kernel on another stream has run.
TEST_P(CudaPromises, LetOtherStreamsRunWhileNcclWaitsForAPeer) {
  runOnNccl(GetParam(), [](Rank& r) {
    const CudaFailureDomain domain;
    if (CudaPlatform::get().attribute(0, cudaDevAttrComputeCapabilityMajor) < 9)
      GTEST_SKIP() << "needs kernels that start early";
    const cudaStream_t other = r.rig.newStream();
    const Array one = r.put(std::vector{1});
    for (const bool isInDomain : {true, false}) {
      CudaCommunicator gpu = r.rig.join(r.world, isInDomain ? &domain : nullptr);
      gpu.setTimeout(5s);
      EXPECT_TRUE(r.sumsCorrectly(gpu));
      const Array data = r.put(patternOf<float>(r.rank, 1001));
      const Array copy = r.put(std::vector{0});
      if (r.rank == 0) {
        gpu.allreduce(data, r.stream);
        r.rig.copyLater(copy.view.data(), one.view.data(), sizeof(int), 0ms, other);
        r.rig.synchronize(other);
      }
      r.world.barrier();
      EXPECT_NO_THROW(if (r.rank != 0) gpu.allreduce(data, r.stream));
      EXPECT_TRUE(areEqual(r.get<float>(data), sumOfPatterns<float>(r.size, 1001)));
    }
  });
}

TEST_P(Promises, FailGraphsThatDifferOnNcclAndEveryLaterReplay) {
  runOnNccl(GetParam(), [](Rank& r) {
    const Array data = r.put(patternOf<float>(r.rank, 200));
    const auto graphOf = [&](std::size_t count) {
      return r.rig.capture(r.stream, [&] { r.gpu.allreduce(data.view.slice(0, count), r.stream); });
    };
    const std::array graphs{graphOf(100), graphOf(200)};
    const std::size_t own = r.rank == 1 ? 100 : 200;
    for (int replay = 0; replay < 2; ++replay) {
      r.rig.copyNow(data.view.data(), std::vector(200, 1.0F).data(), data.view.bytes(), r.stream);
      graphs[own / 200](r.stream);
      const std::vector<float> after = r.get<float>(data);
      for (std::size_t i = 0; i < 200; ++i)
        ASSERT_TRUE(i < own ? std::isnan(after[i]) : after[i] == 1) << i;
      // Another rank's replay may begin only after the failure, and is then not named.
      EXPECT_THAT(errorOf<MismatchError>([&] { r.gpu.check(); }),
                  AllOf(HasSubstr(r.rank == 1 ? "allreduce #1" : "#1 differs"),
                        HasSubstr("of 100 float32"), HasSubstr("of 200 float32")));
    }
  });
}

}  // namespace
}  // namespace wigwag::test
