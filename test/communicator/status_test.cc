// The status of real ranks. test/system/network/ has that of a job on several hosts.

#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <latch>
#include <thread>

#include "core/os/socket.h"
#include "test/communicator/helpers.h"
#include "test/support/log_lines.h"
#include "transport/connect/framed_socket.h"

namespace wigwag::test {
namespace {

using testing::ContainsRegex;
using testing::IsEmpty;

WIGWAG_ON_EACH_PLACEMENT(Status);

Options warningAfter(std::chrono::milliseconds time) {
  Options options = testOptions();
  options.stallWarning = time;
  return options;
}

// The first status whose verdict holds `text`.
JobStatus statusWith(const Communicator& group, const std::string& text,
                     StatusDetail detail = StatusDetail::kCounts) {
  std::optional<JobStatus> latest;
  waitUntil([&] {
    std::this_thread::sleep_for(50ms);
    latest = group.status(detail);
    return latest->verdict().find(text) != std::string::npos;
  });
  return *latest;
}

detail::os::FileDescriptor sendPing(std::uint64_t id, int pid) {
  detail::connect::Endpoint endpoint;
  endpoint.id = id;
  endpoint.pid = pid;
  auto socket = detail::os::startConnect(endpoint.statusAddress());
  const std::string ping =
      detail::connect::encodeFrame(detail::connect::FrameType::kStatusPing, {});
  detail::os::sendSome(socket, ping.data(), ping.size());
  return socket;
}

bool isAnsweredWithin(const detail::os::FileDescriptor& socket, std::chrono::milliseconds time) {
  char byte = 0;
  detail::os::pollUntil(socket, POLLIN, detail::Clock::now() + time);
  return detail::os::receiveSome(socket, &byte, 1) == 1;
}

TEST_P(Status, ShowsWhomAGroupWaitsForAndThenTheDelayThatItHasCaused) {
  runRanks(4, GetParam(), [](Communicator& world) {
    std::optional<Communicator> upper = world.split(world.rank() > 0 ? 0 : kNoColour);
    if (upper) upper->setName("upper");
    if (world.rank() == 2) {
      const JobStatus stuck = statusWith(world, "Ranks 1 and 3 have waited", StatusDetail::kCalls);
      EXPECT_THAT(
          stuck.verdict(),
          HasSubstr(
              R"(in call #1 (allreduce of 1001 float32 with sum) of group "upper" [1, 2, 3] for rank 2)"));
      EXPECT_THAT(stuck.culprits(), ElementsAre(2));
      EXPECT_THAT(stuck.json(), HasSubstr(R"("size":3,"failure":"","waiting_for":[2])"));
      EXPECT_THAT(stuck.trace(), HasSubstr(R"("name":"waiting for rank 2")"));
    }
    if (upper) expectAllreduceWorks(*upper);
    if (world.rank() == 2) {
      const auto hasCaused = testing::Matches(
          ContainsRegex(R"(delay_caused_seconds_total[^}]*upper[^}]*rank="2". (0\.[4-9]|[1-9]))"));
      waitUntil([&] {
        std::this_thread::sleep_for(50ms);
        return hasCaused(JobStatus::metrics(std::array{world.status()}));
      });
    }
    world.barrier();
  });
}

TEST_P(Status, NamesMessagesThatWaitForEachOtherAsADeadlock) {
  runRanks(3, GetParam(), [](Communicator& world) {
    std::array value{0};
    if (world.rank() < 2)
      return void(errorOf<AbortError>([&] { world.receive(std::span(value), 1 - world.rank()); }));
    EXPECT_THAT(statusWith(world, "Deadlock").verdict(),
                ContainsRegex("rank 0 .* waits in a receive of the world for rank 1, which waits "
                              "in a receive of the world for rank 0"));
    world.abort("enough\x1b[2J\n\xff");
    const JobStatus failed = world.status();
    EXPECT_THAT(failed.text(), HasSubstr("aborted: enough\\u001b[2J\\u000a\xef\xbf\xbd"));
    EXPECT_THAT(failed.json(), HasSubstr("aborted: enough\\u001b[2J\\u000a\xef\xbf\xbd\""));
    EXPECT_THROW(failed.trace(), ArgumentError);
  });
}

TEST_P(Status, ShowsReceivesThatHaveATimeoutThoughNoThreadWaitsForThem) {
  runRanks(2, GetParam(), [](Communicator& world) {
    const std::array sent{world.rank()};
    std::array received{-1};
    const detail::fault::BlockedCallers& waits = healthOf(world).blockedCallers();
    const Request request = world.receiveAsync(std::span(received), 1 - world.rank());
    EXPECT_THAT(waits.all(), IsEmpty());
    request.setTimeout(60s);
    request.setTimeout(60s);
    EXPECT_LE(waits.all().size(), 1U);
    EXPECT_TRUE(waits.longerThan({}).peers.empty()) << "a timeout's blame stays with this rank";
    if (world.rank() == 1) waitUntil([&] { return request.isDone(); });
    if (world.rank() == 0) {
      EXPECT_THAT(statusWith(world, "may yet end").verdict(),
                  HasSubstr("waits in a receive of the world for rank 1"));
    }
    world.send(std::span(sent), 1 - world.rank());
    waitUntil([&] { return request.isDone(); });
    EXPECT_THAT(waits.all(), IsEmpty());
  });
}

TEST(StatusOfAJob, ReachesRanksThatShareNoGroupWithTheAskerAndNamesTheDead) {
  const Shared<std::atomic<int>> stage;
  RankProcesses ranks(4, Placement::kTcp, [&](Communicator& world) {
    std::vector<Communicator> pairs;
    for (const int low : {0, 1, 2}) {
      if (world.rank() == low || world.rank() == low + 1)
        pairs.push_back(world.subgroup(std::array{low, low + 1}));
    }
    const int rank = world.rank();
    world.barrier();
    leave(world);
    ++*stage;
    waitUntil([&] { return *stage >= 4; });
    if (rank == 3) raise(SIGKILL);
    if (rank != 0) return waitUntil([&] { return *stage == 5; });
    const JobStatus status = statusWith(pairs[0], "has died");
    EXPECT_THAT(status.text(), HasSubstr("A job of 4 ranks on 4 hosts\n"));
    EXPECT_THAT(status.culprits(), ElementsAre(3));
    ++*stage;
  });
  ranks.joinAllBut({3});
}

TEST(StatusOfAJob, IsRefusedToAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  const Shared<std::atomic<bool>> isFormed;
  const Shared<std::atomic<bool>> isOver;
  const Shared<std::atomic<std::uint64_t>> id;
  RankProcesses ranks(1, Placement::kOneHost, [&](Communicator& world) {
    *id = healthOf(world).roster().member(0).id;
    *isFormed = true;
    waitUntil([&] { return isOver->load(); });
  });
  waitUntil([&] { return isFormed->load(); });
  EXPECT_TRUE(isAnsweredWithin(sendPing(*id, ranks.pid(0)), 1min));
  ASSERT_EQ(seteuid(65534), 0);
  EXPECT_FALSE(isAnsweredWithin(sendPing(*id, ranks.pid(0)), 1min));
  EXPECT_THAT(JobStatus::find(ranks.pid(0)), IsEmpty());
  ASSERT_EQ(seteuid(0), 0);
  *isOver = true;
  ranks.joinAllBut();
}

TEST(StallWarning, IsOneLineForTheJobHoweverLongTheStallLasts) {
  const LogLines log;
  std::latch formed(8);
  const auto body = [&](Communicator& world) {
    formed.arrive_and_wait();
    if (world.rank() == 5) {
      waitUntil([&] { return !log.get().empty(); });
      // The rank that has warned looks again, and the others would have by then.
      const auto longer = testing::Matches(ContainsRegex("waited ([89]|[1-9][0-9])[.0-9]* s"));
      waitUntil([&] {
        std::this_thread::sleep_for(200ms);
        return longer(world.status().verdict());
      });
    }
    world.barrier();
  };
  runRanks(8, Placement::kOneHost, body, warningAfter(3s));
  EXPECT_THAT(
      log.get(),
      ElementsAre(
          ContainsRegex(
              "waited .* s in call #1 .barrier. of the world for rank 5; rank 5 .* is busy"),
          ContainsRegex("^the stall has ended after [.0-9]+ s$")));
}

TEST(StallWarning, LastsUntilTheCallEndsThoughSomeOfItsDataMoves) {
  const LogLines log;
  Options options = warningAfter(2s);
  options.algorithm = Algorithm::kDirect;
  const auto body = [&](Communicator& world) {
    if (world.rank() > 0) waitUntil([&] { return !log.get().empty(); });
    if (world.rank() == 2) {
      statusWith(world, "Ranks 0 and 1 have waited");
      EXPECT_THAT(log.get(), testing::Each(HasSubstr("waited")));
    }
    expectAllreduceWorks(world);
  };
  runRanks(3, Placement::kTcp, body, options);
  EXPECT_THAT(log.get(), testing::Contains(HasSubstr("has ended")).Times(1));
}

TEST(StallWarning, NamesARankThatHasNotComeToAFurtherGroupsStore) {
  const LogLines log;
  const auto store = std::make_shared<MemoryStore>();
  const auto body = [&](Communicator& world) {
    if (world.rank() == 0) return;
    if (world.rank() == 1) waitUntil([&] { return !log.get().empty(); });
    Options options = warningAfter(2s);
    options.globalRanks = {1, 2};
    const Communicator pair(store, world.rank() - 1, 2, options);
  };
  runRanks(3, Placement::kOneHost, body);
  EXPECT_THAT(log.get(), ElementsAre(ContainsRegex("^rank 2 has waited .* s in the set-up of group "
                                                   ".1, 2. for rank 1; rank 1 .* is busy"),
                                     HasSubstr("has ended")));
}

TEST(StatusOfAJob, PassesOverAThreadThatOnlyListens) {
  std::latch hasListenedLong(1);
  runRanks(2, Placement::kOneHost, [&](Communicator& world) {
    std::array value{0};
    if (world.rank() == 0) {
      hasListenedLong.wait();
      world.barrier();
      world.barrier();
      return world.send(std::span(value), 1);
    }
    const std::jthread listener([&] { world.receive(std::span(value), 0); });
    statusWith(world, "Rank 1 has waited");
    hasListenedLong.count_down();
    world.barrier();
    EXPECT_THAT(statusWith(world, "in call #2").verdict(),
                ContainsRegex("^Rank 0 has waited [^;]* for rank 1; rank 1 [^;]* is busy[^;]*$"));
    world.barrier();
  });
}

TEST(StatusOfAJob, ForgetsAGroupThatAShrinkHasReplaced) {
  RankProcesses ranks(3, Placement::kOneHost, [](Communicator& world) {
    if (world.rank() == 1) raise(SIGKILL);
    errorOf<PeerError>([&] { world.barrier(); });
    Communicator rest = world.shrink();
    rest.barrier();
    const std::string text = rest.status().text();
    EXPECT_THAT(text, AllOf(HasSubstr("A job of 2 ranks"), testing::Not(HasSubstr("died"))));
    rest.barrier();
  });
  ranks.joinAllBut({1});
}

TEST(StatusOfAJob, DoesNoHarmToARankThatHasNoDescriptorToSpare) {
  const Shared<std::atomic<int>> stage;
  const Shared<std::atomic<std::uint64_t>> id;
  RankProcesses ranks(2, Placement::kOneHost, [&](Communicator& world) {
    std::vector<int> taken;
    if (const rlimit limit{256, 256}; world.rank() == 1) {
      *id = healthOf(world).roster().member(1).id;
      EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
      while (taken.emplace_back(dup(STDERR_FILENO)) >= 0) continue;
    }
    ++*stage;
    waitUntil([&] { return *stage >= 3; });
    for (const int descriptor : taken) close(descriptor);
    waitUntil([&] { return *stage == 4; });
    Communicator again = world.subgroup(std::array{1, 0});
    expectAllreduceWorks(again);
  });
  waitUntil([&] { return *stage == 2; });
  const auto socket = sendPing(*id, ranks.pid(1));
  isAnsweredWithin(socket, 1500ms);  // longer than a rank tries to accept a peer
  ++*stage;
  EXPECT_TRUE(isAnsweredWithin(socket, 1min));
  ++*stage;
  ranks.joinAllBut();
}

TEST(StallWarning, IsOffAtZeroAndBelowTheLevelOfWarnings) {
  const LogLines log;
  Options silent = warningAfter(1ms);
  silent.log = LogLevel::kOff;
  for (const Options& options : {warningAfter(0ms), silent}) {
    const auto body = [](Communicator& world) {
      if (world.rank() == 1) statusWith(world, "is busy");
      world.barrier();
    };
    runRanks(2, Placement::kOneHost, body, options);
  }
  EXPECT_THAT(log.get(), IsEmpty());
}

TEST(StallWarning, NamesTheRanksThatHaveNotComeToTheStore) {
  const ScopedTestClock clock;
  const LogLines log;
  const auto store = std::make_shared<MemoryStore>();
  Options options = warningAfter(1min);
  options.timeout = 1000h;
  options.globalRanks = {4, 9};
  runThreads(2, [&](int rank) {
    if (rank == 1) {
      waitUntil([&] {
        advanceClock(1s);
        return !log.get().empty();
      });
    }
    const Communicator group(store, rank, 2, options);
  });
  EXPECT_THAT(log.get(),
              ElementsAre(ContainsRegex("group of 2 has waited [0-9]+ s at its store for rank 9$"),
                          HasSubstr("the stall has ended")));
}

TEST(StallWarning, NamesAnAbsentRankZeroOnceInANewStoreAndInAUsedOne) {
  const auto store = std::make_shared<MemoryStore>();
  for (int use = 0; use < 2; ++use) {
    const LogLines log;
    std::atomic<int> pollsOfRankTwo = 0;
    runThreads(3, [&](int rank) {
      Options options = rank == 0 ? testOptions() : warningAfter(1ms);
      if (rank == 0) waitUntil([&] { return pollsOfRankTwo >= 2; });
      if (rank == 2) {
        waitUntil([&] { return !log.get().empty(); });
        options.interruptCheck = [&] { ++pollsOfRankTwo; };
      }
      const Communicator group(store, rank, 3, options);
    });
    EXPECT_THAT(
        log.get(),
        ElementsAre(ContainsRegex("group of 3 has waited [0-9]+ s at its store for rank 0$"),
                    HasSubstr("the stall has ended")));
  }
}

TEST(GlobalRanks, AreInTheTextOfAnErrorAndNotInItsRanks) {
  RankProcesses ranks(4, Placement::kOneHost, [](Communicator& world) {
    if (world.rank() == 0) return;
    Communicator outer = world.subgroup(std::array{3, 2, 1});
    if (world.rank() == 3) return;
    Communicator inner = outer.subgroup(std::array{2, 1});
    EXPECT_EQ(inner.globalRank(), world.rank());
    inner.barrier();
    if (world.rank() == 2) raise(SIGKILL);
    std::array value{0};
    EXPECT_THAT(errorOf<ArgumentError>([&] { inner.broadcast(std::span(value), 7); }).what(),
                HasSubstr("broadcast on rank 1:"));
    inner.setName("a\npair");
    const auto error = errorOf<PeerError>([&] { inner.barrier(); });
    EXPECT_THAT(error.what(),
                HasSubstr(R"(barrier #2 on rank 1 in group "a\u000apair" [1, 2]: rank 2 ()"));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
    EXPECT_EQ(inner.shrink().globalRank(), 1);
  });
  ranks.joinAllBut({2});
}

TEST(GlobalRanks, MustBeOneForEachMember) {
  Options options = testOptions();
  for (const std::vector<int>& ranks : {std::vector{1}, {1, 1}, {-1, 0}}) {
    options.globalRanks = ranks;
    EXPECT_THROW(Communicator(std::make_shared<MemoryStore>(), 0, 2, options), ArgumentError);
  }
}

TEST_P(Status, CountsAndCitesOnlyTheUsersCalls) {
  std::latch isSetUp(1);
  std::latch over(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    std::array value{1};
    world.runForSetUp({.collective = Collective::kAllreduce,
                       .input = std::span(value),
                       .output = std::span(value)});
    EXPECT_EQ(value[0], 2);
    EXPECT_EQ(world.recentCalls(), "");
    if (world.rank() == 1) {
      isSetUp.count_down();
      return over.wait();
    }
    EXPECT_EQ(world.finishedCalls(), 0U);
    isSetUp.wait();
    world.setTimeout(50ms);
    EXPECT_THAT(errorOf<TimeoutError>([&] { world.barrier(); }).what(),
                ContainsRegex("^barrier #1 on rank 0: .* has not made call #1; no collective was "
                              "entered there yet$"));
    EXPECT_EQ(world.recentCalls(), "#1 barrier (unfinished)\n");
    over.count_down();
  });
}

TEST(Timeouts, AreNamedForTheSettingThatApplied) {
  const auto errorWith = [](const std::string& name) {
    std::string text;
    Options options = testOptions();
    if (!name.empty()) options.timeoutName = name;
    std::latch over(1);
    const auto body = [&](Communicator& world) {
      if (world.rank() == 1) return over.wait();
      world.setTimeout(50ms);
      text = errorOf<TimeoutError>([&] { world.barrier(); }).what();
      over.count_down();
    };
    runRanks(2, Placement::kOneHost, body, options);
    return text;
  };
  EXPECT_THAT(errorWith(""), HasSubstr("0.05 s (Options::timeout)"));
  EXPECT_THAT(errorWith("timeout="), HasSubstr("0.05 s (timeout=)"));
  setenv("WIGWAG_TIMEOUT", "0.05", 1);
  EXPECT_THAT(errorWith("timeout="), HasSubstr("0.05 s (WIGWAG_TIMEOUT)"));
  unsetenv("WIGWAG_TIMEOUT");
}

}  // namespace
}  // namespace wigwag::test
