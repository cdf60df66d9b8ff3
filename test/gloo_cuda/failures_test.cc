// What becomes of streams, data and the host when a peer fails.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <thread>

#include "gloo_cuda/devices/host_block.h"
#include "gloo_cuda/group/cuda_group.h"
#include "test/gloo_cuda/rig.h"
#include "test/support/reset_connections.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;

// The steady clock is the same in all processes of a machine.
using Moment = std::chrono::steady_clock::time_point;

// The next call's reduction would run them, into buffers that may have been freed by then.
TEST(ReduceTasks, DoNotOutliveAPhaseThatFailsHalfway) {
  using namespace detail::gpu;
  protocol::Counters counters{.failed = 1};
  for (protocol::ReduceTask& task : counters.reduceTasks) task.bytes = 16;
  devices::runBlockOnHost({.plan = {.barriers = 2, .algorithm = protocol::KernelAlgorithm::kSwap},
                           .kind = protocol::KernelLaunch::Kind::kGated,
                           .stage = protocol::KernelLaunch::Stage::kSignal,
                           .phase = 1,
                           .at = {.counters = &counters}},
                          0, 1);
  for (const protocol::ReduceTask& task : counters.reduceTasks) EXPECT_EQ(task.bytes, 0);
}

// The connections are reset again and again, while collectives and messages are under way.
TEST_P(Promises, FinishTheirCallsThoughTheConnectionsAreReset) {
  const Setting& setting = GetParam();
  if (setting.placement == Placement::kOneHost || setting.hasOwnGpus)
    GTEST_SKIP() << "needs Wigwag's own connections between hosts";
  runOn(setting, [&](Rank& r) {
    constexpr std::size_t kCount = 150'000;
    const int next = (r.rank + 1) % r.size;
    const int previous = (r.rank + r.size - 1) % r.size;
    const Array sent = r.put(patternOf<float>(r.rank, kCount));
    const detail::setup::Roster& roster = detail::communicator::Group::of(r.world).roster();
    const auto countBreaks = [&] {
      std::uint64_t breaks = 0;
      for (const detail::mesh::Peer* peer : roster.peers) {
        if (peer == nullptr) continue;
        // An RDMA link does not depend on the TCP connection that it was made over.
        breaks += setting.isOverVerbs ? peer->faultCounts().controlBreaks
                                      : peer->faultCounts().linkBreaks;
      }
      return breaks;
    };
    EXPECT_TRUE(r.sumsCorrectly(r.gpu, kCount));
    const std::uint64_t before = countBreaks();
    // A reset that meets no transfer may be mended before the link's user has found it.
    const auto hasAnyFoundABreak = [&] {
      std::array found{countBreaks() - before};
      r.world.allreduce(std::span(found));
      return found[0] > 0;
    };
    for (int round = 0; round < 8 || !hasAnyFoundABreak(); ++round) {
      ASSERT_LT(round, 200) << "no reset has broken a link";
      const Array received = r.put(std::vector<float>(kCount));
      const std::jthread breaker([&] {
        if (r.rank == round % r.size) resetConnections([] { return true; });
      });
      EXPECT_TRUE(round % 2 != 0 || r.sumsCorrectly(r.gpu, kCount));
      const std::vector<CudaSend> sends = {{sent, next}};
      const std::vector<CudaReceive> receives = {{received, previous}};
      r.gpu.sendReceive(sends, receives, r.stream);
      EXPECT_TRUE(r.get<float>(received) == patternOf<float>(previous, kCount));
    }
    r.world.barrier();
    EXPECT_TRUE(r.sumsCorrectly(r.gpu, kCount));
    r.world.barrier();
  });
}

// Called once the rank's stream has run past a failed call.
void expectPromptRelease(const Rank& r, Moment due) {
  const auto late = (std::chrono::steady_clock::now() - due) / 1ms;
  EXPECT_LT(late, 1000);
  fmt::print("{}: rank {} released after {} ms\n",
             testing::UnitTest::GetInstance()->current_test_info()->name(), r.rank, late);
}

