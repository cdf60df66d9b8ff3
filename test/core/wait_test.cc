#include "core/wait.h"

#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <stdexcept>
#include <thread>

#include "core/mutex.h"
#include "core/os/socket.h"
#include "test/core/children.h"
#include "test/support/test_clock.h"

namespace wigwag::detail {
namespace {

using namespace std::chrono_literals;

class TestClock : public testing::Test {
 protected:
  TestClock() { test::useTestClock(); }

  // `wait(deadline)` must last until its deadline of an hour, and end when the clock jumps there.
  static void expectToEndWithAJump(const std::function<void(Deadline)>& wait) {
    const Deadline deadline = Clock::now() + 1h;
    std::atomic<bool> hasBegun = false;
    const std::jthread waiting([&] {
      hasBegun = true;
      wait(deadline);
      EXPECT_GE(Clock::now(), deadline);
    });
    waitUntil([&] { return hasBegun.load(); });
    test::advanceClock(1h);
  }
};

TEST_F(TestClock, EndsABackoffUnderAQuotaRightAfterItsSpin) {
  Backoff backoff(Oversubscription::kQuota);
  const auto keepsWaiting = [&] {
    for (int pause = 0; pause < 100; ++pause) {
      if (!backoff.pause()) return false;
    }
    return true;
  };
  keepsWaiting();
  test::advanceClock(2 * timing::kSpin);
  EXPECT_FALSE(keepsWaiting());
}

TEST_F(TestClock, EndsAWaitersHourAtOnce) {
  expectToEndWithAJump(
      [](Deadline deadline) { EXPECT_FALSE(waitUntil([] { return false; }, deadline)); });
}

TEST_F(TestClock, EndsAConditionVariablesHourAtOnce) {
  Mutex mutex;
  ConditionVariable variable;
  std::atomic<bool> holdsMutex = false;
  const Deadline deadline = Clock::now() + 1h;
  const std::jthread waiting([&] {
    MutexLock lock(mutex);
    holdsMutex = true;
    while (variable.waitUntil(lock, deadline)) continue;
    EXPECT_GE(Clock::now(), deadline);
  });
  waitUntil([&] { return holdsMutex.load(); });
  const MutexLock lock(mutex);  // free only once the other thread sleeps
  test::advanceClock(1h);
}

TEST_F(TestClock, EndsAPollsHourAtOnce) {
  expectToEndWithAJump([](Deadline deadline) { EXPECT_FALSE(os::pollUntil({}, deadline)); });
}

TEST_F(TestClock, DoesNotEndAPollBeforeItsDeadline) {
  const Deadline deadline = Clock::now() + 3 * timing::kLongestSleepInTests;
  EXPECT_FALSE(os::pollUntil({}, deadline));
  EXPECT_GE(Clock::now(), deadline);
}

TEST_F(TestClock, JumpsForAForkedChildAndItsParentAlike) {
  const Clock::time_point start = Clock::now();
  EXPECT_TRUE(test::holdsInChild([] {
    test::advanceClock(1h);
    return true;
  }));
  EXPECT_GE(Clock::now(), start + 1h);

  // The child's first jump tells the parent that the fork is over.
  const std::jthread parent([&] {
    waitUntil([&] { return Clock::now() >= start + 2h; }, Clock::now() + 1min);
    test::advanceClock(1h);
  });
  EXPECT_TRUE(test::holdsInChild([&] {
    test::advanceClock(1h);
    return waitUntil([&] { return Clock::now() >= start + 3h; });
  }));
}

using WaiterTest = TestClock;

TEST_F(WaiterTest, CallsTheInterruptCheckOnlyWhenItIsDue) {
  const Clock::time_point start = Clock::now();
  int checks = 0;
  Waiter waiter(Deadline::max(), [&] { ++checks; });
  for (int i = 1; i <= 3; ++i) {
    EXPECT_LE(waiter.nextWake(), Clock::now() + timing::kInterruptInterval);
    test::advanceClock(timing::kInterruptInterval);
    for (int call = 0; call < 100; ++call) waiter.checkInterrupt();
    EXPECT_GE(checks, i);
  }
  EXPECT_LE(checks, (Clock::now() - start) / timing::kInterruptInterval);
}

TEST_F(WaiterTest, EndsWithWhatTheInterruptCheckThrows) {
  Waiter waiter(Deadline::max(), [] { throw std::logic_error("Ctrl-C"); });
  test::advanceClock(timing::kInterruptInterval);
  EXPECT_THROW(waiter.pause(), std::logic_error);
}

TEST_F(WaiterTest, WakesOnlyAtItsDeadlineIfItHasNoInterruptCheck) {
  const Waiter waiter(Clock::now() + 2h);
  const Waiter shorter = waiter.limitedTo(1h);
  EXPECT_EQ(waiter.nextWake(), waiter.deadline());
  EXPECT_EQ(waiter.limitedTo(3h).deadline(), waiter.deadline());
  test::advanceClock(1h);
  EXPECT_TRUE(shorter.expired());
  EXPECT_FALSE(waiter.expired());
}

}  // namespace
}  // namespace wigwag::detail
