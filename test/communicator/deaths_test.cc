// Faults that need ranks as processes: dying, freezing, forking, and running out of something.

#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <utility>

#include "core/os/socket.h"
#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Deaths);
WIGWAG_ON_EACH_PLACEMENT(Shrink);

using Counter = Shared<std::atomic<int>>;

// A rank's own call can end before the others' do, so faults come only after this.
void meet(Communicator& world, const Counter& arrived) {
  expectAllreduceWorks(world, 77);
  ++*arrived;
  waitUntil([&] { return *arrived >= world.size(); });
}

// Options whose interrupt check calls `hook`, if it is set. A rank in `shrink` does that whenever
// it waits.
Options optionsWithHook(const std::function<void()>& hook) {
  Options options = testOptions();
  options.interruptCheck = [&hook] {
    if (hook) hook();
  };
  return options;
}

// Makes the barrier that follows `meet`, and counts up `ready`. The barrier gets its short timeout
// only once that count is `wanted`.
TimeoutError timeOutInBarrier(Communicator& world, const Counter& ready, int wanted,
                              std::chrono::milliseconds timeout) {
  const Request request = world.barrierAsync();
  awaitCall(world, 2);
  ++*ready;
  waitUntil([&] { return *ready >= wanted; });
  world.setTimeout(timeout);
  return errorOf<TimeoutError>([&] { request.wait(); });
}

std::vector<int> oldRanksIn(Communicator& group, int oldRank) {
  std::vector<int> ranks(static_cast<std::size_t>(group.size()));
  group.allgather(std::span(&oldRank, 1), std::span(ranks));
  return ranks;
}

TEST_P(Deaths, AreToldToEveryRankWithHostAndPidDespiteAForkedChild) {
  const Counter arrived;
  const Counter informed;
  const Counter victim;
  RankProcesses ranks(9, GetParam(), [&](Communicator& world) {
    if (world.rank() == 5) *victim = getpid();
    meet(world, arrived);
    if (world.rank() == 5) {
      if (fork() == 0) {
        waitUntil([&] { return *informed == 8; });
        _exit(0);
      }
      (void)raise(SIGKILL);
    }
    // Even ranks wait for a living rank, so only the control connections can tell them.
    std::array value{0};
    const auto error = errorOf<PeerError>([&] {
      if (world.rank() % 2 == 0) world.receive(std::span(value), (world.rank() + 2) % 10);
      world.barrier();
    });
    ++*informed;
    EXPECT_THAT(error.what(),
                AllOf(HasSubstr("rank 5 ("), HasSubstr("pid " + std::to_string(*victim) + ") died"),
                      HasSubstr(world.rank() % 2 == 0 ? "receive" : "barrier #2")));
    EXPECT_THAT(error.ranks(), ElementsAre(5));
  });
  ranks.joinAllBut({5});
}

TEST_P(Deaths, CanBeWitnessedFromTheEndOfSetUp) {
  for (int round = 0; round < 5; ++round) {
    std::latch looked(4);
    runRanks(4, GetParam(), [&](Communicator& world) {
      const auto& roster = healthOf(world).roster();
      for (const int other : roster.neighbours())
        EXPECT_TRUE(roster.peer(other).hasIdleConnection());
      looked.arrive_and_wait();
    });
  }
}