// The error of an allreduce that must fail. If it got as far as the stream, its output is NaN, and
// kernels can see that it failed. `due` is read once the stream has run past the call.
template <class Kind>
std::string failedAllreduce(Rank& r, CudaCommunicator& gpu, std::size_t count,
                            const std::atomic<Moment>& due) {
  const Array data = r.put(patternOf<float>(r.rank, count));
  return errorOf<Kind>([&] {
    gpu.allreduce(data, r.stream);
    r.rig.synchronize(r.stream);
    expectPromptRelease(r, due);
    const std::vector<float> result = r.get<float>(data);
    EXPECT_TRUE(std::ranges::all_of(result, [](float value) { return std::isnan(value); }));
    EXPECT_NE(r.get<std::uint64_t>(std::span(gpu.failureFlag(), 1))[0], 0U);
    gpu.check();
  });
}

// The same, for a fault that is due `dueIn` from now.
template <class Kind>
std::string failedAllreduce(Rank& r, CudaCommunicator& gpu, std::size_t count,
                            std::chrono::milliseconds dueIn = 0ms) {
  const std::atomic<Moment> due = std::chrono::steady_clock::now() + dueIn;
  return failedAllreduce<Kind>(r, gpu, count, due);
}

// Runs `body` on a communicator of its own for each count, and then shows that the device works.
void runWithFailure(const Setting& setting,
                    const std::function<void(Rank&, CudaCommunicator&, std::size_t)>& body) {
  if (setting.size == 1) GTEST_SKIP() << "needs a peer";
  runOn(setting, [&](Rank& r) {
    for (const std::size_t count : kCounts) {
      CudaCommunicator failing = r.join();
      r.world.barrier();
      body(r, failing, count);
      r.world.barrier();
    }
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

TEST_P(Promises, EndTheirWaitsOnAbort) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const std::jthread order = r.holdBack(1, gpu);
    if (r.rank == 1) return gpu.abort("out of coffee");
    const auto isExpected = AllOf(HasSubstr("rank 1"), HasSubstr("out of coffee"));
    EXPECT_THAT(failedAllreduce<AbortError>(r, gpu, count), isExpected);
    EXPECT_THAT(errorOf<AbortError>([&] { gpu.barrier(r.stream); }), isExpected);
  });
}

TEST_P(Promises, NameTheRankThatHasNotCalled) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    if (r.rank == 1) return;
    gpu.setTimeout(r.rank == 0 ? 50ms : 30s);
    EXPECT_THAT(failedAllreduce<TimeoutError>(r, gpu, count, 50ms),
                testing::ContainsRegex("rank 1 \\(.*\\) is alive but has not|ranks 1"));
  });
}

TEST_P(Promises, NameTheRankThatHasLeft) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    if (r.rank == 1) {
      const CudaCommunicator leaving = std::move(gpu);
      return;
    }
    EXPECT_THAT(failedAllreduce<PeerError>(r, gpu, count),
                AllOf(HasSubstr("rank 1"), HasSubstr("left")));
  });
}

// Where kernels run one at a time, any wait of a failed one for the others adds up.
TEST_P(Promises, ReleaseManyThreadsAsSoonAsTwo) {
  Setting many = GetParam();
  if (!many.isSerialised || many.isProcesses) GTEST_SKIP() << "kernels run side by side here";
  many.size = 5;
  std::atomic<Moment> abortedAt;
  runWithFailure(many, [&](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const std::jthread order = r.holdBack(1, gpu);
    if (r.rank == 1) {
      abortedAt = std::chrono::steady_clock::now();
      return gpu.abort("out of coffee");
    }
    EXPECT_THAT(failedAllreduce<AbortError>(r, gpu, count, abortedAt), HasSubstr("rank 1"));
  });
}

