// What a communicator prints at its end about the errors that it has given to nobody.

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <latch>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(UnreportedErrors);

using RankBody = std::function<void(Communicator&)>;

// What two ranks print. Rank 1 has ended its body before rank 0 destroys its communicator.
std::string printedBy(Placement placement, const RankBody& first, const RankBody& second) {
  std::latch ended(1);
  testing::internal::CaptureStderr();
  runRanks(2, placement, [&](Communicator& world) {
    if (world.rank() == 0) {
      first(world);
      return ended.wait();
    }
    second(world);
    ended.count_down();
  });
  return testing::internal::GetCapturedStderr();
}

auto isOneLineWith(const std::string& text) {
  return AllOf(testing::MatchesRegex("wigwag: [^\n]* rank 0 [^\n]*\n"), HasSubstr(text));
}

void abortOnPurpose(Communicator& world) { world.abort("the disk is full"); }

void awaitFailure(const Communicator& world) {
  waitUntil([&] { return healthOf(world).hasFailed(); });
}

TEST_P(UnreportedErrors, OfDroppedRequestsArePrintedOnce) {
  const auto drop = [](Communicator& world) {
    (void)world.barrierAsync();
    (void)world.barrierAsync();
  };
  EXPECT_THAT(printedBy(GetParam(), drop, abortOnPurpose), isOneLineWith("the disk is full"));
}

TEST_P(UnreportedErrors, OfMessagesToOrFromARankThatHasLeftArePrinted) {
  auto values = patternOf<int>(0, 70'000);
  const auto send = [&](Communicator& world) { (void)world.sendAsync(std::span(values), 1); };
  EXPECT_THAT(printedBy(GetParam(), send, leave), isOneLineWith("send on rank 0: rank 1"));
  const auto receive = [&](Communicator& world) {
    const Request request = world.receiveAsync(std::span(values), 1);
    waitUntil([&] { return request.isDone(); });
    world.check();
  };
  EXPECT_THAT(printedBy(GetParam(), receive, leave), isOneLineWith("has left"));
}

TEST_P(UnreportedErrors, OfAnotherRanksDoingArePrinted) {
  std::latch sent(1);  // or the send itself may get the error
  const auto sendOnly = [&](Communicator& world) {
    const auto values = patternOf<int>(0, 100);
    world.send(std::span(values), 1);
    sent.count_down();
    awaitFailure(world);
  };
  const auto receiveLess = [&](Communicator& world) {
    sent.wait();
    std::array<int, 10> values{};
    errorOf<MismatchError>([&] { world.receive(std::span(values), 0); });
  };
  EXPECT_THAT(printedBy(GetParam(), sendOnly, receiveLess), isOneLineWith("sent 100 int32"));
}

TEST_P(UnreportedErrors, AreNoneOnceTheyWereThrownOrPassedToACallback) {
  std::array value{0};
  const auto ignore = [](const std::exception_ptr&) {};
  const std::array<RankBody, 6> ways{
      [](Communicator& world) { errorOf<Error>([&] { world.barrier(); }); },
      [](Communicator& world) { errorOf<Error>([&] { world.barrierAsync().wait(); }); },
      [](Communicator& world) {
        (void)world.barrierAsync();
        errorOf<Error>([&] { world.check(); });
      },
      [&](Communicator& world) { world.barrierAsync().onDone(ignore); },
      [&](Communicator& world) {
        const Request request = world.barrierAsync();
        waitUntil([&] { return request.isDone(); });
        request.onDone(ignore);
      },
      [&](Communicator& world) { errorOf<Error>([&] { world.receive(std::span(value), 1); }); }};
  for (const RankBody& way : ways) {
    EXPECT_EQ(printedBy(GetParam(), way, abortOnPurpose), "");
    EXPECT_EQ(printedBy(GetParam(), way, leave), "");
  }
}

TEST_P(UnreportedErrors, IncludeNoWithdrawalNoShrinkAndNoInternalGroup) {
  const auto withdraw = [](Communicator& world) {
    std::array value{0};
    (void)world.receiveAsync(std::span(value), 1 - world.rank());
    world.barrier();
  };
  EXPECT_EQ(printedBy(GetParam(), withdraw, withdraw), "");

  const auto shrink = [](Communicator& world) {
    if (world.rank() == 0) awaitFailure(world);
    world = world.shrink();
  };
  EXPECT_EQ(printedBy(GetParam(), shrink, shrink), "");

  const auto failInternalGroups = [](Communicator& world) {
    Communicator duplicate = detail::communicator::Group::of(world).duplicate();
    Communicator part = duplicate.subgroup(std::array{0, 1});
    world.barrier();
    for (Communicator* group : {&duplicate, &part})
      world.rank() == 0 ? awaitFailure(*group) : abortOnPurpose(*group);
  };
  EXPECT_EQ(printedBy(GetParam(), failInternalGroups, failInternalGroups), "");
}

TEST_P(UnreportedErrors, OfAReceiveFromADeadRankArePrintedUnlessItWasWaitedFor) {
  for (const bool waits : {false, true}) {
    testing::internal::CaptureStderr();
    RankProcesses ranks(2, GetParam(), [&](Communicator& world) {
      if (world.rank() == 1) _exit(0);
      std::array value{0};
      const Request request = world.receiveAsync(std::span(value), 1);
      waitUntil([&] { return request.isDone(); });
      if (waits) errorOf<PeerError>([&] { request.wait(); });
    });
    ranks.joinAllBut();
    const std::string printed = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(waits ? printed.empty() : testing::Value(printed, isOneLineWith("died")))
        << printed;
  }
}

TEST(UnreportedErrorsAtExit, ArePrintedForACommunicatorThatIsStillOpen) {
  testing::internal::CaptureStderr();
  RankProcesses ranks(2, Placement::kOneHost, [](Communicator& world) {
    if (world.rank() == 1) return abortOnPurpose(world);
    awaitFailure(world);
    std::exit(0);
  });
  ranks.joinAllBut();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), isOneLineWith("the disk is full"));
}

}  // namespace
}  // namespace wigwag::test
