// Faults that ranks can have as threads: disagreeing, being late, leaving, and giving up.

#include <array>
#include <atomic>
#include <latch>
#include <thread>

#include "core/wire.h"
#include "test/communicator/helpers.h"
#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Mismatch);
WIGWAG_ON_EACH_PLACEMENT(Failures);

// Rank 2 makes the odd call. Every rank must learn of both versions, by its next call at the
// latest.
void expectOddRankNamed(Placement placement, const std::function<void(Communicator&, bool)>& call,
                        const std::string& odd, const std::string& usual,
                        bool hasPureSenders = false) {
  SCOPED_TRACE(odd);
  runRanks(4, placement, [&](Communicator& world) {
    expectAllreduceWorks(world);
    const auto error = errorOf<MismatchError>([&] {
      call(world, world.rank() == 2);
      if (hasPureSenders && placement != Placement::kOneHost) world.barrier();
    });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 2"), HasSubstr(odd), HasSubstr(usual)));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
    errorOf<MismatchError>([&] { world.barrier(); });
  });
}

TEST_P(Mismatch, OfCountsNamesTheOddRank) {
  for (const std::size_t odd : {0, 999, 2'000'000}) {
    expectOddRankNamed(
        GetParam(),
        [&](Communicator& world, bool isOdd) {
          std::vector<float> values(isOdd ? odd : 1000);
          world.allreduce(std::span(values));
        },
        "of " + std::to_string(odd) + " float32", "of 1000 float32");
  }
}

TEST_P(Mismatch, OfTypesOrOperationsNamesTheOddRank) {
  expectOddRankNamed(
      GetParam(),
      [](Communicator& world, bool isOdd) {
        std::vector<float> values(64);
        world.allreduce(Buffer(values.data(), 64, isOdd ? DataType::kInt32 : DataType::kFloat32));
      },
      "int32", "float32");
  expectOddRankNamed(
      GetParam(),
      [](Communicator& world, bool isOdd) {
        std::vector<float> values(64);
        world.allreduce(std::span(values), isOdd ? ReduceOp::kMax : ReduceOp::kSum);
      },
      "max", "sum");
}

TEST_P(Mismatch, OfLabelsNamesTheOddRank) {
  expectOddRankNamed(
      GetParam(),
      [](Communicator& world, bool isOdd) {
        std::vector<std::byte> bytes(64 * world.size());
        const ScopedCallLabel label({.type = isOdd ? 7U : 8U});
        world.allgather(Buffer(bytes.data(), bytes.size(), DataType::kOpaque));
      },
      "(type 7)", "(type 8)");
  expectOddRankNamed(
      GetParam(),
      [](Communicator& world, bool isOdd) {
        const ScopedCallLabel label({.origin = isOdd ? 0xabcU : 0U});
        world.barrierAsync().wait();
      },
      "barrier from callback 00000abc", "barrier");
}

TEST_P(Mismatch, OfCollectivesOrRootsNamesTheOddRank) {
  expectOddRankNamed(
      GetParam(),
      [](Communicator& world, bool isOdd) {
        std::vector<float> values(64);
        isOdd ? world.barrier() : world.allreduce(std::span(values));
      },
      "barrier", "allreduce");
  for (const int root : {1, 2}) {
    expectOddRankNamed(
        GetParam(),
        [&](Communicator& world, bool isOdd) {
          auto values = patternOf<int>(world.rank(), 64);
          world.broadcast(std::span(values), isOdd ? root : 0);
          EXPECT_EQ(values, patternOf<int>(isOdd ? root : 0, 64)) << "wrong data as a success";
        },
        "root " + std::to_string(root), "root 0", /*hasPureSenders=*/true);
  }
}

TEST_P(Mismatch, IsFoundWhenRanksOnlyWaitForEachOther) {
  runRanks(2, GetParam(), [](Communicator& world) {
    std::array value{1};
    const auto error =
        errorOf<MismatchError>([&] { world.broadcast(std::span(value), 1 - world.rank()); });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("root 0"), HasSubstr("root 1")));
  });
}

TEST_P(Mismatch, OfOnePairsCountsInAnAlltoallvFailsAll) {
  runRanks(3, GetParam(), [](Communicator& world) {
    const std::array<std::size_t, 3> sends{5, 5, 5};
    const std::array<std::size_t, 3> takes{world.rank() == 1 ? 4U : 5U, 5, 5};
    const std::vector<int> input(15);
    std::vector<int> output(takes[0] + 10);
    const auto error = errorOf<MismatchError>([&] {
      world.alltoallv(std::span(input), sends, std::span(output), takes);
      if (world.rank() != 1 && GetParam() != Placement::kOneHost) world.barrier();
    });
    EXPECT_THAT(error.ranks(), ElementsAre(0, 1));
  });
}