TEST_P(Promises, ShowBothCallsWhenRanksDisagree) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    EXPECT_THAT(failedAllreduce<MismatchError>(r, gpu, r.rank == 1 ? 99 : count),
                AllOf(HasSubstr("rank 1"), HasSubstr("allreduce of 99 float32"),
                      HasSubstr("allreduce of " + std::to_string(count) + " float32")));
  });
}

// The counts are in bytes, or with NCCL in elements.
TEST_P(Promises, FailAnAlltoallvOnEveryRankIfOnePairDisagrees) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const std::vector<std::size_t> sent(r.size, count);
    std::vector<std::size_t> expected = sent;
    if (r.rank == 1) ++expected[0];
    const Array input = r.put(std::vector<float>(count * r.size));
    const Array output = r.put(std::vector<float>(count * r.size + (r.rank == 1 ? 1 : 0)));
    const std::size_t unit = r.usesNccl() ? 1 : sizeof(float);
    EXPECT_THAT(errorOf<MismatchError>([&] {
                  gpu.alltoallv(input, sent, output, expected, r.stream);
                  EXPECT_TRUE(std::ranges::all_of(r.get<float>(output),
                                                  [](float value) { return std::isnan(value); }));
                  gpu.check();
                }),
                AllOf(HasSubstr(fmt::format("sends {} ", count * unit)),
                      HasSubstr(fmt::format("expects {}", (count + 1) * unit))));
  });
}

TEST_P(Promises, ShowBothLengthsWhenAMessageDoesNotFit) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const Array data = r.put(std::vector<float>(r.rank == 0 ? 99 : count));
    EXPECT_THAT(
        errorOf<MismatchError>([&] {
          if (r.rank == 0) gpu.send(data, 1, r.stream);
          if (r.rank == 1) gpu.receive(data, 0, r.stream);
          gpu.barrier(r.stream);
          r.rig.synchronize(r.stream);
          gpu.check();
        }),
        AllOf(HasSubstr("sends 396 bytes"), HasSubstr("expects " + std::to_string(4 * count))));
    r.rig.synchronize(r.stream);
  });
}

TEST_P(Promises, RefuseAMessageOfAnotherType) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const Array data = r.put(std::vector<float>(count));
    EXPECT_THAT(errorOf<MismatchError>([&] {
                  {
                    const ScopedCallLabel label({.type = r.rank == 0 ? 7U : 8U});
                    if (r.rank == 0) gpu.send(data, 1, r.stream);
                    if (r.rank == 1) gpu.receive(data, 0, r.stream);
                  }
                  gpu.barrier(r.stream);
                  r.rig.synchronize(r.stream);
                  gpu.check();
                }),
                HasSubstr("of another type"));
    r.rig.synchronize(r.stream);
  });
}

TEST_P(Promises, LeaveTheRootsDataAloneWhenABroadcastFails) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const Array data = r.put(patternOf<float>(r.rank, count));
    if (r.rank != 0) return;
    gpu.setTimeout(20ms);
    gpu.broadcast(data, 0, r.stream);
    EXPECT_TRUE(r.get<float>(data) == patternOf<float>(0, count));
    gpu.abort("done");
  });
}

TEST_P(Promises, LeaveARanksOwnPartAloneWhenAGatherInPlaceFails) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const std::vector<int> before = patternOf<int>(r.rank, count * r.size);
    const Array data = r.put(before);
    if (r.rank != 0) return;
    gpu.setTimeout(20ms);
    gpu.allgather(data, r.stream);
    std::vector<int> want(before.size());
    std::copy_n(before.begin(), count, want.begin());
    EXPECT_TRUE(r.get<int>(data) == want);
    EXPECT_THROW(gpu.check(), TimeoutError);
  });
}

