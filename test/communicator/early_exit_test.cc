// Ranks that end with _exit: what they had completed arrives, and only a call that needs them
// fails.

#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <set>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

struct Network {
  const char* name;
  Placement placement;
  bool usesTls = false;

  friend std::ostream& operator<<(std::ostream& out, const Network& network) {
    return out << network.name;
  }
};

class EarlyExit : public testing::TestWithParam<Network> {
 protected:
  static void run(int size, const std::function<void(Communicator&)>& body) {
    Options options = testOptions();
    if (GetParam().usesTls) {
#ifdef WIGWAG_CERTIFICATES
      options.tlsCertificate = WIGWAG_CERTIFICATES "rank.pem";
      options.tlsAuthority = WIGWAG_CERTIFICATES "authority.crt";
#else
      GTEST_SKIP() << "no openssl program";
#endif
    }
    RankProcesses(size, GetParam().placement, body, options).joinAllBut();
  }

  [[noreturn]] static void exitAtOnce() {
    (void)std::fflush(nullptr);
    _exit(HasFailure() ? 1 : 0);
  }

  static void awaitDeath(const Communicator& world, int rank) {
    waitUntil([&] { return healthOf(world).hasDied(rank); });
  }

  static void awaitCount(const std::atomic<int>& count, int wanted) {
    waitUntil([&] { return count >= wanted; });
  }

  static void meet(std::atomic<int>& arrived, int ranks) {
    ++arrived;
    awaitCount(arrived, ranks);
  }

  static void expectDeathOf(int rank, const std::function<void()>& call) {
    const auto error = errorOf<PeerError>(call);
    EXPECT_THAT(error.what(),
                testing::ContainsRegex("rank " + std::to_string(rank) + " \\(.*\\) died$"));
    EXPECT_THAT(error.ranks(), ElementsAre(rank));
  }

  static void expectGroupToFailOf(int rank, const Communicator& world) {
    expectDeathOf(rank, [&] {
      waitUntil([&] {
        world.check();
        return false;
      });
    });
  }

  static void expectMessage(Communicator& world, int source, std::size_t count, int tag = 0) {
    std::vector<int> got(count);
    world.receive(std::span(got), source, tag);
    EXPECT_TRUE(got == patternOf<int>(source + tag, count)) << count << " with tag " << tag;
  }

  static void sendMessage(Communicator& world, int destination, std::size_t count, int tag = 0) {
    const auto values = patternOf<int>(world.rank() + tag, count);
    world.send(std::span(values), destination, tag);
  }
};

INSTANTIATE_TEST_SUITE_P(, EarlyExit,
                         testing::Values(Network{"OneHost", Placement::kOneHost},
                                         Network{"ShmLinks", Placement::kShmLinks},
                                         Network{"Tcp", Placement::kTcp},
                                         Network{"UnevenHosts", Placement::kUnevenHosts},
                                         Network{"Tls", Placement::kTcp, true}),
                         testing::PrintToStringParamName());

// In a group of 8, ranks 0 and 3 have no connection until they exchange a message.
TEST_P(EarlyExit, LosesNoSmallSendOfAFirstContact) {
  for (const auto& [size, sender] : {std::pair{2, 1}, {8, 3}}) {
    const Shared<std::atomic<int>> received;
    run(size, [&, sender = sender](Communicator& world) {
      if (world.rank() == sender) {
        sendMessage(world, 0, 4);
        exitAtOnce();
      }
      awaitDeath(world, sender);
      if (world.rank() == 0) {
        expectMessage(world, sender, 4);
        ++*received;
      }
      awaitCount(*received, 1);
      world.check();
    });
  }
}

// These are more than an idle receiver's socket takes. The message that the sender never reads
// makes its exit reset the connection.
TEST_P(EarlyExit, LosesNoSendThoughTheReceiverIsIdleAndItsOwnDataIsUnread) {
  constexpr int kMessages = 13;
  const Shared<std::atomic<int>> stage;
  run(2, [&](Communicator& world) {
    if (world.rank() == 0) {
      for (int tag = 0; tag < kMessages; ++tag) sendMessage(world, 1, 4096, tag);
      ++*stage;
      awaitCount(*stage, 2);
      exitAtOnce();
    }
    awaitCount(*stage, 1);
    sendMessage(world, 0, 1);
    ++*stage;
    awaitDeath(world, 0);
    for (int tag = 0; tag < kMessages; ++tag) expectMessage(world, 0, 4096, tag);
  });
}

TEST_P(EarlyExit, LosesNoLargeSendAlongAPipeline) {
  for (const std::size_t count : {std::size_t{1} << 16, std::size_t{3'000'001}}) {
    run(3, [&](Communicator& world) {
      if (world.rank() > 0) {
        expectMessage(world, world.rank() - 1, count);
        awaitDeath(world, 0);
      }
      if (world.rank() < 2) sendMessage(world, world.rank() + 1, count);
      exitAtOnce();
    });
  }
}

