// Real communicators over a provider that the library knows nothing of, and that injects faults.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <latch>

#include "communicator/group.h"
#include "core/wait.h"
#include "test/support/ranks.h"
#include "test/support/test_clock.h"
#include "test/transport/faulty_provider.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::communicator::Group;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

class FaultyLinks : public testing::TestWithParam<Placement> {
 protected:
  // No rank leaves before all have finished, so an error is never the effect of a departure.
  void run(int size, const std::function<void(Communicator&)>& body) {
    std::latch finished(size);
    runFaultyRanks(
        std::span(faults_).first(size),
        [](int rank) { return place(testOptions(), GetParam(), rank); },
        [&](Communicator& world) {
          EXPECT_NO_THROW(body(world));
          finished.arrive_and_wait();
        });
  }

  static void expectSum(Communicator& world, std::size_t count) {
    auto values = patternOf<double>(world.rank(), count);
    world.allreduce(std::span(values));
    EXPECT_TRUE(values == sumOfPatterns<double>(world.size(), count));
  }

  std::array<LinkFaults, 3> faults_;
};

INSTANTIATE_TEST_SUITE_P(, FaultyLinks, testing::Values(Placement::kShmLinks, Placement::kTcp),
                         testing::PrintToStringParamName());

TEST_P(FaultyLinks, CarryAGroupAndItsSubgroups) {
  run(3, [](Communicator& world) {
    expectSum(world, 1001);
    Communicator reversed = world.split(0, -world.rank()).value();
    expectSum(reversed, 1001);
    EXPECT_EQ(Group::of(reversed).transportTo((reversed.rank() + 1) % 3),
              GetParam() == Placement::kTcp ? "faulty tcp" : "faulty shm");
  });
}

TEST_P(FaultyLinks, AreAskedToRegisterBuffersAndLargeCallsOnly) {
  run(2, [&](Communicator& world) {
    const LinkFaults& own = faults_.at(world.rank());
    expectSum(world, 1001);
    EXPECT_EQ(own.callRegistrations, 0);
    expectSum(world, 100'001);
    EXPECT_GT(own.callRegistrations, 0);
    EXPECT_EQ(own.registrations, 0);

    const std::vector<int> values(10);
    Registration held = world.registerBuffer(std::span(values));
    EXPECT_GT(own.registrations, 0);
    held = {};
    EXPECT_EQ(own.registrations, 0);
  });
}

TEST_P(FaultyLinks, ThatDifferInCostGiveAllRanksTheSlowest) {
  faults_[0].cost = {2e-6, 1e-6, 50e9};
  faults_[1].cost = {40e-6, 2e-6, 1e9};
  faults_[2].cost = {40e-6, 3e-6, 2e9};
  run(3, [](Communicator& world) {
    const detail::LinkCost agreed = Group::of(world).topology().remote;
    EXPECT_EQ(std::tie(agreed.latency, agreed.overhead, agreed.bandwidth),
              std::tuple(40e-6, 2e-6, 1e9));
    for (std::size_t count = 1; count < 300'000; count *= 8) expectSum(world, count);
  });
}

// Headers and elements are cut at every offset.
TEST_P(FaultyLinks, WithShortReadsAndWritesChangeNoResult) {
  run(3, [&](Communicator& world) {
    for (const std::size_t most : {1, 13, 5000}) {
      faults_.at(world.rank()).mostBytesPerCall = most;
      const std::size_t count = 40 * most + 1;
      expectSum(world, count);

      const int previous = (world.rank() + 2) % 3;
      const std::vector<int> sent = patternOf<int>(world.rank(), count);
      std::vector<int> received(count);
      const Request request = world.sendAsync(std::span(sent), (world.rank() + 1) % 3);
      world.receive(std::span(received), previous);
      request.wait();
      EXPECT_TRUE(received == patternOf<int>(previous, count));
    }
  });
}

TEST_P(FaultyLinks, ThatStallAndResumeOnlyDelayACall) {
  faults_[0].stallAt = 50'001;
  run(2, [&](Communicator& world) {
    auto values = patternOf<double>(world.rank(), 100'001);
    const Request request = world.allreduceAsync(std::span(values));
    if (world.rank() == 0) {
      EXPECT_TRUE(detail::waitUntil([&] { return faults_[0].hasStalled.load(); },
                                    detail::deadlineAfter(60s)));
      EXPECT_FALSE(request.isDone());
      faults_[0].resume();
    }
    request.wait();
    EXPECT_TRUE(values == sumOfPatterns<double>(2, values.size()));
  });
}

TEST_P(FaultyLinks, ThatStallForGoodTimeOutAndCallNobodyDead) {
  useTestClock();
  faults_[0].stallAt = 50'001;
  std::latch started(2);
  run(2, [&](Communicator& world) {
    world.setTimeout(5s);
    auto values = patternOf<double>(world.rank(), 100'001);
    const Request request = world.allreduceAsync(std::span(values));
    started.arrive_and_wait();
    detail::waitUntil([&] { return faults_[0].hasStalled || request.isDone(); });
    for (detail::Waiter waiter(detail::Deadline::max()); !request.isDone(); waiter.pause())
      advanceClock(10ms);
    EXPECT_THAT([&] { request.wait(); }, ThrowsMessage<TimeoutError>(Not(HasSubstr("died"))));
  });
}

}  // namespace
}  // namespace wigwag::test