TEST_P(Failures, ALateRankIsNamedWithItsLastCall) {
  std::latch entered(3);
  std::latch failed(3);
  runRanks(4, GetParam(), [&](Communicator& world) {
    expectAllreduceWorks(world, 77);
    if (world.rank() == 2) {
      failed.wait();
      waitUntil([&] { return healthOf(world).hasFailed(); });  // the news may be on its way
    }
    const std::jthread other([&] {
      if (world.rank() == 2) return;
      awaitCall(world, 2);
      entered.arrive_and_wait();
      world.setTimeout(1ms);
    });
    const auto error = errorOf<TimeoutError>([&] { world.barrier(); });
    if (world.rank() != 2) failed.count_down();
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 2"), HasSubstr("alive"),
                                    HasSubstr("allreduce of 77 float32")));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
    EXPECT_THAT(world.recentCalls(), AllOf(HasSubstr("#1 allreduce of 77 float32 with sum\n"),
                                           HasSubstr("#2 barrier (unfinished)")));
  });
}

TEST_P(Failures, ACallsOwnTimeoutRunsWithNobodyWaiting) {
  for (const std::string_view kind : {"first", "queued", "message"}) {
    std::latch failed(1);
    runRanks(2, GetParam(), [&](Communicator& world) {
      if (world.rank() == 1) return failed.wait();
      std::array value{0};
      const Request earlier = kind == "queued" ? world.barrierAsync() : Request();
      const Request request =
          kind == "message" ? world.receiveAsync(std::span(value), 1) : world.barrierAsync();
      std::this_thread::sleep_for(20ms);  // for the progress thread to fall asleep
      EXPECT_THROW(request.setTimeout(0ms), ArgumentError);
      request.setTimeout(50ms);
      const auto error = errorOf<TimeoutError>([&] {
        waitUntil([&] { return request.isDone(); });
        request.wait();
      });
      failed.count_down();
      EXPECT_THAT(error.what(), AllOf(HasSubstr("0.05 s (a call's own"), HasSubstr("rank 1")));
    });
  }
}

TEST_P(Failures, ACallsOwnTimeoutMayBeLongerThanTheGroups) {
  const ScopedTestClock clock;
  std::latch waited(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    world.barrier();
    if (world.rank() == 1) {
      waited.wait();
      return world.barrier();
    }
    const Request request = world.barrierAsync();
    request.setTimeout(1min);
    world.setTimeout(20ms);
    advanceClockInSteps(800ms);
    waited.count_down();
    EXPECT_NO_THROW(request.wait());
    world.setTimeout(1min);
  });
}

TEST_P(Failures, AMessageThatNeverComesTimesOut) {
  std::latch failed(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    if (world.rank() == 1) return failed.wait();
    world.setTimeout(20ms);
    std::array value{0};
    const auto error = errorOf<TimeoutError>([&] { world.receive(std::span(value), 1, 42); });
    failed.count_down();
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("tag 42")));
  });
}

// Rank 0 waits for a message of rank 1, that one for rank 2's, and rank 2 in a barrier of all.
TEST_P(Failures, AMessagesTimeoutNamesTheEndOfTheChainOfWaits) {
  std::latch inPlace(4);
  std::latch failed(3);
  runRanks(4, GetParam(), [&](Communicator& world) {
    world.barrier();
    if (world.rank() == 3) {
      inPlace.count_down();
      return failed.wait();
    }
    std::array value{0};
    const Request request = world.rank() == 2
                                ? world.barrierAsync()
                                : world.receiveAsync(std::span(value), world.rank() + 1);
    if (world.rank() == 2) awaitCall(world, 2);
    const std::jthread other([&] {
      waitUntil([&] { return !healthOf(world).blockedCallers().all().empty(); });
      inPlace.arrive_and_wait();
      if (world.rank() == 0) request.setTimeout(500ms);
    });
    const auto error = errorOf<TimeoutError>([&] { request.wait(); });
    EXPECT_THAT(error.what(), HasSubstr("is alive but holds up a chain of ranks"));
    EXPECT_THAT(error.ranks(), ElementsAre(3)) << error.what();
    failed.count_down();
  });
}

