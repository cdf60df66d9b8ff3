// GPU calls in a job's status.

#include <gmock/gmock.h>

#include <thread>

#include "test/gloo_cuda/rig.h"
#include "test/support/processes.h"

namespace wigwag::test {
namespace {

using testing::ContainsRegex;

bool shows(const Communicator& world, const std::string& pattern) {
  return testing::Matches(ContainsRegex(pattern))(world.status().json());
}

void awaitStatus(const Communicator& world, const std::string& pattern) {
  waitUntil([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return shows(world, pattern);
  });
}

TEST_P(Promises, ShowWhomTheirCallsWaitFor) {
  if (GetParam().size == 1) GTEST_SKIP() << "needs a peer";
  runOn(GetParam(), [](Rank& r) {
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
    if (r.rank == 1) {
      awaitStatus(r.world, R"("the world on the GPU"[^{]*"waiting_for":.1.,"waits":..)"
                           R"("call":"call #2 .allreduce of 1001 float32 with sum.")");
      EXPECT_THAT(r.world.status(StatusDetail::kCalls).trace(),
                  testing::HasSubstr("waiting for rank 1"));
    }
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));

    const Array message = r.put(patternOf<float>(r.rank, 100));
    if (r.rank == 0) r.gpu.receive(message, 1, r.stream);
    if (r.rank == 1) {
      awaitStatus(r.world,
                  R"("the world on the GPU"[^{]*"waiting_for":.1.,"waits":.."call":"a receive")");
      r.gpu.send(message, 0, r.stream);
    }
    if (r.rank < 2) {
      EXPECT_EQ(r.get<float>(message), patternOf<float>(1, 100));
    }
  });
}

// Rank 1 enqueues each call on time, but behind a kernel that takes long.
TEST_P(Promises, CountACallAsLateByWhenItRan) {
  const Setting& setting = GetParam();
  if (setting.size == 1 || setting.isSerialised || setting.hasHostRank)
    GTEST_SKIP() << "needs calls that only enqueue";
  runOn(setting, [](Rank& r) {
    const Array from = r.put(patternOf<float>(r.rank, 1));
    const Array to = r.put(patternOf<float>(r.rank, 1));
    const Array values = r.put(patternOf<float>(r.rank, 100));
    std::array isShown{false};
    for (int round = 0; round < 100 && !isShown[0]; ++round) {
      if (r.rank == 1)
        r.rig.copyLater(to.view.data(), from.view.data(), sizeof(float),
                        std::chrono::milliseconds(150), r.stream);
      r.gpu.allreduce(values, r.stream, ReduceOp::kMax);
      r.rig.synchronize(r.stream);
      isShown[0] =
          r.rank == 0 &&
          shows(
              r.world,
              R"(on the GPU".*"group_rank":1,[^}]*"delay_caused_seconds":(0\.[1-9]|[1-9][.0-9]*,))");
      r.world.broadcast(std::span(isShown), 0);
    }
    EXPECT_TRUE(isShown[0]);
  });
}

}  // namespace
}  // namespace wigwag::test