TEST_P(Deaths, FailEveryGroupOfTheRankAndLetThemEndInAnyOrder) {
  const Counter arrived;
  RankProcesses ranks(3, GetParam(), [&](Communicator& world) {
    std::vector<std::optional<Communicator>> groups;
    for (int i = 0; i < 3; ++i) groups.push_back(world.split(0));
    auto unaffected = world.split(world.rank() == 2 ? kNoColour : 0);
    meet(world, arrived);
    if (world.rank() == 2) (void)raise(SIGKILL);
    const auto start = Clock::now();
    for (std::size_t i = 0; i < 3; ++i) {
      auto& group = groups[world.rank() == 0 ? i : 2 - i];
      EXPECT_THAT(errorOf<PeerError>([&] { expectAllreduceWorks(*group, 500'000); }).ranks(),
                  ElementsAre(2));
      group.reset();
    }
    EXPECT_LT(Clock::now() - start, kPromptly);
    expectAllreduceWorks(*unaffected);
  });
  ranks.joinAllBut({2});
}

TEST_P(Deaths, AFrozenRankIsCalledFrozenAndFencedOut) {
  const Counter arrived;
  const Counter ready;
  const Counter timedOut;
  const Counter recovered;
  const ScopedTestClock clock;
  RankProcesses ranks(3, GetParam(), [&](Communicator& world) {
    meet(world, arrived);
    if (world.rank() == 1) {
      (void)raise(SIGSTOP);
      EXPECT_THROW((world.barrier(), world.barrier()), Error);
      EXPECT_THAT(errorOf<PeerError>([&] { world.shrink(); }).what(), HasSubstr("fenced out"));
      return;
    }
    const auto error = timeOutInBarrier(world, ready, 3, 500ms);
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 1"), HasSubstr("is frozen:"),
                                    HasSubstr("allreduce of 77 float32")));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
    world.setTimeout(1min);
    ++*timedOut;
    Communicator rest = world.shrink();
    EXPECT_THAT(oldRanksIn(rest, world.rank()), ElementsAre(0, 2));
    ++*recovered;
  });
  ranks.awaitSignals({1});
  waitUntil([&] { return *ready == 2; });
  advanceClockInSteps(400ms);
  ++*ready;
  waitUntil([&] { return *timedOut == 2; });
  advanceClockInSteps(1s);
  ranks.join(0);
  ranks.join(2);
  EXPECT_EQ(*recovered, 2);
  ranks.signal(1, SIGCONT);
  ranks.join(1);
}

TEST_P(Deaths, AForkedChildNeitherUsesNorDisturbsItsParent) {
  RankProcesses ranks(2, GetParam(), [](Communicator& world) {
    auto values = patternOf<float>(world.rank(), 300'000);
    Request request = world.allreduceAsync(std::span(values));
    const pid_t child = fork();
    if (child == 0) {
      try {
        world.barrier();
      } catch (const ArgumentError&) {
        request = {};
        leave(world);
        _exit(7);
      }
      _exit(1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), 7);
    request.wait();
    EXPECT_TRUE(values == sumOfPatterns<float>(2, values.size()));
    expectAllreduceWorks(world);
  });
  ranks.joinAllBut();
}

// Returns 0 if killed ranks leave both folders empty, and 2 if it cannot have fresh ones.
int killAllInFreshFolders() {
  constexpr std::array kFolders = {"/tmp", "/dev/shm"};
  if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) != 0) return 2;
  for (const char* folder : kFolders) {
    if (mount("", folder, "tmpfs", 0, nullptr) != 0) return 2;
  }
  std::filesystem::create_directories(testing::TempDir());
  const auto countFiles = [&] {
    std::ptrdiff_t files = 0;
    for (const char* folder : kFolders)
      files += std::distance(std::filesystem::recursive_directory_iterator(folder), {});
    return files;
  };
  const std::ptrdiff_t before = countFiles();
  for (const Placement placement : kPlacements) {
    const Counter arrived;
    RankProcesses ranks(3, placement, [&](Communicator& world) {
      meet(world, arrived);
      pause();
    });
    waitUntil([&] { return *arrived == 3; });
    ranks.joinAllBut({0, 1, 2});
  }
  return countFiles() == before && !testing::Test::HasFailure() ? 0 : 1;
}

TEST(KillingEveryRank, LeavesNoFileBehind) {
  const pid_t child = fork();
  if (child == 0) _exit(killAllInFreshFolders());
  int status = 0;
  waitpid(child, &status, 0);
  if (WEXITSTATUS(status) == 2) GTEST_SKIP() << "this user may not make a mount namespace";
  EXPECT_EQ(status, 0);
}

TEST(AnotherUser, IsDroppedAtARanksUnixSocket) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  RankProcesses ranks(1, Placement::kOneHost, [](Communicator& world) {
    const detail::connect::Endpoint& self =
        detail::communicator::Group::of(world).roster().member(0);
    const detail::os::SocketAddress address = self.unixAddress();
    // A silent caller of the rank's own user has 10 s to speak.
    const auto isDroppedAs = [&](uid_t user, int milliseconds) {
      EXPECT_EQ(syscall(SYS_setresuid, -1, user, -1), 0);  // this thread alone
      const detail::os::FileDescriptor socket = detail::os::startConnect(address);
      EXPECT_EQ(syscall(SYS_setresuid, -1, 0, -1), 0);
      EXPECT_TRUE(socket);
      pollfd end{socket.get(), POLLRDHUP, 0};
      return poll(&end, 1, milliseconds) == 1;
    };
    EXPECT_FALSE(isDroppedAs(0, 300));
    EXPECT_TRUE(isDroppedAs(65534, 8000));
  });
  ranks.joinAllBut();
}

