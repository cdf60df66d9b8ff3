// When the calls run: streams and graphs.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "test/gloo_cuda/rig.h"
#include "test/gloo_cuda/user_kernels.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

void copyLater(Rank& r, const Array& to, const Array& from, std::chrono::milliseconds delay,
               cudaStream_t stream) {
  r.rig.copyLater(to.view.data(), from.view.data(), to.view.bytes(), delay, stream);
}

TEST_P(Promises, RunBetweenASlowProducerAndItsConsumer) {
  runOn(GetParam(), [](Rank& r) {
    for (const std::size_t count : kCounts) {
      const Array source = r.put(patternOf<float>(r.rank, count));
      const Array data = r.put(vectorOf<float>(count));
      const Array consumed = r.put(vectorOf<float>(count));
      copyLater(r, data, source, 10ms * (r.rank + 1), r.stream);
      r.gpu.allreduce(data, r.stream);
      copyLater(r, consumed, data, 0ms, r.stream);
      copyLater(r, data, source, 0ms, r.stream);  // no peer may still be reading it
      EXPECT_TRUE(areEqual(r.get<float>(consumed), sumOfPatterns<float>(r.size, count)));
    }
  });
}

TEST_P(CudaPromises, LeaveRoomForOtherStreamsBehindAKernelThatLetsThemStartEarly) {
  const Setting& setting = GetParam();
  if (setting.isSerialised || setting.hasHostRank || setting.size > 2) {
    GTEST_SKIP() << "needs two hardware queues for each rank";
  }
  runOn(setting, [](Rank& r) {
    constexpr std::size_t kCount = 2 << 20;  // enough for blocks that fill the GPU
    const Array data = r.put(patternOf<float>(r.rank, kCount));
    const Array sums = r.put(std::vector<float>(kCount));
    const Array copied = r.put(std::vector<float>(kCount));
    const Array one = r.put(std::vector{1});
    const cudaStream_t other = r.rig.newStream();
    const auto expectRoomBeside = [&](const char* what, const auto& call) {
      call();  // NCCL may block in its first call, while it connects
      r.rig.synchronize(r.stream);
      r.world.barrier();
      const Array flag = r.put(std::vector{0});
      const Array seen = r.put(std::vector{0});
      r.world.barrier();
      ASSERT_EQ(launchAwaitFlag(static_cast<int*>(flag.view.data()),
                                static_cast<int*>(seen.view.data()), r.stream),
                cudaSuccess);
      call();
      std::this_thread::sleep_for(20ms);
      copyLater(r, flag, one, 0ms, other);
      EXPECT_EQ(r.get<int>(seen)[0], 1) << what;
      r.rig.synchronize(other);
    };
    expectRoomBeside("allreduce", [&] { r.gpu.allreduce(data, sums, r.stream); });
    expectRoomBeside("a message to the rank itself", [&] {
      const CudaSend send = {sums, r.rank};
      const CudaReceive receive = {copied, r.rank};
      r.gpu.sendReceive({&send, 1}, {&receive, 1}, r.stream);
    });
    EXPECT_TRUE(areEqual(r.get<float>(copied), sumOfPatterns<float>(r.size, kCount)));
  });
}

TEST_P(Promises, ReturnBeforeThePeersHaveCalled) {
  if (GetParam().isSerialised) GTEST_SKIP() << "calls block here";
  runOn(GetParam(), [](Rank& r) {
    for (const std::size_t count : kCounts) {
      const Array data = r.put(patternOf<float>(r.rank, count));
      if (r.rank == 0) r.gpu.allreduce(data, r.stream);
      r.world.barrier();
      if (r.rank != 0) r.gpu.allreduce(data, r.stream);
      EXPECT_TRUE(areEqual(r.get<float>(data), sumOfPatterns<float>(r.size, count)));
    }
  });
}

