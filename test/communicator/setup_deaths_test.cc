// Ranks that die, or only seem to, while they form a group through a store.

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <list>
#include <thread>

#include "communicator/setup/setup.h"
#include "core/os/socket_address.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "test/communicator/helpers.h"
#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

// One rank. A failed expectation in it fails the test.
class RankProcess {
 public:
  explicit RankProcess(const std::function<void()>& body) {
    (void)std::fflush(nullptr);
    pid_ = fork();
    if (pid_ < 0) throw std::runtime_error("cannot fork");
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    EXPECT_NO_THROW(body());
    (void)std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;
  ~RankProcess() {
    if (pid_ > 0) die();
  }

  void signal(int number) const { kill(pid_, number); }

  int join() {
    int status = -1;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

  void die() {
    signal(SIGKILL);
    join();
  }

 private:
  pid_t pid_;
};

class SetUpDeaths : public testing::Test {
 protected:
  std::shared_ptr<Store> files() const { return std::make_shared<FileStore>(folder_.path()); }

  void awaitArrivalOf(int rank) const {
    waitUntil([&] { return files()->get(fmt::format("wigwag/rank/{}", rank)).has_value(); });
  }

  void form(const std::shared_ptr<Store>& store, int rank, int size) const {
    Communicator(store, rank, size, place(testOptions(), placement_, rank));
  }

  void expectDeathOf(int victim, const std::shared_ptr<Store>& store, int rank, int size) const {
    const auto error = errorOf<SetupError>([&] { form(store, rank, size); });
    EXPECT_THAT(error.what(), HasSubstr(fmt::format("rank {} ({}, pid {}) died", victim,
                                                    detail::os::hostName(), victimPid_->load())));
    EXPECT_THAT(error.ranks(), ElementsAre(victim));
  }

  void formAndWork(int rank, int size) const {
    Communicator world(files(), rank, size, testOptions());
    expectAllreduceWorks(world);
  }

  // The victim comes last. It dies once it has written its first record, or has given its part to
  // the first or the second allgather.
  void killInEachRound(int size) {
    for (const int victim : {2, 0}) {
      for (const int rounds : {0, 1, 2}) {
        const auto store =
            std::make_shared<PrefixStore>(fmt::format("{}{}", victim, rounds), files());
        for (int rank = 0; rank < size; ++rank) {
          if (rank == victim) continue;
          others_.emplace_back([&] { expectDeathOf(victim, store, rank, size); });
          waitUntil([&] { return store->get(fmt::format("wigwag/rank/{}", rank)).has_value(); });
        }
        RankProcess dying([&] {
          *victimPid_ = getpid();
          const auto dieAfter = [&](int ended) {
            if (ended == rounds) (void)raise(SIGKILL);
          };
          formInSteps(std::make_shared<ObservedStore>(store, [&](const auto&) { dieAfter(0); }),
                      victim, size, place(testOptions(), placement_, victim), dieAfter);
        });
        expectAllToEndWell();
      }
    }
  }

  void expectAllToEndWell() {
    for (RankProcess& rank : others_) EXPECT_EQ(rank.join(), 0);
    others_.clear();
  }

  const ScratchDirectory folder_;
  const Shared<std::atomic<pid_t>> victimPid_;
  std::list<RankProcess> others_;
  Placement placement_ = Placement::kOneHost;
};

// Ranks 1 and 2 never come, so set-up would last until the timeout. Nor need rank 0 be there.
TEST_F(SetUpDeaths, WhileRanksAreMissingAreToldToAllDespiteAForkedChild) {
  for (const auto& [victim, present] :
       {std::pair{4, std::vector{0, 3, 5, 6}}, {0, {3, 4, 5, 6}}, {3, {4, 5, 6}}}) {
    const auto store = std::make_shared<PrefixStore>(std::to_string(victim), files());
    for (const int rank : present) {
      others_.emplace_back([&, victim = victim] { expectDeathOf(victim, store, rank, 7); });
    }
    for (const int rank : present)
      waitUntil([&] { return store->get(fmt::format("wigwag/rank/{}", rank)).has_value(); });
    const Shared<std::atomic<bool>> isOver;
    RankProcess dying([&, victim = victim] {
      *victimPid_ = getpid();
      Options options = testOptions();
      options.interruptCheck = [&, checks = 0]() mutable {
        if (++checks < 8) return;
        if (fork() != 0) (void)raise(SIGKILL);
        waitUntil([&] { return isOver->load(); });
        _exit(0);
      };
      Communicator(store, victim, 7, options);
    });
    expectAllToEndWell();
    *isOver = true;
  }
}

TEST_F(SetUpDeaths, AreToldWhicheverRoundTheyComeIn) { killInEachRound(4); }

// Most ranks are no neighbours of the victim, and wait for it only through others.
TEST_F(SetUpDeaths, AreToldWhicheverRoundOfALargeGroupTheyComeIn) {
  placement_ = Placement::kUnevenHosts;
  killInEachRound(12);
}

TEST_F(SetUpDeaths, OfAnEarlierRunAreHeldAgainstNobody) {
  // That run leaves the addresses of dead ranks, and the record of a death.
  for (const int rank : {0, 1}) others_.emplace_back([&] { expectDeathOf(2, files(), rank, 4); });
  awaitArrivalOf(1);
  awaitArrivalOf(0);
  RankProcess earlier([&] {
    *victimPid_ = getpid();
    formAndWork(2, 4);
  });
  awaitArrivalOf(2);
  earlier.die();
  expectAllToEndWell();

  for (const int rank : {1, 3, 0, 2}) {
    others_.emplace_back([&] { formAndWork(rank, 4); });
    if (rank != 1 && rank != 2) std::this_thread::sleep_for(400ms);
  }
  expectAllToEndWell();
}

TEST_F(SetUpDeaths, AreNotSeenInAStoppedRankOrInOneThatHasFinishedAndLeft) {
  RankProcess slow([&] { Communicator(files(), 1, 3, testOptions()); });
  others_.emplace_back([&] { Communicator(files(), 0, 3, testOptions()); });
  awaitArrivalOf(1);
  std::this_thread::sleep_for(250ms);
  slow.signal(SIGSTOP);
  // This one leaves the last round long after the others have gone.
  others_.emplace_back([&] {
    formInSteps(files(), 2, 3, testOptions(), [](int ended) {
      if (ended == 3) std::this_thread::sleep_for(400ms);
    });
  });
  std::this_thread::sleep_for(500ms);
  slow.signal(SIGCONT);
  EXPECT_EQ(slow.join(), 0);
  expectAllToEndWell();
}

// Rank 1 cannot take rank 0's connection, and stops listening after a second. Rank 2 comes
// later.
TEST_F(SetUpDeaths, AreNotSeenInARankThatIsOutOfDescriptors) {
  const SparePort port;
  const auto connect = [&](TcpStore::Role role) {
    return std::make_shared<TcpStore>("127.0.0.1", port, role);
  };
  const auto expectLimitError = [](const std::shared_ptr<Store>& store, int rank) {
    const auto error = errorOf<SetupError>([&] { Communicator(store, rank, 3, testOptions()); });
    EXPECT_THAT(error.what(), HasSubstr("ulimit -n"));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
  };
  others_.emplace_back([&] {
    const auto store = connect(TcpStore::Role::kServer);
    waitUntil([&] { return store->get("wigwag/rank/1").has_value(); });
    expectLimitError(store, 0);
  });
  others_.emplace_back([&] {
    std::vector<int> held;
    const auto observed = std::make_shared<ObservedStore>(
        connect(TcpStore::Role::kClient), [&](const std::string& key) {
          if (!key.starts_with("wigwag/rank/")) return;
          for (int spare = dup(1); spare >= 0; spare = dup(1)) held.push_back(spare);
        });
    const rlimit limit{64, 64};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    try {
      const Communicator world(observed, 1, 3, testOptions());
      ADD_FAILURE() << "set-up succeeded";
    } catch (const Error& error) {
      for (const int spare : held) close(spare);  // a sanitizer needs one to look at an exception
      EXPECT_THAT(error.what(), HasSubstr("ulimit -n"));
    }
  });
  others_.emplace_back([&] {
    const auto store = connect(TcpStore::Role::kClient);
    waitUntil([keys = detail::bootstrap::RendezvousKeys(store)]() mutable {
      const auto record = keys.readRecord(1);
      return record && record->problem == detail::bootstrap::Problem::kFailed;
    });
    std::this_thread::sleep_for(400ms);
    expectLimitError(store, 2);
  });
  expectAllToEndWell();
}

// Rank 0 fails only because it has lost rank 2, and rank 1 does its part.
TEST(SetUpFailures, NameTheCauseAndNotABystander) {
  const std::array<std::function<std::string()>, 3> steps = {
      []() -> std::string { throw PeerError("rank 2 no longer listens", {2}); },
      [] { return std::string(); }, []() -> std::string { throw ResourceError("ulimit -n"); }};
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    const auto run = [&] {
      detail::setup::allOrNone(allgatherThrough(store, rank, 3, testOptions()), rank,
                               steps.at(static_cast<std::size_t>(rank)));
    };
    if (rank == 2) {
      EXPECT_THROW(run(), ResourceError);
      return;
    }
    const auto error = errorOf<SetupError>(run);
    EXPECT_THAT(error.what(), HasSubstr("rank 2 failed: ulimit -n"));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
  });
}

}  // namespace
}  // namespace wigwag::test