// Rank 2 is stuck, but another of its threads listens to rank 0, which has made the call.
TEST(AChainOfWaits, NeverEndsAtARankThatHasMadeTheCall) {
  std::latch entered(2);
  std::latch failed(2);
  runRanks(3, Placement::kOneHost, [&](Communicator& world) {
    world.barrier();
    std::array value{0};
    if (world.rank() == 2) return void(errorOf<Error>([&] { world.receive(std::span(value), 0); }));
    Request barrier = world.barrierAsync();
    awaitCall(world, 2);
    entered.arrive_and_wait();
    barrier.setTimeout(1s);
    if (world.rank() == 0) waitUntil([&] { return barrier.isDone(); });
    const auto error = errorOf<TimeoutError>([&] { barrier.wait(); });
    EXPECT_THAT(error.ranks(), ElementsAre(2)) << error.what();
    failed.arrive_and_wait();
  });
}

TEST_P(Failures, AMessageThatNobodyWaitsForNeverTimesOut) {
  const ScopedTestClock clock;
  runRanks(2, GetParam(), [&](Communicator& world) {
    const int other = 1 - world.rank();
    const auto sent = patternOf<int>(world.rank(), 70'000);
    std::vector<int> early(sent.size());
    std::vector<int> late(sent.size());
    world.barrier();
    const Request receiving = world.receiveAsync(std::span(early), other, 1);
    const Request sending = world.sendAsync(std::span(sent), other, 2);
    receiving.onDone([](const std::exception_ptr&) {});
    EXPECT_FALSE(receiving.waitFor(1ms));
    world.setTimeout(50ms);
    for (int poll = 0; poll < 4; ++poll) {
      (void)sending.isDone();
      advanceClockInSteps(200ms);
    }
    world.setTimeout(1min);
    expectAllreduceWorks(world);
    world.receive(std::span(late), other, 2);
    world.send(std::span(sent), other, 1);
    receiving.wait();
    sending.wait();
    EXPECT_TRUE(early == patternOf<int>(other, sent.size()));
    EXPECT_TRUE(late == early);
  });
}

TEST_P(Failures, AMessagesTimeoutCountsFromTheStartOfTheWait) {
  const ScopedTestClock clock;
  for (const std::string_view wait : {"wait", "waitFor", "destructor"}) {
    SCOPED_TRACE(wait);
    std::latch failed(1);
    runRanks(2, GetParam(), [&](Communicator& world) {
      if (world.rank() == 1) return failed.wait();
      const auto sent = patternOf<int>(0, 70'000);
      world.setTimeout(50ms);
      Request request = world.sendAsync(std::span(sent), 1, 42);
      advanceClockInSteps(260ms);
      const auto start = Clock::now();
      const auto error = errorOf<TimeoutError>([&] {
        if (wait == "wait") request.wait();
        if (wait == "waitFor") request.waitFor(1min);
        request = {};
        world.check();
      });
      failed.count_down();
      EXPECT_GE(Clock::now() - start, 50ms);
      EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("tag 42")));
    });
  }
}

TEST_P(Failures, ATimeoutBlamesNeitherTheCallerNorRanksThatHaveLeft) {
  std::latch failed(1);
  std::latch left(6);
  runRanks(8, GetParam(), [&](Communicator& world) {
    if (world.rank() == 2) return failed.wait();
    if (world.rank() != 0) {
      leave(world);
      return left.count_down();
    }
    left.wait();
    std::array value{0};
    const int source =
        GetParam() == Placement::kTcp || GetParam() == Placement::kOneHost ? 2 : kAnySource;
    const Request request = world.receiveAsync(std::span(value), source);
    if (source == kAnySource) {  // it has to find out which of them have left
      for (const int other : {1, 3, 4, 5, 6, 7})
        waitUntil([&] { return healthOf(world).departureOf(other).has_value(); });
    }
    world.setTimeout(300ms);
    const auto error = errorOf<TimeoutError>([&] { request.wait(); });
    failed.count_down();
    EXPECT_THAT(error.ranks(), ElementsAre(2)) << error.what();
  });
}

TEST_P(Failures, AMemberThatIsMissingFromASubgroupIsNamedToTheOthers) {
  for (const bool leaves : {false, true}) {
    std::latch failed(2);
    std::latch started(1);
    std::latch leaderWaits(1);
    runRanks(3, GetParam(), [&](Communicator& world) {
      if (world.rank() == 2) return leaves ? void() : failed.wait();
      // The leader comes later than rank 1, whose timeout would therefore be the first to end.
      const std::jthread other([&] {
        if (world.rank() == 1) {
          awaitBlockedOn(world, 0, 100ms);
          started.count_down();
        }
        if (!leaves) setTimeoutOnceRootWaits(world, 2, leaderWaits, 1s);
      });
      if (world.rank() == 0) started.wait();
      const auto error = errorOf<Error>([&] { world.subgroup(std::array{0, 1, 2}); });
      failed.arrive_and_wait();
      EXPECT_THAT(error.ranks(), ElementsAre(2)) << error.what();
    });
  }
}