TEST_P(Promises, KeepTheirOrderAcrossStreams) {
  runOn(GetParam(), [](Rank& r) {
    const cudaStream_t other = r.rig.newStream();
    const Array source = r.put(patternOf<float>(r.rank, 1001));
    const Array data = r.put(std::vector<float>(1001));
    copyLater(r, data, source, r.rank == 0 ? 20ms : 0ms, other);
    r.gpu.allreduce(data, other);
    r.gpu.allreduce(data, r.stream);
    EXPECT_EQ(r.get<float>(data), times(sumOfPatterns<float>(r.size, 1001), r.size));
    r.gpu.check();
  });
}

// A rank that is ahead fills slots for its next call while its peers still read those of the last.
TEST_P(Promises, KeepCallsOfEveryKindApartWhenNothingLiesBetweenThem) {
  runOn(GetParam(), [](Rank& r) {
    constexpr std::size_t kLengths[] = {30'000, 150'000, 70'000, 210'000, 100};
    const int previous = (r.rank + r.size - 1) % r.size;
    std::vector<Array> arrays;
    for (int call = 0; call < 40; ++call) {
      arrays.push_back(r.put(times(patternOf<float>(r.rank, kLengths[call % 5]), call + 1)));
    }
    const Array received = r.put(vectorOf<float>(kLengths[1]));
    for (int call = 0; call < 40; ++call) {
      if (call % 4 == 0) r.gpu.allreduce(arrays[call], r.stream, Reduction::premultipliedSum(2));
      if (call % 2 == 1) r.gpu.allreduce(arrays[call], r.stream);
      if (call % 4 == 2) r.gpu.broadcast(arrays[call], call / 4 % r.size, r.stream);
      if (call % 5 != 1) continue;
      const CudaSend send{arrays[call], (r.rank + 1) % r.size};
      const CudaReceive receive{received, previous};
      r.gpu.sendReceive({&send, 1}, {&receive, 1}, r.stream);
    }
    for (int call = 0; call < 40; ++call) {
      const std::size_t count = kLengths[call % 5];
      const std::vector<float> unit = call % 4 == 2 ? patternOf<float>(call / 4 % r.size, count)
                                                    : sumOfPatterns<float>(r.size, count);
      EXPECT_TRUE(
          areEqual(r.get<float>(arrays[call]), times(unit, (call + 1) * (call % 4 == 0 ? 2 : 1))))
          << "call " << call;
    }
    EXPECT_TRUE(areEqual(r.get<float>(received), r.get<float>(arrays[36])));
  });
}

// Every round takes the hardware queues away from the ranks' streams, which then all need one at
// the same moment. In some rounds a rank is too late to be waited for, or sends a message first.
TEST_P(CudaPromises, RunAfterMoreStreamsThanQueuesHaveBeenUsed) {
  const Setting& setting = GetParam();
  if (setting.isProcesses || setting.isSerialised || setting.size == 1) {
    GTEST_SKIP() << "no kernel here waits for another of its process";
  }
  runOn(GetParam(), [](Rank& r) {
    std::vector<cudaStream_t> others(12 / r.size);
    std::ranges::generate(others, [&] { return r.rig.newStream(); });
    const Array source = r.put(patternOf<float>(r.rank, 100));
    const Array data = r.put(std::vector<float>(100));
    const Array consumed = r.put(std::vector<float>(100));
    for (int round = 0; round < 400; ++round) {
      for (const cudaStream_t other : others) {
        copyLater(r, data, source, 0ms, other);
        r.rig.synchronize(other);
      }
      r.world.barrier();
      if (round % 50 == 0 && r.rank == 1) std::this_thread::sleep_for(2ms + round * 1us);
      if (round % 2 == 1) copyLater(r, data, source, 0ms, r.stream);
      if (round % 7 == 0 && r.rank == 0) r.gpu.send(source, 1, r.stream);
      if (round % 7 == 0 && r.rank == 1) r.gpu.receive(consumed, 0, r.stream);
      r.gpu.allreduce(data, r.stream);
      copyLater(r, consumed, data, 0ms, r.stream);
      ASSERT_EQ(r.get<float>(consumed), sumOfPatterns<float>(r.size, 100)) << "round " << round;
    }
  });
}