TEST(Limits, OnDescriptorsAreNamedToEveryRank) {
  const Counter arrived;
  RankProcesses ranks(2, Placement::kOneHost, [&](Communicator& world) {
    world.split(0);
    meet(world, arrived);
    std::vector<int> held;
    if (world.rank() == 0) {
      const rlimit limit{64, 64};
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
      for (int spare = dup(1); spare >= 0; spare = dup(1)) held.push_back(spare);
    }
    // A sanitizer needs a descriptor of its own to look at an exception.
    try {
      world.split(0);
      ADD_FAILURE() << "the split succeeded";
    } catch (const Error& error) {
      for (const int spare : held) close(spare);
      EXPECT_THAT(error.what(), AllOf(HasSubstr("ulimit -n"), HasSubstr("64")));
    }
  });
  ranks.joinAllBut();
}

// Ranks 3 and 6 are no neighbours, so they have no connection yet.
TEST(Limits, OnDescriptorsCostAShrinkOnlyTheRankThatHasReachedIt) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "a sanitizer needs a descriptor to look at an exception";
  const Counter arrived;
  RankProcesses ranks(8, Placement::kTcp, [&](Communicator& world) {
    meet(world, arrived);
    std::array value{0};
    if (world.rank() != 3) {
      waitUntil([&] { return healthOf(world).hasFailed(); });
      world = world.shrink();
      EXPECT_EQ(world.size(), 7);
      return expectAllreduceWorks(world);
    }
    const rlimit limit{64, 64};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    while (dup(1) >= 0) continue;
    errorOf<ResourceError>([&] { world.receive(std::span(value), 6); });
    EXPECT_THAT(errorOf<ResourceError>([&] { world.shrink(); }).what(), HasSubstr("ulimit -n"));
  });
  ranks.joinAllBut();
}

TEST(Limits, OnMemoryAreNamedToEveryRank) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "a sanitizer cannot live without new mappings";
  // Of the shared-memory buffer, its maker runs out and then a rank that maps it; then an end of a
  // link does.
  for (const auto& [limited, splits] : {std::pair{0, true}, {1, true}, {0, false}, {1, false}}) {
    const Counter arrived;
    RankProcesses ranks(
        2, Placement::kOneHost, [&, limited = limited, splits = splits](Communicator& world) {
          if (splits) world.split(0);
          meet(world, arrived);
          if (world.rank() == limited) {
            std::size_t pages = 0;
            std::ifstream("/proc/self/statm") >> pages;
            const rlim_t bytes = pages * static_cast<rlim_t>(getpagesize()) + (256 << 10);
            const rlimit limit{bytes, bytes};
            ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
          }
          ++*arrived;
          waitUntil([&] { return *arrived == 4; });
          std::array value{0};
          const auto error = errorOf<Error>([&] {
            if (splits) world.split(0);
            const Request sent = world.sendAsync(std::span(value), 1 - world.rank());
            world.receive(std::span(value), 1 - world.rank(), /*tag=*/1);
          });
          EXPECT_THAT(error.what(), HasSubstr("ulimit -v"));
        });
    ranks.joinAllBut();
  }
}

