// Groups that admit newcomers.

#include <malloc.h>

#include <array>
#include <atomic>
#include <csignal>
#include <latch>
#include <thread>

#include "test/communicator/helpers.h"
#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Grow);

Options withSecret(const std::string& secret = "the job's") {
  Options options = testOptions();
  options.secret = secret;
  return options;
}

// Runs `body` on a thread, as the process that would be placed as `rank`.
std::jthread startNewcomer(Placement placement, int rank,
                           const std::function<void(const Options&)>& body) {
  return std::jthread(
      [=] { EXPECT_NO_THROW(body(place(withSecret(), placement, rank))) << "newcomer " << rank; });
}

const detail::mesh::Peer& peerOf(const Communicator& group, int other) {
  return detail::communicator::Group::of(group).roster().peer(other);
}

TEST_P(Grow, GivesNewcomersTheHighestRanksAndKeepsTheMembersLinks) {
  const auto store = std::make_shared<MemoryStore>();
  std::atomic<int> newRanks = 0;
  const auto work = [](Communicator& world) {
    EXPECT_EQ(world.size(), 6);
    expectAllreduceWorks(world, 100'000);
    Communicator half = world.split(world.rank() % 2).value();
    expectAllreduceWorks(half);
  };
  std::vector<std::jthread> newcomers;
  for (const int rank : {3, 4, 5}) {
    newcomers.push_back(startNewcomer(GetParam(), rank, [&](const Options& options) {
      Communicator world = Communicator::join(store, options);
      newRanks |= 1 << world.rank();
      work(world);
    }));
  }
  const auto body = [&](Communicator& world) {
    expectAllreduceWorks(world);
    const int next = (world.rank() + 1) % 3;
    Communicator grown = world.grow(store, 3);
    EXPECT_EQ(grown.rank(), world.rank());
    EXPECT_EQ(&peerOf(grown, next), &peerOf(world, next));
    EXPECT_EQ(peerOf(grown, next).faultCounts().controlBreaks, 0);
    EXPECT_THAT(errorOf<Error>([&] { world.barrier(); }).what(), HasSubstr("grow"));
    errorOf<Error>([&] { world.shrink(); });
    work(grown);
  };
  runRanks(3, GetParam(), body, withSecret());
  newcomers.clear();
  EXPECT_EQ(newRanks, 0b111'000);
}

TEST_P(Grow, FailsAloneIfANewcomerNeverComesAndLeavesTheOthersWaiting) {
  const ScopedTestClock clock;
  const auto store = std::make_shared<MemoryStore>();
  const std::jthread newcomer = startNewcomer(GetParam(), 2, [&](const Options& options) {
    Communicator world = Communicator::join(store, options);
    expectAllreduceWorks(world);
  });
  const auto body = [&](Communicator& world) {
    world.setTimeout(10s);
    const std::jthread time([&, rank = world.rank()] {
      if (rank != 0) return;
      waitUntil([&] { return store->get("wigwag-grow/answer").has_value(); });
      advanceClockInSteps(10s);
    });
    EXPECT_THAT(errorOf<SetupError>([&] { world.grow(store, 2); }).what(),
                HasSubstr("1 of 2 newcomers came within 10 s"));
    expectAllreduceWorks(world);
    world = world.grow(store, 1);
    expectAllreduceWorks(world);
  };
  runRanks(2, GetParam(), body, withSecret());
}

// Kills its process once it has been written to so often.
class FatalStore final : public Store {
 public:
  FatalStore(const std::string& folder, int writes) : store_(folder), writesLeft_(writes) {}

  void set(const std::string& key, const std::string& value) override {
    store_.set(key, value);
    if (key.find("/rank/") != std::string::npos && --writesLeft_ == 0) (void)raise(SIGKILL);
  }
  std::optional<std::string> get(const std::string& key) override { return store_.get(key); }

 private:
  FileStore store_;
  int writesLeft_;
};

// The last rank leaves, and comes back as a newcomer that dies in the set-up.
TEST_P(Grow, FailsAloneIfANewcomerDies) {
  for (const int writes : {1, 2}) {
    const ScratchDirectory folder;
    const auto body = [&](Communicator& world) {
      std::optional<Communicator> members = world.split(world.rank() == 3 ? kNoColour : 0);
      leave(world);
      if (!members) {
        Communicator::join(std::make_shared<FatalStore>(folder.path(), writes),
                           place(withSecret(), GetParam(), 3));
        return ADD_FAILURE() << "the newcomer has survived";
      }
      const auto error = errorOf<SetupError>(
          [&] { members->grow(std::make_shared<FileStore>(folder.path()), 1); });
      EXPECT_THAT(error.ranks(), ElementsAre(3)) << error.what();
      expectAllreduceWorks(*members);
    };
    RankProcesses(4, GetParam(), body, withSecret()).joinAllBut({3});
  }
}

// Throws what no store of Wigwag's would, from its nth request on.
class FailingStore final : public Store {
 public:
  FailingStore(std::shared_ptr<Store> store, int requests)
      : store_(std::move(store)), requestsLeft_(requests) {}

  void set(const std::string& key, const std::string& value) override { use().set(key, value); }
  std::optional<std::string> get(const std::string& key) override { return use().get(key); }

 private:
  Store& use() {
    if (requestsLeft_-- <= 0) throw std::logic_error("the server has gone away");
    return *store_;
  }

  const std::shared_ptr<Store> store_;
  std::atomic<int> requestsLeft_;
};

TEST(Growing, FailsAloneAndAtOnceIfOneMembersStoreFails) {
  const auto body = [store = std::make_shared<MemoryStore>()](Communicator& world) {
    for (const int unlucky : {0, 2}) {
      const auto own = std::make_shared<FailingStore>(store, world.rank() == unlucky ? 3 : 1 << 30);
      const auto error = errorOf<SetupError>([&] { world.grow(own, 1); });
      EXPECT_THAT(error.what(), HasSubstr(world.rank() == unlucky
                                              ? "the server has gone away"
                                              : "it failed on rank " + std::to_string(unlucky)));
      expectAllreduceWorks(world);
    }
  };
  runRanks(3, Placement::kOneHost, body, withSecret());
}

TEST(Growing, LeavesANewcomerWaitingIfAnotherOneIsAtFault) {
  const auto store = std::make_shared<MemoryStore>();
  const std::jthread sound = startNewcomer(Placement::kOneHost, 2, [&](const Options& options) {
    Communicator world = Communicator::join(store, options);
    expectAllreduceWorks(world);
  });
  const std::jthread unfit = startNewcomer(Placement::kOneHost, 3, [&](Options options) {
    options.reproducible = true;
    EXPECT_THROW(Communicator::join(store, options), SetupError);
  });
  const auto body = [&](Communicator& world) {
    errorOf<SetupError>([&] { world.grow(store, 2); });
    world = world.grow(store, 1);
    expectAllreduceWorks(world);
  };
  runRanks(2, Placement::kOneHost, body, withSecret());
}

// It stops once it has finished its part of set-up, so the members have left the old group.
TEST(Growing, NamesANewcomerThatStopsAtTheLastMoment) {
  const ScopedTestClock clock;
  const auto store = std::make_shared<MemoryStore>();
  std::latch named(2);
  const std::jthread newcomer = startNewcomer(Placement::kOneHost, 2, [&](Options options) {
    options.log = LogLevel::kInfo;
    setLogSink([&](LogLevel /*level*/, std::string_view line) {
      if (!line.starts_with("rank 2 of 3: 1 host(s)")) return;  // the last thing that set-up does
      named.wait();
      const auto context = detail::communicator::Context::findForThisThread(options);
      waitUntil([&] {
        return std::ranges::any_of(context->router().handlers(),
                                   &detail::fault::ControlHandler::hasFailed);
      });
      advanceClock(options.timeout);  // or it would wait for the next grow
    });
    EXPECT_THROW(Communicator::join(store, options), SetupError);
    setLogSink({});
  });
  const auto body = [&](Communicator& world) {
    world.setTimeout(4s);  // also for the admission and the set-up
    const auto error = errorOf<Error>([&] { world.grow(store, 1).barrier(); });
    EXPECT_THAT(error.ranks(), ElementsAre(2)) << error.what();
    named.count_down();
  };
  runRanks(2, Placement::kOneHost, body, withSecret());
}

TEST_P(Grow, TakesBackARankThatWasFencedOut) {
  const auto store = std::make_shared<MemoryStore>();
  std::latch inPlace(3);
  std::latch shrunk(2);
  const auto body = [&](Communicator& world) {
    const int rank = world.rank();
    world.barrier();
    if (rank == 0) {
      inPlace.count_down();
      shrunk.wait();
      EXPECT_THAT(errorOf<PeerError>([&] { world.shrink(); }).what(), HasSubstr("fenced out"));
      world = Communicator::join(store, place(withSecret(), GetParam(), rank));
    } else {
      const Request request = world.barrierAsync();
      awaitCall(world, 2);
      inPlace.arrive_and_wait();
      world.setTimeout(20ms);
      errorOf<TimeoutError>([&] { request.wait(); });
      world.setTimeout(1min);
      world = world.shrink();
      shrunk.count_down();
      world = world.grow(store, 1);
    }
    EXPECT_EQ(world.rank(), (rank + 2) % 3);
    expectAllreduceWorks(world, 100'000);
  };
  runRanks(3, GetParam(), body, withSecret());
}

TEST(Growing, AdmitsNoProcessWithAnotherSecret) {
  const auto store = std::make_shared<MemoryStore>();
  const std::jthread newcomer = startNewcomer(Placement::kOneHost, 1, [&](const Options& options) {
    EXPECT_THAT(errorOf<SetupError>([&] { Communicator::join(store, withSecret("other")); }).what(),
                HasSubstr("WIGWAG_SECRET"));
    Communicator::join(store, options).barrier();
  });
  runRanks(
      1, Placement::kOneHost, [&](Communicator& world) { world.grow(store, 1).barrier(); },
      withSecret());
}

TEST(Growing, RefusesBadArgumentsAndCountsThatDiffer) {
  const auto store = std::make_shared<MemoryStore>();
  Options impatient = withSecret();
  impatient.timeout = 10ms;
  EXPECT_THAT(errorOf<SetupError>([&] { Communicator::join(store, impatient); }).what(),
              HasSubstr("no group admitted"));
  errorOf<ArgumentError>([&] { Communicator::join(nullptr, withSecret()); });
  const auto body = [&](Communicator& world) {
    errorOf<ArgumentError>([&] { world.grow(nullptr, 1); });
    errorOf<ArgumentError>([&] { world.grow(store, 0); });
    const auto error = errorOf<MismatchError>([&] { world.grow(store, 1 + world.rank() / 2); });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("grow by 1"), HasSubstr("grow by 2")));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
  };
  runRanks(3, Placement::kOneHost, body, withSecret());
}

// GROW_ROUNDS sets another number of rounds.
TEST_P(Grow, LeaksNothingAsRanksLeaveAndJoin) {
  const char* asked = std::getenv("GROW_ROUNDS");  // NOLINT(concurrency-mt-unsafe)
  const int rounds = asked != nullptr ? std::stoi(asked) : WIGWAG_SANITIZED ? 10 : 60;
  const ScratchDirectory folder;
  const auto body = [&](Communicator& world) {
    const auto store = std::make_shared<FileStore>(folder.path());
    const bool stays = world.rank() < 2;
    const auto replaceLastRank = [&] {
      expectAllreduceWorks(world, 100'000);
      if (stays) {
        errorOf<PeerError>([&] { world.barrier(); });
        world = world.shrink().grow(store, 1);
      } else {
        leave(world);
        world = Communicator::join(store, place(withSecret(), GetParam(), 2));
      }
    };
    const auto usage = [&] {
      return std::array<std::int64_t, 4>{
          countOwn("fd"), countOwn("task"), countSharedMappings(),
          static_cast<std::int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd)};
    };
    for (int round = 0; round < 3; ++round) replaceLastRank();
    const auto before = usage();
    for (int round = 0; round < rounds; ++round) replaceLastRank();
    // What one peer takes, whose end may not have been seen to at either count.
    constexpr std::array<std::int64_t, 4> kSlack{4, 0, 4, 100'000};
    for (std::size_t kind = 0; kind < before.size(); ++kind) {
      SCOPED_TRACE(kind);
      waitUntil([&] { return usage()[kind] <= before[kind] + kSlack[kind]; });
    }
    world.barrier();
  };
  RankProcesses(3, GetParam(), body, withSecret()).joinAllBut();
}

}  // namespace
}  // namespace wigwag::test