TEST_P(Promises, PrintAnErrorThatWasNeverThrown) {
  if (GetParam().size == 1) GTEST_SKIP() << "needs a peer";
  runOn(GetParam(), [](Rank& r) {
    for (const bool isThrown : {false, true}) {
      std::optional failing = r.join();
      const Array data = r.put(patternOf<float>(r.rank, 100));
      r.world.barrier();
      if (r.rank == 0) {
        failing->setTimeout(20ms);
        failing->allreduce(data, r.stream);
        r.rig.synchronize(r.stream);
        if (isThrown) {
          EXPECT_THROW(failing->check(), TimeoutError);
        }
        testing::internal::CaptureStderr();
        failing.reset();
        const std::string printed = testing::internal::GetCapturedStderr();
        EXPECT_EQ(printed.find("allreduce #1 on rank 0") == std::string::npos, isThrown) << printed;
      }
      r.world.barrier();
    }
  });
}

TEST_P(Promises, ReachTheOwnersOfABufferAndNoOthers) {
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(std::vector<float>(30));
    const auto* const start = static_cast<const float*>(data.view.data());
    const detail::gpu::api::BufferRegistry whole(start, data.view.bytes());
    const detail::gpu::api::BufferRegistry before(start, 10 * sizeof(float));
    const detail::gpu::api::BufferRegistry after(start + 20, 10 * sizeof(float));
    r.gpu.allreduce(data.view.slice(10, 10), r.stream);
    r.rig.synchronize(r.stream);
    EXPECT_THAT(whole.statuses(),
                testing::ElementsAre(detail::gpu::group::CudaGroup::of(r.gpu).status()));
    EXPECT_FALSE(whole.isMarked());
    EXPECT_TRUE(before.isMarked() && after.isMarked());
  });
}

TEST_P(Promises, LeaveABufferUsableOnceTheirErrorHasBeenThrown) {
  runWithFailure(GetParam(), [](Rank& r, CudaCommunicator& gpu, std::size_t count) {
    const Array data = r.put(std::vector<float>(count));
    const detail::gpu::api::BufferRegistry uses(data.view.data(), data.view.bytes());
    const auto statusesAfterACallOn = [&](CudaCommunicator& communicator) {
      communicator.allreduce(data, r.stream);
      r.rig.synchronize(r.stream);
      r.world.barrier();
      return uses.statuses();
    };
    statusesAfterACallOn(gpu);
    gpu.abort("done");
    EXPECT_THAT(statusesAfterACallOn(r.gpu), testing::SizeIs(2));
    EXPECT_THROW(gpu.check(), AbortError);
    EXPECT_THAT(statusesAfterACallOn(r.gpu),
                testing::ElementsAre(detail::gpu::group::CudaGroup::of(r.gpu).status()));
  });
}

TEST_P(Promises, KeepAnErrorThatWasNeverThrownBeyondItsCommunicator) {
  if (GetParam().size == 1) GTEST_SKIP() << "needs a peer";
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(std::vector<float>(6));
    const detail::gpu::api::BufferRegistry uses(data.view.data(), data.view.bytes());
    {
      CudaCommunicator failing = r.join();
      try {
        const std::jthread order = r.holdBack(0, failing);
        failing.allreduce(data.view.slice(0, r.rank == 0 ? 5 : 6), r.stream);
      } catch (const MismatchError&) {
        EXPECT_TRUE(r.isHost()) << "only a rank with host buffers throws at once";
      }
      r.rig.synchronize(r.stream);
      r.world.barrier();
    }
    r.gpu.allreduce(data, r.stream);
    r.rig.synchronize(r.stream);
    if (r.isHost()) return;
    const auto checkAll = [&] {
      for (const auto& status : uses.statuses()) status->check();
    };
    EXPECT_THAT(errorOf<MismatchError>(checkAll), HasSubstr("rank 0"));
  });
}

// A program's check may need a lock, such as Python's, that a thread holds while it asks.
TEST(InterruptChecks, MayAskAboutTheCommunicatorThatRunsThem) {
  std::shared_ptr<const detail::gpu::api::CudaStatus> status;
  int checks = 0;
  Options options = testOptions();
  options.interruptCheck = [&] { checks += status && status->isIdle() ? 1 : 0; };
  const auto body = [&](Communicator& world) {
    const CudaCommunicator gpu = CudaCommunicator::onHost(world);
    status = detail::gpu::group::CudaGroup::of(gpu).status();
    status->checkForInterrupt();
    EXPECT_EQ(checks, 1);
    status.reset();
  };
  runRanks(1, Placement::kOneHost, body, options);
}