TEST_P(Shrink, GoesOnWithoutRankZeroAndAgainWithoutAnother) {
  const Counter arrived;
  const Counter arrivedAgain;
  RankProcesses ranks(5, GetParam(), [&](Communicator& world) {
    const int rank = world.rank();
    meet(world, arrived);
    if (rank == 0) (void)raise(SIGKILL);
    errorOf<PeerError>([&] { expectAllreduceWorks(world, 300'000); });
    world = world.shrink();
    EXPECT_THAT(oldRanksIn(world, rank), ElementsAre(1, 2, 3, 4));
    meet(world, arrivedAgain);
    if (rank == 3) (void)raise(SIGKILL);
    EXPECT_THAT(errorOf<PeerError>([&] { world.barrier(); }).ranks(), ElementsAre(2));
    world = world.shrink();
    EXPECT_THAT(oldRanksIn(world, rank), ElementsAre(1, 2, 4));
    expectAllreduceWorks(world, 300'000);
  });
  ranks.joinAllBut({0, 3});
}

TEST_P(Shrink, NeedsNoMajorityOfRanksThatAreProvedDead) {
  const Counter arrived;
  const Counter asked;
  std::function<void()> hook;
  const auto body = [&](Communicator& world) {
    meet(world, arrived);
    if (world.rank() == 1) (void)raise(SIGKILL);
    errorOf<PeerError>([&] { world.barrier(); });
    if (world.rank() < 3) {  // these die while the others are agreeing
      waitUntil([&] { return *asked >= 2; });
      (void)raise(SIGKILL);
    }
    hook = [&] { ++*asked; };
    Communicator rest = world.shrink();
    EXPECT_THAT(oldRanksIn(rest, world.rank()), ElementsAre(3, 4));
  };
  RankProcesses(5, GetParam(), body, optionsWithHook(hook)).joinAllBut({0, 1, 2});
}

TEST_P(Shrink, GoesOnIfARankDiesAtAnyPointInIt) {
  for (int fatal = 1; fatal <= 5; ++fatal) {
    const Counter arrived;
    std::function<void()> hook;
    const auto body = [&](Communicator& world) {
      const int rank = world.rank();
      meet(world, arrived);
      if (rank == 0) {
        hook = [checks = 0, fatal]() mutable {
          if (++checks == fatal) (void)raise(SIGKILL);
        };
      }
      world = world.shrink();
      if (rank == 0) (void)raise(SIGKILL);
      if (world.size() == 4) {
        EXPECT_THAT(errorOf<PeerError>([&] { world.barrier(); }).ranks(), ElementsAre(0));
        world = world.shrink();
      }
      EXPECT_THAT(oldRanksIn(world, rank), ElementsAre(1, 2, 3));
    };
    RankProcesses(4, GetParam(), body, optionsWithHook(hook)).joinAllBut({0});
  }
}

TEST(ShrinkWithARankThatFreezesInIt, GoesOnSoonAndNeverGivesThatRankAJob) {
  const Counter arrived;
  const Counter asked;
  const Counter isFrozen;
  const ScopedTestClock clock;
  std::function<void()> hook;
  const auto body = [&](Communicator& world) {
    meet(world, arrived);
    if (world.rank() == 3) (void)raise(SIGKILL);
    errorOf<PeerError>([&] { world.barrier(); });
    if (world.rank() == 0) {
      hook = [&] { ++*asked; };
      EXPECT_THROW(world.shrink(), PeerError);
      return;
    }
    waitUntil([&] { return *isFrozen == 1; });
    const auto start = Clock::now();
    Communicator rest = world.shrink();
    EXPECT_LT(Clock::now() - start, kPromptly);
    EXPECT_THAT(oldRanksIn(rest, world.rank()), ElementsAre(1, 2));
  };
  Options options = optionsWithHook(hook);
  options.linkTimeout = 2s;
  RankProcesses ranks(4, Placement::kOneHost, body, options);
  waitUntil([&] { return *asked >= 3; });
  ranks.signal(0, SIGSTOP);
  ranks.awaitSignals({0});
  *isFrozen = 1;
  advanceClockInSteps(2s);  // not all of the wait, so that the live ranks have time to answer
  ranks.join(1);
  ranks.join(2);
  ranks.signal(0, SIGCONT);
  ranks.joinAllBut({3});
}

// Rank 3 is as slow as a starved process, and rank 1 is the one that has not made the call.
TEST_P(Shrink, NeitherBlamesNorLeavesOutAStoppedRankThatHasMadeTheCall) {
  const Counter arrived;
  const Counter stage;
  const Counter timedOut;
  const ScopedTestClock clock;
  RankProcesses ranks(5, GetParam(), [&](Communicator& world) {
    meet(world, arrived);
    while (world.rank() == 1) pause();
    const Request request = world.barrierAsync();
    awaitCall(world, 2);
    // The call is shown by the tick that answers the first query, and the second goes out after it.
    advanceClock(detail::timing::kCallProbeInterval + detail::timing::kGroupTick);
    for (int query = 0; query < 2; ++query) (void)world.status();
    ++*stage;
    waitUntil([&] { return *stage == 5; });
    if (world.rank() != 3) world.setTimeout(1ms);
    EXPECT_THAT(errorOf<TimeoutError>([&] { request.wait(); }).ranks(), ElementsAre(1));
    world.setTimeout(1min);
    ++*timedOut;
    Communicator rest = world.shrink();
    EXPECT_THAT(oldRanksIn(rest, world.rank()), ElementsAre(0, 2, 3, 4));
  });
  waitUntil([&] { return *stage == 4; });
  ranks.signal(3, SIGSTOP);
  ranks.awaitSignals({3});
  ++*stage;
  waitUntil([&] { return *timedOut == 3; });
  advanceClockInSteps(6s);
  ranks.signal(3, SIGCONT);
  ranks.joinAllBut({1});
}

TEST(Shrinking, TellsTheLastCallThatAllSurvivorsHaveFinished) {
  const Counter arrived;
  const Counter sent;
  RankProcesses ranks(3, Placement::kTcp, [&](Communicator& world) {
    meet(world, arrived);
    std::array value{5};
    if (world.rank() == 2) world.gather(std::span(value), {}, 0);  // it only sends
    if (world.rank() == 2) ++*sent;
    waitUntil([&] { return *sent == 1; });
    if (world.rank() == 1) (void)raise(SIGKILL);
    const Communicator rest = world.shrink();
    EXPECT_EQ(world.finishedCalls(), world.rank() == 2 ? 2 : 1);
    EXPECT_EQ(rest.finishedBeforeShrink(), 1);
    EXPECT_EQ(rest.finishedCalls(), 0);
  });
  ranks.joinAllBut({1});
}

TEST(LeavingAfterAFailure, IsPromptThoughAFrozenRankHasNotReadItsData) {
  const Counter arrived;
  RankProcesses ranks(2, Placement::kTcp, [&](Communicator& world) {
    std::optional<Communicator> healthy = world.split(0);
    meet(world, arrived);
    if (world.rank() == 1) (void)raise(SIGSTOP);
    world.setTimeout(50ms);
    std::vector<int> values(4'000'000);
    errorOf<TimeoutError>([&] { world.broadcast(std::span(values), 0); });
    const auto start = Clock::now();
    leave(world);
    healthy.reset();
    EXPECT_LT(Clock::now() - start, kPromptly);
  });
  ranks.joinAllBut({1});
}

// Two of four ranks freeze, and the others shrink in `afterwards` once they have timed out.
void freezeHalf(const std::vector<int>& frozen,
                const std::function<void(Communicator&)>& afterwards) {
  const Counter arrived;
  const Counter ready;
  const Counter shrinking;
  const ScopedTestClock clock;
  constexpr auto kShrinkTimeout = 4s;
  std::function<void()> hook;
  const auto body = [&](Communicator& world) {
    meet(world, arrived);
    if (std::ranges::binary_search(frozen, world.rank())) (void)raise(SIGSTOP);
    timeOutInBarrier(world, ready, 3, 300ms);
    world.setTimeout(kShrinkTimeout);
    hook = [&shrinking, isCounted = false]() mutable {
      if (!std::exchange(isCounted, true)) ++*shrinking;
    };
    afterwards(world);
  };
  RankProcesses ranks(4, Placement::kTcp, body, optionsWithHook(hook));
  ranks.awaitSignals(frozen);
  ++*ready;
  waitUntil([&] { return *shrinking == 2; });
  advanceClockInSteps(kShrinkTimeout);
  ranks.joinAllBut(frozen);
}

TEST(ShrinkInAnEvenSplit, IsRefusedToTheHalfWithoutTheLowestRank) {
  freezeHalf({0, 3}, [](Communicator& world) {
    const auto error = errorOf<PeerError>([&] { world.shrink(); });
    EXPECT_THAT(error.what(), HasSubstr("minority"));
    EXPECT_THAT(error.ranks(), ElementsAre(0, 3));
  });
}

// Rank 1 holds rank 2's vote, and might go on by it. So that rank's death must not make a half of
// 0.
TEST(ShrinkInAnEvenSplit, CountsADeadRankThatHadVotedWithTheOthers) {
  const Counter arrived;
  const Counter votes;
  Options options = testOptions();
  options.linkTimeout = 2s;  // in real time, since rank 1 has to answer a liveness round within it
  const Communicator* voter = nullptr;
  options.interruptCheck = [&] {
    if (voter == nullptr || !healthOf(*voter).shrinkAgreement().hasExcluded(0)) return;
    ++*votes;
    (void)raise(SIGKILL);
  };
  RankProcesses ranks(
      3, Placement::kTcp,
      [&](Communicator& world) {
        meet(world, arrived);
        if (world.rank() == 0) (void)raise(SIGSTOP);
        while (world.rank() == 1) pause();
        if (world.rank() == 2) voter = &world;
        EXPECT_THAT(errorOf<PeerError>([&] { world.shrink(); }).what(), HasSubstr("fenced out"));
      },
      options);
  ranks.awaitSignals({0});
  waitUntil([&] { return *votes == 1; });
  ranks.signal(1, SIGSTOP);
  ranks.awaitSignals({1, 2});
  ranks.signal(0, SIGCONT);
  ranks.joinAllBut({1, 2});
}

TEST(ShrinkInAnEvenSplit, LetsTheHalfWithTheLowestRankGoOn) {
  freezeHalf({1, 2}, [](Communicator& world) {
    world.setTimeout(1min);
    Communicator half = world.shrink();
    EXPECT_EQ(half.size(), 2);
    half.barrier();
  });
}

}  // namespace
}  // namespace wigwag::test