TEST_P(Failures, ASlowRankIsWaitedForWithLittleProcessorTime) {
  runRanks(3, GetParam(), [](Communicator& world) {
    expectAllreduceWorks(world);
    if (world.rank() == 1) {
      const std::clock_t before = std::clock();
      std::this_thread::sleep_for(500ms);
      EXPECT_LT(std::clock() - before, 2 * 0.5 * 0.05 * CLOCKS_PER_SEC) << "two ranks, at 5%";
    }
    expectAllreduceWorks(world);
  });
}

TEST_P(Failures, ARankThatHasLeftFailsOnlyTheCallsThatNeedIt) {
  std::latch sent(1);
  runRanks(4, GetParam(), [&](Communicator& world) {
    auto values = patternOf<int>(world.rank(), 5000);
    if (world.rank() != 1) sent.wait();
    const Request request = world.broadcastAsync(std::span(values), 1);
    const bool isRoot = world.rank() == 1;
    if (isRoot && request.waitFor(50ms)) leave(world);  // where a root can finish alone
    if (isRoot) sent.count_down();
    request.wait();
    EXPECT_EQ(values, patternOf<int>(1, 5000));
    if (isRoot) return;
    const auto error = errorOf<PeerError>([&] { world.barrier(); });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("left")));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
  });
}

TEST_P(Failures, AbortFromAnotherThreadEndsEveryKindOfWaitOnEveryRank) {
  std::latch entered(3);
  std::latch failed(3);
  runRanks(4, GetParam(), [&](Communicator& world) {
    world.barrier();
    if (world.rank() == 3) return failed.wait();
    std::vector<float> values(1'000'000);
    std::vector<float> message(100'000);
    const Request receiving = world.receiveAsync(std::span(message), kAnySource, 9);
    const std::jthread other([&] {
      awaitCall(world, 2);
      entered.arrive_and_wait();
      if (world.rank() == 1) world.abort("the disk is full");
    });
    const auto error = errorOf<AbortError>([&] { world.allreduce(std::span(values)); });
    errorOf<AbortError>([&] { receiving.wait(); });
    errorOf<AbortError>([&] { world.check(); });
    failed.count_down();
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("the disk is full")));
  });
}

// In these, rank 1 finishes its part of a call to root 0, and the group fails in a later call.
TEST(AnEarlierCall, FailsPromptlyAfterAnAbortIfARankHasNotMadeIt) {
  std::latch entered(1);
  std::latch failed(1);
  runRanks(3, Placement::kTcp, [&](Communicator& world) {
    if (world.rank() == 2) return failed.wait();
    const std::array part{world.rank()};
    std::array<int, 3> all{};
    const Request request = world.gatherAsync(std::span(part), std::span(all), 0);
    if (world.rank() == 1) {
      request.wait();
      entered.wait();
      world.abort("the disk is full");
      return failed.wait();
    }
    awaitCall(world, 1);
    entered.count_down();
    EXPECT_THAT(errorOf<AbortError>([&] { request.wait(); }).ranks(), ElementsAre(1));
    failed.count_down();
  });
}

TEST(AnEarlierCall, SucceedsAfterAnAbortIfEveryRankIsInItHoweverSlow) {
  std::latch entered(3);
  std::latch waited(1);
  Options options = testOptions();
  options.algorithm = Algorithm::kRing;  // a chain, from rank 1 through rank 2
  const auto body = [&](Communicator& world) {
    const auto slowSum = Reduction::custom<int>([&](int a, int b) {
      if (world.rank() == 2) waited.wait();
      return a + b;
    });
    std::array value{world.rank() + 1};
    const Request request = world.reduceAsync(std::span(value), 0, slowSum);
    awaitCall(world, 1);
    entered.arrive_and_wait();
    if (world.rank() == 0) {
      waitUntil([&] { return healthOf(world).hasFailed(); });
      EXPECT_NO_THROW(EXPECT_FALSE(request.waitFor(700ms)));  // longer than a diagnosis
      waited.count_down();
    }
    request.wait();
    if (world.rank() == 1) world.abort("the disk is full");
    EXPECT_TRUE(world.rank() != 0 || value[0] == 6);
    errorOf<AbortError>([&] { world.barrier(); });
  };
  runRanks(3, Placement::kTcp, body, options);
}

