#include "test/transport/healing_contract.h"

#include <gmock/gmock.h>

#include <latch>
#include <vector>

#include "communicator/group.h"
#include "core/wait.h"
#include "test/support/chaos.h"
#include "test/support/reset_connections.h"
#include "transport/resume/resumable_link.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

void checkSum(Communicator& world, std::size_t count) {
  auto values = patternOf<double>(world.rank(), count);
  world.allreduce(std::span(values));
  EXPECT_TRUE(values == sumOfPatterns<double>(world.size(), count));
}

// Has each new link of a rank break in a random way, at a random byte.
void breakAtRandom(LinkFaults& faults, unsigned seed) {
  Random random(seed);
  faults.times = 1 + draw(random, 6);
  if (draw(random, 4) == 0) faults.mostBytesPerCall = 1000 + draw(random, 100'000);
  faults.onNewLink = [&faults, random]() mutable {
    const std::uint64_t position = draw(random, 1 << (4 + draw(random, 16)));
    const int kind = draw(random, 16);  // a drop is found only with the next heartbeat
    faults.dropAt = kind == 0 ? position : LinkFaults::kNever;
    faults.resetAt = kind % 2 == 1 ? position : LinkFaults::kNever;
    faults.flipAt = kind != 0 && kind % 2 == 0 ? position : LinkFaults::kNever;
  };
}

}  // namespace

void Healing::run(std::span<LinkFaults> faults,
                  const std::function<void(Communicator&)>& body) const {
  runFaultyRanks(
      faults,
      [&](int rank) {
        Options options = place(options_, Placement::kTcp, rank);
        if (GetParam().configure) GetParam().configure(options, rank);
        return options;
      },
      body);
}

detail::mesh::FaultCounts faultCountsOf(Communicator& world, int other) {
  return detail::communicator::Group::of(world).roster().peer(other).faultCounts();
}

