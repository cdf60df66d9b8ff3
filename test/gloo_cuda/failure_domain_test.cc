// The output of a failed call never reaches a peer through a healthy communicator.

#include <gmock/gmock.h>

#include <array>
#include <functional>
#include <optional>

#include "test/gloo_cuda/rig.h"

namespace wigwag::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Rank 0 has a second communicator, of itself alone, which no other rank hears of.
struct TwoGroups {
  explicit TwoGroups(Rank& r)
      : healthy(r.rig.join(r.world, &domain)), alone(r.world.split(r.rank)) {
    if (r.rank == 0) failing = r.rig.join(*alone, &domain);
    r.world.barrier();
  }

  // Of a call on the failing communicator that runs now, though it has been aborted since.
  void failOnRankZero(Rank& r, const Array& data) {
    if (r.rank != 0) return;
    const Rig::Graph call = r.rig.capture(r.stream, [&] { failing->allreduce(data, r.stream); });
    domain.fail(domain.epoch(), std::make_exception_ptr(PeerError("rank 9 died")));
    call(r.stream);
  }

  std::string errorOfDomain() const {
    return errorOf<Error>([&] {
      if (const std::exception_ptr error = domain.error()) std::rethrow_exception(error);
    });
  }

  CudaFailureDomain domain;
  CudaCommunicator healthy;
  std::optional<Communicator> alone;
  std::optional<CudaCommunicator> failing;
};

bool onlyEnqueues(const Setting& setting) {
  return setting.size > 1 && (!setting.isSerialised || setting.hasOwnGpus) && !setting.hasHostRank;
}

TEST(FailureDomains, KeepOnlyTheErrorsThatCanStillBeAskedFor) {
  const CudaFailureDomain domain;
  const auto alive = std::make_shared<int>();
  for (CudaFailureDomain::Epoch epoch = 0; epoch < 600; ++epoch) {
    const std::exception_ptr error = std::make_exception_ptr(alive);
    domain.fail(epoch, error);
    domain.advanceFrom(epoch);
    ASSERT_EQ(domain.error(), error);
  }
  EXPECT_LE(alive.use_count(), 3);
}

TEST_P(Promises, FailAHealthyCommunicatorsCallBehindAFailedOne) {
  if (!onlyEnqueues(GetParam())) GTEST_SKIP() << "needs peers, and calls that only enqueue";
  runOn(GetParam(), [](Rank& r) {
    for (const std::size_t count : kCounts) {
      const CudaFailureDomain domain;
      CudaCommunicator failing = r.rig.join(r.world, &domain);
      CudaCommunicator healthy = r.rig.join(r.world, &domain);
      r.world.barrier();
      const Array data = r.put(patternOf<int>(r.rank, count));
      r.world.barrier();
      if (r.rank == 0) failing.allreduce(data, r.stream);
      if (r.rank == 0) healthy.allreduce(data, r.stream);
      EXPECT_EQ(domain.failedEpochs(), 0U);
      EXPECT_EQ(domain.isIdle(), r.rank != 0);
      r.world.barrier();
      if (r.rank == 1) failing.abort("out of coffee");
      const std::string error = errorOf<AbortError>([&] {
        if (r.rank != 0) healthy.allreduce(data, r.stream);
        EXPECT_TRUE(r.get<int>(data) == std::vector<int>(count) || r.usesNccl())
            << "zeros, as safe indices";
        EXPECT_EQ(domain.failedEpochs(), 1U);
        EXPECT_TRUE(domain.isIdle());
        std::rethrow_exception(domain.error());
      });
      EXPECT_THAT(error, r.rank == 0 ? AllOf(HasSubstr("rank 1"), HasSubstr("out of coffee"))
                                     : AllOf(HasSubstr("rank 0"), HasSubstr("another group")));
      r.world.barrier();
    }
  });
}

TEST_P(Promises, LeaveTheNextEpochToTheCommunicatorsThatHaveNotFailed) {
  if (!onlyEnqueues(GetParam())) GTEST_SKIP() << "needs peers, and calls that only enqueue";
  runOn(GetParam(), [](Rank& r) {
    TwoGroups groups(r);
    const Array data = r.put(patternOf<float>(r.rank, 100));
    groups.domain.advanceFrom(0);
    EXPECT_EQ(groups.domain.epoch(), 0U) << "nothing has failed";
    groups.failOnRankZero(r, data);
    r.rig.synchronize(r.stream);
    if (r.rank == 0) {
      EXPECT_EQ(groups.errorOfDomain(), "rank 9 died");
      groups.domain.advanceFrom(0);
      groups.domain.advanceFrom(0);
      EXPECT_EQ(groups.domain.epoch(), 1U);
    }
    EXPECT_TRUE(r.sumsCorrectly(groups.healthy));
    EXPECT_EQ(groups.domain.failedEpochs(), r.rank == 0 ? 1U : 0U);
    r.world.barrier();
  });
}

TEST_P(Promises, CountTheLaunchOfAnEarlierEpochsGraphAsANewFailure) {
  if (!onlyEnqueues(GetParam())) GTEST_SKIP() << "needs peers, and calls that only enqueue";
  runOn(GetParam(), [](Rank& r) {
    TwoGroups groups(r);
    if (r.rank == 0) {
      const Array data = r.put(patternOf<float>(r.rank, 100));
      const Rig::Graph graph =
          r.rig.capture(r.stream, [&] { groups.failing->allreduce(data, r.stream); });
      EXPECT_FALSE(groups.domain.isIdle());
      groups.domain.fail(0, std::make_exception_ptr(PeerError("rank 9 died")));
      groups.domain.advanceFrom(0);
      graph(r.stream);
      r.rig.synchronize(r.stream);
      EXPECT_EQ(groups.domain.failedEpochs(), 2U);
      EXPECT_THAT(groups.errorOfDomain(), HasSubstr("must be captured again"));
    }
    r.world.barrier();
  });
}

}  // namespace
}  // namespace wigwag::test