// The later ranks give up waiting for the last, while the first is held inside the driver.
TEST_P(CudaPromises, LetRanksComeLateWhileTheFirstIsBlockedInCuda) {
  const Setting& setting = GetParam();
  if (setting.isProcesses || setting.isSerialised || setting.size == 1) {
    GTEST_SKIP() << "no kernel here waits for another of its process";
  }
  runOn(setting, [](Rank& r) {
    const Array source = r.put(patternOf<float>(r.rank, 100));
    const Array data = r.put(std::vector<float>(100));
    // A copy to pageable memory blocks, and so does a launch once the queue is full.
    for (const int calls : {1, 1500}) {
      r.world.barrier();
      std::this_thread::sleep_for(r.rank * 50ms);
      for (int call = 0; call < calls; ++call) r.gpu.allreduce(source, data, r.stream);
      std::vector<float> sums(100);
      if (!r.isHost())
        cudaMemcpyAsync(sums.data(), data.view.data(), 400, cudaMemcpyDefault, r.stream);
      EXPECT_EQ(r.get<float>(data), sumOfPatterns<float>(r.size, 100)) << calls << " calls";
    }
  });
}

TEST_P(Promises, LetAnotherStreamWaitForTheirTicket) {
  runOn(GetParam(), [](Rank& r) {
    const cudaStream_t other = r.rig.newStream();
    const Array source = r.put(patternOf<float>(r.rank, 1001));
    const Array data = r.put(std::vector<float>(1001));
    copyLater(r, data, source, 20ms, other);
    r.gpu.allreduce(data, other);
    r.gpu.await(r.gpu.ticket(), r.stream);
    EXPECT_EQ(r.get<float>(data), sumOfPatterns<float>(r.size, 1001));
    EXPECT_THROW(r.gpu.await(r.gpu.ticket() + 1, r.stream), ArgumentError);
  });
}

TEST_P(Promises, ReplayFromGraphsAmongOtherCalls) {
  if (GetParam().isSerialised) GTEST_SKIP() << "calls cannot be captured here";
  runOn(GetParam(), [](Rank& r) {
    const cudaStream_t side = r.rig.newStream();
    const Array small = r.put(std::vector<float>(kCounts[0]));
    const Array large = r.put(vectorOf<float>(kCounts[1]));
    const Array passed = r.put(std::vector<float>(kCounts[0]));
    std::vector<std::size_t> counts(r.size, 0);
    counts.back() = 7;
    const Array gathered = r.put(std::vector<float>(7));
    const Rig::Graph first = r.rig.capture(r.stream, [&, counts] {
      r.rig.follow(side, r.stream);
      r.gpu.allreduce(small, r.stream);
      r.gpu.allgatherv(small.view.slice(0, counts[r.rank]), gathered, counts, side);
      r.rig.follow(r.stream, side);
    });
    const Rig::Graph second = r.rig.capture(r.stream, [&] {
      const CudaSend send{large.view.slice(0, kCounts[0]), (r.rank + 1) % r.size};
      const CudaReceive receive{passed, (r.rank + r.size - 1) % r.size};
      r.gpu.sendReceive({&send, 1}, {&receive, 1}, r.stream);
      r.gpu.allreduce(large, r.stream);
    });
    const std::vector<float> own = patternOf<float>(r.rank, kCounts[1]);
    const std::vector<float> sums = sumOfPatterns<float>(r.size, kCounts[1]);
    for (int round = 1; round <= 3; ++round) {
      const std::vector<float> values = times(own, round);
      r.rig.copyNow(small.view.data(), values.data(), small.view.bytes(), r.stream);
      r.rig.copyNow(large.view.data(), values.data(), large.view.bytes(), r.stream);
      r.world.barrier();
      first(r.stream);
      if (round != 2) r.gpu.allreduce(small, r.stream);
      second(r.stream);
      EXPECT_EQ(r.get<float>(small),
                times(sumOfPatterns<float>(r.size, kCounts[0]), round * (round != 2 ? r.size : 1)));
      EXPECT_EQ(r.get<float>(gathered), times(sumOfPatterns<float>(r.size, 7), round));
      EXPECT_EQ(r.get<float>(passed),
                times(patternOf<float>((r.rank + r.size - 1) % r.size, kCounts[0]), round));
      EXPECT_TRUE(areEqual(r.get<float>(large), times(sums, round)));
    }
    r.gpu.check();
  });
}