// How an error names the process of rank 1. A collective.
std::string nameOfRankOne(Rank& r, pid_t& pid) {
  pid = getpid();
  r.world.broadcast(std::span(&pid, 1), 1);
  return fmt::format("rank 1 \\(.+, pid {}\\)", pid);
}

// As a data loader's worker does, it outlives this process. It ends by itself if nobody ends it.
pid_t forkIdler() {
  const pid_t child = fork();
  if (child != 0) return child;
  sleep(10);
  _exit(0);
}

TEST_P(CudaPromises, TellThatAPeerIsFrozen) {
  if (!GetParam().isProcesses) GTEST_SKIP() << "needs processes";
  runOn(GetParam(), [](Rank& r) {
    pid_t frozen = 0;
    const std::string name = nameOfRankOne(r, frozen);
    r.world.barrier();
    if (r.rank == 1) {
      const pid_t child = forkIdler();
      raise(SIGSTOP);
      kill(child, SIGKILL);
      return static_cast<void>(waitpid(child, nullptr, 0));
    }
    r.gpu.setTimeout(r.rank == 0 ? 500ms : 30s);
    EXPECT_THAT(failedAllreduce<TimeoutError>(r, r.gpu, 1001, 500ms),
                AllOf(HasSubstr("allreduce"), testing::ContainsRegex(name + " is frozen")));
    if (r.rank == 0) kill(frozen, SIGCONT);
  });
}

// The kill falls anywhere in a row of calls.
TEST_P(CudaKills, LetTheOthersGoOn) {
  const auto body = [](Rank& r) {
    pid_t victim = 0;
    const std::string name = nameOfRankOne(r, victim);
    const Array input = r.put(patternOf<float>(r.rank, kCounts[1]));
    const Array output = r.put(std::vector<float>(kCounts[1]));
    const std::vector<float> sums = sumOfPatterns<float>(r.size, kCounts[1]);
    pid_t orphan = r.rank == 1 ? forkIdler() : 0;
    r.world.broadcast(std::span(&orphan, 1), 1);
    Moment due = std::chrono::steady_clock::now() + 300ms;
    r.world.broadcast(std::span(&due, 1), 1);
    const std::jthread killer([&] {
      if (r.rank != 1) return;
      std::this_thread::sleep_until(due);
      if (testing::UnitTest::GetInstance()->Failed()) _exit(1);
      raise(SIGKILL);
    });
    const std::string error = errorOf<PeerError>([&] {
      while (std::chrono::steady_clock::now() < due + 5s) {
        r.gpu.allreduce(input, output, r.stream);
        if (const std::vector<float> result = r.get<float>(output); result != sums) {
          EXPECT_TRUE(std::ranges::all_of(result, [](float value) { return std::isnan(value); }));
          r.gpu.check();
          FAIL() << "wrong sums, and no error";
        }
      }
    });
    r.rig.synchronize(r.stream);
    expectPromptRelease(r, due);
    EXPECT_THAT(error, AllOf(HasSubstr("allreduce"), testing::ContainsRegex(name + " died")));
    if (r.rank == 0) {
      EXPECT_EQ(kill(orphan, SIGKILL), 0) << "the child should have been alive";
    }

    Communicator survivors = r.world.shrink();
    Rank shrunk{r.setting, survivors, r.rig};
    EXPECT_TRUE(shrunk.sumsCorrectly(shrunk.gpu));
  };
  // The harness's closing barrier needs the dead rank.
  EXPECT_THAT(errorOf<PeerError>([&] { runOn(GetParam(), body); }), HasSubstr("barrier"));
}

}  // namespace
}  // namespace wigwag::test