TEST(AnEarlierCall, FailsPromptlyAfterADeathIfARankHasLeftWithoutMakingIt) {
  std::latch failed(1);
  runRanks(3, Placement::kTcp, [&](Communicator& world) {
    Communicator group = world.subgroup(std::array{0, 1, 2});
    if (world.rank() == 2) leave(group);  // its links stay up, for `world`
    if (world.rank() != 0) return failed.wait();
    waitUntil([&] { return healthOf(group).departureOf(2).has_value(); });
    healthOf(group).failOnDeath(1, /*sequence=*/2);
    errorOf<PeerError>([&] { group.barrier(); });
    failed.count_down();
  });
}

TEST_P(Failures, AnInterruptEndsTheWaitWithItsOwnException) {
  std::latch failed(1);
  static thread_local bool isInterrupted = false;
  Options options = testOptions();
  options.interruptCheck = [] {
    if (isInterrupted) throw std::logic_error("Ctrl-C");
  };
  runRanks(
      2, GetParam(),
      [&](Communicator& world) {
        if (world.rank() == 1) {
          failed.wait();
          EXPECT_THAT(errorOf<AbortError>([&] { world.barrier(), world.barrier(); }).what(),
                      HasSubstr("interrupted"));
          return;
        }
        isInterrupted = true;
        errorOf<std::logic_error>([&] { world.barrier(); });
        failed.count_down();
      },
      options);
}

TEST_P(Failures, AReductionThatThrowsFailsEveryRank) {
  runRanks(3, GetParam(), [](Communicator& world) {
    const auto refusing = Reduction::custom<int>([&](int a, int b) {
      if (world.rank() == 1) throw std::runtime_error("no such sum");
      return a + b;
    });
    std::vector<int> values(500'000);
    const auto error = errorOf<AbortError>([&] { world.allreduce(std::span(values), refusing); });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("no such sum")));
  });
}

TEST_P(Failures, AllRanksGoOnByShrinkingAfterAMismatch) {
  runRanks(3, GetParam(), [](Communicator& world) {
    std::vector<float> values(world.rank() == 1 ? 300'000 : 400'000);
    errorOf<MismatchError>([&] { world.allreduce(std::span(values)); });
    Communicator again = world.shrink();
    EXPECT_EQ(again.rank(), world.rank());
    EXPECT_EQ(again.size(), 3);
    expectAllreduceWorks(again, 400'000);
    EXPECT_THROW(world.shrink(), ArgumentError);
  });
}

TEST(SetUp, NamesTheRankWhoseOptionsDiffer) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    Options options = testOptions();
    options.reproducible = rank == 1;
    const auto error = errorOf<SetupError>([&] { Communicator(store, rank, 3, options); });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("WIGWAG_REPRODUCIBLE=1")));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
  });
}

TEST(SetUp, NamesTheRankWhoseVersionDiffers) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    const Exchange meet = allgatherThrough(store, rank, 3, testOptions());
    // A later version's terms begin alike, and nothing can be said of the rest.
    const auto exchange = [&](const std::string& part) {
      const std::string terms = detail::WireWriter().putString("Wigwag 99.0").bytes();
      return meet(rank == 2 ? part[0] + detail::WireWriter().putString(terms).putString("?").bytes()
                            : part);
    };
    const auto error =
        errorOf<SetupError>([&] { Communicator::fromExchange(exchange, rank, 3, testOptions()); });
    EXPECT_THAT(error.what(), HasSubstr("rank 2 has Wigwag 99.0"));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
  });
}

TEST(SetUp, AdmitsNoRankThatCanReadTheStoreButLacksTheSecret) {
  const ScopedTestClock clock;
  for (const Placement placement : {Placement::kOneHost, Placement::kTcp}) {
    const std::jthread other([] { advanceClockInSteps(2s); });  // a refused dial is tried again
    const auto store = std::make_shared<MemoryStore>();
    runThreads(2, [&](int rank) {
      Options options = place(testOptions(), placement, rank);
      options.secret = rank == 0 ? "right" : "wrong";
      EXPECT_THAT(errorOf<Error>([&] { Communicator(store, rank, 2, options); }).what(),
                  HasSubstr("WIGWAG_SECRET"));
      options.secret = "right";
      Communicator world(store, rank, 2, options);
      expectAllreduceWorks(world);
    });
  }
}

TEST(SetUp, RefusesAForcedTransportThatCannotBeHad) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(2, [&](int rank) {
    Options options = place(testOptions(), Placement::kTcp, rank);
    options.transport = Transport::kShm;
    EXPECT_THAT(errorOf<SetupError>([&] { Communicator(store, rank, 2, options); }).what(),
                HasSubstr("WIGWAG_TRANSPORT"));
  });
}

}  // namespace
}  // namespace wigwag::test