// In each header, in an element, and late in a large transfer.
TEST_P(Healing, ACallFinishesThoughItsLinkIsReset) {
  for (const std::uint64_t position : {0, 5, 40, 60, 50'001, 700'003}) {
    SCOPED_TRACE(position);
    faults_[0].resetAt = position;
    faults_[0].times = 1;
    run(faults_, [](Communicator& world) {
      checkSum(world, 200'001);
      checkSum(world, 11);
      if (world.rank() == 0) {
        EXPECT_EQ(faultCountsOf(world, 1).linkBreaks, 1);
      }
    });
  }
}

TEST_P(Healing, ACallFinishesThoughItsLinkDropsEverything) {
  faults_[1].dropAt = 50'001;
  run(faults_, [](Communicator& world) {
    checkSum(world, 200'001);
    if (world.rank() == 1) {
      EXPECT_GT(faultCountsOf(world, 0).resentBytes, 0);
    }
  });
}

// The sender is in no call by then, so its mesh's thread has to send again.
TEST_P(Healing, AMessageArrivesThatWasLostAfterItsSendHadEnded) {
  faults_[0].dropAt = 100;
  std::latch received(1);
  run(faults_, [&](Communicator& world) {
    std::vector<int> values = patternOf<int>(world.rank(), 1000);
    if (world.rank() == 0) {
      world.send(std::span(values), 1);
      return received.wait();
    }
    EXPECT_NO_THROW(world.receive(std::span(values), 0));
    received.count_down();
    EXPECT_EQ(values, patternOf<int>(0, 1000));
  });
  EXPECT_EQ(faults_[0].times, 0);
}

TEST_P(Healing, ARankThatLeavesFirstSendsAgainWhatWasLost) {
  faults_[0].dropAt = 100;
  run(faults_, [](Communicator& world) {
    std::vector<int> values = patternOf<int>(world.rank(), 1000);
    world.broadcast(std::span(values), 0);
    EXPECT_EQ(values, patternOf<int>(0, 1000));
  });
  EXPECT_EQ(faults_[0].times, 0);
}

// A large RDMA send ends only with an acknowledgement, and all that the link carries are lost.
TEST_P(Healing, ASendEndsThoughItsReceiverLeavesJustAfterABreak) {
  faults_[1].dropAt = 0;
  faults_[1].times = 1000;
  run(faults_, [](Communicator& world) {
    std::vector<int> values = patternOf<int>(world.rank(), 50'000);
    world.broadcast(std::span(values), 0);
    if (world.rank() == 0) return;
    EXPECT_TRUE(values == patternOf<int>(0, values.size()));
    detail::mesh::Peer& peer = detail::communicator::Group::of(world).roster().peer(0);
    dynamic_cast<detail::resume::ResumableLink&>(*peer.link()).suspend("the test says so");
    detail::waitUntil(
        [&] { return peer.loss() || (peer.faultCounts().linkBreaks > 0 && !peer.whyLinkIsDown()); },
        detail::deadlineAfter(1s));
  });
}

TEST_P(Healing, TheJobGoesOnWhenAllItsConnectionsAreReset) {
  std::latch ready(2);
  run(faults_, [&](Communicator& world) {
    checkSum(world, 1001);
    ready.arrive_and_wait();
    for (int round = 0; round < 20; ++round) {
      if (world.rank() == round % 2) resetConnections([] { return true; });
      checkSum(world, 20'001);
    }
    EXPECT_TRUE(
        detail::waitUntil([&] { return faultCountsOf(world, 1 - world.rank()).controlBreaks > 0; },
                          detail::deadlineAfter(60s)));
    world.barrier();
  });
}

TEST_P(Healing, EachBreakIsOneWarningThatNamesBothEnds) {
  options_.log = LogLevel::kWarn;
  faults_[0].resetAt = 50'001;
  testing::internal::CaptureStderr();
  run(faults_, [](Communicator& world) { checkSum(world, 100'001); });
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::MatchesRegex("wigwag: the link between [^ ]+, pid [0-9]+ and [^ ]+, pid "
                            "[0-9]+ broke, and was made again in [0-9.]+ s: [^\n]+ on [^\n]+\n"));
}

// As when a switch drops large packets: each new link comes up, and breaks before it has moved a
// frame. The lower rank then goes on alone, and the other does not.
TEST_P(Healing, ALinkThatStaysBrokenIsNamedAndLeavesOneJob) {
  options_.linkTimeout = 100ms;
  faults_[0].resetAt = faults_[1].resetAt = 40;
  faults_[0].times = faults_[1].times = 1'000'000;
  std::latch done(2);
  run(faults_, [&](Communicator& world) {
    EXPECT_THAT(
        [&] { checkSum(world, 100'001); },
        ThrowsMessage<PeerError>(AllOf(HasSubstr("the link has been down"),
                                       HasSubstr("WIGWAG_LINK_TIMEOUT"), Not(HasSubstr("died")))));
    if (world.rank() == 0) {
      EXPECT_NO_THROW(EXPECT_EQ(world.shrink().size(), 1));
    } else {
      EXPECT_THAT([&] { std::ignore = world.shrink(); },
                  ThrowsMessage<PeerError>(HasSubstr("minority")));
    }
    done.arrive_and_wait();
  });
}

TEST_P(Healing, ShrinkEndsWithAnErrorIfALinkIsDownForAllOfTheTimeout) {
  faults_[0].resetAt = 40;
  faults_[0].connectsOnce = faults_[1].connectsOnce = true;
  std::latch down(2);
  std::latch failed(2);
  std::latch done(2);
  run(faults_, [&](Communicator& world) {
    auto values = patternOf<double>(world.rank(), 1001);
    const Request request = world.allreduceAsync(std::span(values));
    const detail::mesh::Peer& peer =
        detail::communicator::Group::of(world).roster().peer(1 - world.rank());
    EXPECT_TRUE(detail::waitUntil([&] { return peer.whyLinkIsDown().has_value(); },
                                  detail::deadlineAfter(60s)));
    // Until now, the short timeout could expire for a late rank or a link that is still being made.
    down.arrive_and_wait();
    world.setTimeout(500ms);
    const auto namesTheLink = testing::ContainsRegex("the link between rank .* is down: .* on ");
    EXPECT_THAT([&] { request.wait(); }, ThrowsMessage<TimeoutError>(namesTheLink));
    failed.arrive_and_wait();
    EXPECT_THAT([&] { std::ignore = world.shrink(); }, ThrowsMessage<PeerError>(namesTheLink));
    done.arrive_and_wait();
  });
}

// Links are reset, damaged and cut at random bytes, and delayed by short reads and writes. Between
// calls, random TCP connections are reset, control connections among them. Ranks leave when they
// are done, while others may still need what they sent.
TEST_P(Healing, NoCallFailsOrIsWrongInChaos) {
  runChaosRounds(WIGWAG_SANITIZED ? 8 : 25, [&](unsigned seed) {
    Random random(seed);
    std::vector<LinkFaults> faults(2 + draw(random, 3));
    for (LinkFaults& own : faults) breakAtRandom(own, random());
    const unsigned callSeed = random();
    run(faults, [&](Communicator& world) {
      Random calls(callSeed);
      Random own(callSeed + 1 + world.rank());
      for (int call = 0; call < 16; ++call) {
        if (draw(own, 16) == 0) resetConnections([&] { return draw(own, 4) == 0; });
        makeCheckedCall(world, calls);
      }
    });
  });
}

}  // namespace wigwag::test