TEST_P(EarlyExit, OfEveryRankAfterItsLastCollectiveFailsNone) {
  for (const std::size_t count : {5, 700'001}) {
    run(5, [&](Communicator& world) {
      Communicator group = world.subgroup(std::array{0, 1, 2, 3, 4});
      expectAllreduceWorks(group, count);
      exitAtOnce();
    });
  }
}

TEST_P(EarlyExit, LetsSlowRanksFinishACollectiveThoughAFastOneHasFailedInTheNext) {
  if (GetParam().placement == Placement::kOneHost)
    GTEST_SKIP() << "in shared memory no rank is ahead";
  const Shared<std::atomic<int>> failed;
  const ScopedTestClock clock;
  run(4, [&](Communicator& world) {
    // Rank 1 needs only rank 0, and rank 3 waits for rank 2 for longer than a diagnosis takes.
    if (world.rank() >= 2) awaitCount(*failed, 1);
    if (world.rank() == 2) advanceClockInSteps(1s);
    auto values = patternOf<int>(world.rank(), 1000);
    world.broadcast(std::span(values), 0);
    EXPECT_TRUE(values == patternOf<int>(0, values.size()));
    if (world.rank() == 0) exitAtOnce();
    expectDeathOf(0, [&] { world.barrier(); });
    ++*failed;
  });
}

TEST_P(EarlyExit, LosesNoLargeBroadcastToAnIdleRank) {
  if (GetParam().placement != Placement::kTcp) GTEST_SKIP() << "shared memory holds less";
  run(2, [&](Communicator& world) {
    auto values = patternOf<int>(world.rank(), 120'000);
    if (world.rank() == 1) awaitDeath(world, 0);
    world.broadcast(std::span(values), 0);
    EXPECT_TRUE(values == patternOf<int>(0, values.size()));
    exitAtOnce();
  });
}

TEST_P(EarlyExit, FailsEveryRankOnceOneCallNeedsTheDeadRank) {
  for (const std::string_view call : {"barrier", "send", "receive", "subgroup"}) {
    SCOPED_TRACE(call);
    const Shared<std::atomic<int>> healthy;
    const Shared<std::atomic<int>> failed;
    run(8, [&](Communicator& world) {
      if (world.rank() == 3) exitAtOnce();
      awaitDeath(world, 3);
      if (world.rank() == 1) sendMessage(world, 6, 70'000);
      if (world.rank() == 6) expectMessage(world, 1, 70'000);
      world.check();
      meet(*healthy, 7);
      if (world.rank() == 0) {
        expectDeathOf(3, [&] {
          if (call == "barrier") world.barrier();
          if (call == "send") sendMessage(world, 3, 1);
          if (call == "receive") expectMessage(world, 3, 1);
          if (call == "subgroup") world.subgroup(std::array{0, 3});
        });
      }
      expectGroupToFailOf(3, world);
      meet(*failed, 7);
    });
  }
}

TEST_P(EarlyExit, FailsCallsThatWereWaitingAlready) {
  for (const std::string_view call : {"barrier", "send", "receive"}) {
    SCOPED_TRACE(call);
    const Shared<std::atomic<int>> posted;
    const Shared<std::atomic<int>> failed;
    run(8, [&](Communicator& world) {
      if (world.rank() == 3) {
        awaitCount(*posted, 1);
        exitAtOnce();
      }
      if (world.rank() == 0) {
        std::vector<int> values(70'000);
        const Request request = call == "barrier" ? world.barrierAsync()
                                : call == "send"  ? world.sendAsync(std::span(values), 3)
                                                  : world.receiveAsync(std::span(values), 3);
        // The receive's dial races with the exit, and may be refused before the death is known.
        EXPECT_FALSE(call != "receive" && request.waitFor(20ms));
        ++*posted;
        expectDeathOf(3, [&] { request.wait(); });
      }
      expectGroupToFailOf(3, world);
      meet(*failed, 7);
    });
  }
}

TEST_P(EarlyExit, NeverLetsALaterMessagePassForOneThatWasLost) {
  run(2, [&](Communicator& world) {
    std::vector<int> values(70'000);
    if (world.rank() == 0) {
      const Request unfinished = world.sendAsync(std::span(values), 1);
      sendMessage(world, 1, 4);
      exitAtOnce();
    }
    const Request other = world.receiveAsync(std::span(values).first(1), 0, /*tag=*/1);
    waitUntil([&] { return other.isDone(); });
    expectDeathOf(0, [&] { world.receive(std::span(values), 0); });
  });
}

TEST_P(EarlyExit, FailsAReceiveFromAnySourceOnlyWhenNoSourceIsLeft) {
  run(4, [&](Communicator& world) {
    if (world.rank() > 0) {
      if (world.rank() > 1) awaitDeath(world, world.rank() - 1);
      sendMessage(world, 0, 100);
      exitAtOnce();
    }
    std::vector<int> got(100);
    std::set<int> sources;
    for (int i = 0; i < 3; ++i) {
      const int source = world.receive(std::span(got), kAnySource).source;
      EXPECT_EQ(got, patternOf<int>(source, got.size()));
      sources.insert(source);
    }
    EXPECT_THAT(sources, ElementsAre(1, 2, 3));
    expectDeathOf(1, [&] { world.receive(std::span(got), kAnySource); });
    expectGroupToFailOf(1, world);
  });
}

// A data link may end before its control connection does. The first such end opens a diagnosis,
// which is still open, and past its time limit, at the second.
TEST(EarlyExits, OneAfterAnotherAreNotTakenForABrokenLink) {
  const Shared<std::atomic<int>> exits;
  const ScopedTestClock clock;
  RankProcesses(3, Placement::kOneHost, [&](Communicator& world) {
    if (world.rank() > 0) {
      waitUntil([&] { return *exits >= world.rank(); });
      kill(getpid(), SIGKILL);
    }
    detail::fault::GroupHealth& health = healthOf(world);
    for (const int other : {1, 2}) {
      if (other == 2) advanceClock(600ms);
      health.suspectEndedLink(detail::fault::kNever, other, "it has ended");
      ++*exits;
      waitUntil([&] { return health.hasDied(other); });
      world.check();
    }
  }).joinAllBut({1, 2});
}

TEST(EarlyExits, DoNotHideABrokenLinkToAnotherRank) {
  const Shared<std::atomic<int>> stage;
  RankProcesses(3, Placement::kOneHost, [&](Communicator& world) {
    if (world.rank() > 0) {
      waitUntil([&] { return *stage >= world.rank(); });
      _exit(0);
    }
    healthOf(world).suspectEndedLink(detail::fault::kNever, 1, "it has ended");
    healthOf(world).suspectEndedLink(/*sequence=*/1, 2, "it was reset");
    ++*stage;
    waitUntil([&] { return healthOf(world).hasFailed(); });
    EXPECT_THAT(errorOf<PeerError>([&] { world.check(); }).ranks(), ElementsAre(2));
    ++*stage;
  }).joinAllBut();
}

TEST_P(EarlyExit, EndsAPostedReceiveButFailsTheGroupOnlyWhenItIsWaitedFor) {
  for (const bool setsTimeout : {false, true}) {
    const Shared<std::atomic<int>> sent;
    run(3, [&](Communicator& world) {
      if (world.rank() == 2) exitAtOnce();
      if (world.rank() == 1) {
        expectMessage(world, 0, 70'000);
        sendMessage(world, 0, 1);
        ++*sent;
        return expectGroupToFailOf(2, world);
      }
      std::array value{0};
      std::exception_ptr given;
      const Request request = world.receiveAsync(std::span(value), 2);
      request.onDone([&](const std::exception_ptr& error) { given = error; });
      waitUntil([&] { return request.isDone(); });
      expectDeathOf(2, [&] { std::rethrow_exception(given); });
      sendMessage(world, 1, 70'000);
      expectMessage(world, 1, 1);
      awaitCount(*sent, 1);  // a message may arrive before its send has ended
      world.check();
      setsTimeout ? request.setTimeout(1min) : expectDeathOf(2, [&] { request.wait(); });
      expectDeathOf(2, [&] { world.check(); });
    });
  }
}

TEST_P(EarlyExit, EndsAWaitInsideACallback) {
  const Shared<std::atomic<int>> waiting;
  run(2, [&](Communicator& world) {
    if (world.rank() == 1) {
      sendMessage(world, 0, 1);
      awaitCount(*waiting, 1);
      world.barrier();
      exitAtOnce();
    }
    expectMessage(world, 1, 1);
    const Request request = world.barrierAsync();
    request.onDone(
        [&](const std::exception_ptr&) { expectDeathOf(1, [&] { expectMessage(world, 1, 1); }); });
    ++*waiting;
    waitUntil([&] { return request.isDone(); });
  });
}

TEST_P(EarlyExit, IsShrunkAwayThoughNothingHasFailed) {
  const Shared<std::atomic<int>> healthy;
  run(8, [&](Communicator& world) {
    if (world.rank() == 3) exitAtOnce();
    awaitDeath(world, 3);
    world.check();
    meet(*healthy, 7);
    Communicator rest = world.shrink();
    EXPECT_EQ(rest.size(), 7);
    if (rest.rank() == 6) sendMessage(rest, 0, 4);
    if (rest.rank() == 0) expectMessage(rest, 6, 4);
    exitAtOnce();
  });
}

}  // namespace
}  // namespace wigwag::test