TEST_P(Promises, LetAGraphOutliveItsCommunicator) {
  if (GetParam().isSerialised || GetParam().hasHostRank) GTEST_SKIP() << "not all can capture";
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(patternOf<float>(r.rank, 1001));
    Rig::Graph graph;
    {
      CudaCommunicator brief = r.join();
      graph = r.rig.capture(r.stream, [&] { brief.allreduce(data, r.stream); });
    }
    r.world.barrier();
    graph(r.stream);
    graph(r.stream);
    EXPECT_EQ(r.get<float>(data), times(sumOfPatterns<float>(r.size, 1001), r.size));
  });
}

TEST_P(Promises, RefuseACaptureWhereCallsBlock) {
  if (!GetParam().isSerialised || GetParam().isProcesses || cudaDeviceCount() > 1) {
    GTEST_SKIP() << "calls can be captured here";
  }
  runOn(GetParam(), [](Rank& r) {
    r.rig.capture(r.stream, [&] {
      EXPECT_THAT(errorOf<ArgumentError>([&] { r.gpu.barrier(r.stream); }),
                  HasSubstr("cannot be captured"));
    });
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

TEST_P(Promises, GiveNoPeerAMixOfTwoGraphsThatRunAtOnce) {
  if (GetParam().isSerialised || GetParam().hasHostRank) GTEST_SKIP() << "not all can capture";
  runOn(GetParam(), [](Rank& r) {
    constexpr std::size_t kCount = 20'000;
    const cudaStream_t other = r.rig.newStream();
    const Array ones = r.put(std::vector(kCount, 1.0F));
    const Array tens = r.put(std::vector(kCount, 10.0F));
    const Rig::Graph first = r.rig.capture(r.stream, [&] { r.gpu.allreduce(ones, r.stream); });
    const Rig::Graph second = r.rig.capture(other, [&] { r.gpu.allreduce(tens, other); });
    r.world.barrier();
    if (r.rank != 0) copyLater(r, ones, ones, 150ms, r.stream);
    first(r.stream);
    std::this_thread::sleep_for(30ms);
    if (r.rank == 0) second(other);
    const std::vector<float> sums = r.get<float>(ones);
    EXPECT_TRUE(std::isnan(sums[0]) || std::ranges::count(sums, sums[0]) == kCount);
    r.world.barrier();
    r.gpu.abort("done");
    r.rig.synchronize(other);
  });
}

TEST_P(Promises, NoticeTwoGraphsThatRunAtOnce) {
  if (GetParam().isSerialised || GetParam().size == 1) GTEST_SKIP() << "nothing can overlap here";
  runOn(GetParam(), [](Rank& r) {
    if (r.rank != 0) return;
    const cudaStream_t other = r.rig.newStream();
    const Rig::Graph first = r.rig.capture(r.stream, [&] { r.gpu.barrier(r.stream); });
    const Rig::Graph second = r.rig.capture(other, [&] { r.gpu.barrier(other); });
    first(r.stream);
    second(other);
    r.rig.synchronize(r.stream);
    r.rig.synchronize(other);
    EXPECT_THAT(errorOf<AbortError>([&] { r.gpu.check(); }), HasSubstr("at the same time"));
  });
}

}  // namespace
}  // namespace wigwag::test
