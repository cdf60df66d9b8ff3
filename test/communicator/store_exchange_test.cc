// The bootstrap on real connections. What takes time or many faults is in
// control/simulated_setup_test.cc.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <map>

#include "communicator/control/bootstrap.h"
#include "core/mutex.h"
#include "core/timing.h"
#include "rendezvous/stores/store_client.h"
#include "test/rendezvous/fixtures.h"
#include "test/support/processes.h"
#include "test/support/test_clock.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

// Counts what is asked of it, and can be copied at any moment, as a crash would leave it.
class WatchedStore final : public Store {
 public:
  using Values = std::map<std::string, std::string>;

  explicit WatchedStore(Values values = {}) : values_(std::move(values)) {}

  void set(const std::string& key, const std::string& value) override {
    const detail::MutexLock lock(mutex_);
    values_[key] = value;
    ++sets;
    if (keepsHistory) history.push_back(values_);
  }

  std::optional<std::string> get(const std::string& key) override {
    const detail::MutexLock lock(mutex_);
    ++gets;
    if (isClosed) {
      hasRefused = true;
      throw SetupError("the store of rank 0 is gone", {0});
    }
    if (!values_.contains(key)) return std::nullopt;
    return values_[key];
  }

  void clear() {
    const detail::MutexLock lock(mutex_);
    values_.clear();
  }

  Values values() {
    const detail::MutexLock lock(mutex_);
    return values_;
  }

  std::atomic<int> sets = 0;
  std::atomic<int> gets = 0;
  std::atomic<bool> isClosed = false;
  std::atomic<bool> hasRefused = false;
  bool keepsHistory = false;
  std::vector<Values> history;

 private:
  detail::Mutex mutex_;
  Values values_ WIGWAG_GUARDED_BY(mutex_);
};

TEST(StoreExchange, GivesEveryRankAllPartsInOrder) {
  for (const int size : {1, 2, 3, 40}) {
    const auto store = std::make_shared<MemoryStore>();
    runThreads(size, [&](int rank) { bootstrapAndCheck(store, rank, size, 0, withTimeout(), 4); });
  }
}

TEST(StoreExchange, CarriesMoreThanOneControlMessageHolds) {
  const auto store = std::make_shared<MemoryStore>();
  std::vector<std::string> parts;
  for (int rank = 0; rank < 8; ++rank) parts.push_back(bytesOf(rank, 300 << 10));
  runThreads(8, [&](int rank) {
    const Exchange exchange = allgatherThrough(store, rank, 8, withTimeout());
    EXPECT_TRUE(exchange(parts[rank]) == parts);
    exchange({});
  });
}

TEST(StoreExchange, ServesManyCommunicatorsInTurnWithoutGrowing) {
  const auto store = std::make_shared<WatchedStore>();
  runThreads(4, [&](int process) {
    // The processes change ranks each time.
    for (int i = 0; i < 100; ++i) {
      bootstrapAndCheck(store, (process + i) % 4, 4, i, withTimeout(), 2 + i % 2);
    }
  });
  EXPECT_LE(store->values().size(), 4U);
}

TEST(StoreExchange, LetsARankWaitWhileASmallerGroupSetsUpFirst) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    for (int i = 1; i < 20 && rank < 2; ++i) bootstrapAndCheck(store, rank, 2, i);
    bootstrapAndCheck(store, rank, 3);
  });
}

TEST(StoreExchange, IgnoresAnEarlierRunWhereverItStopped) {
  const auto earlier = std::make_shared<WatchedStore>();
  earlier->keepsHistory = true;
  runThreads(3, [&](int rank) { bootstrapAndCheck(earlier, rank, 3, 1); });
  runThreads(4, [&](int rank) {
    EXPECT_THAT(setupErrorOf([&] { bootstrapAndCheck(earlier, rank, rank < 2 ? 3 : 4); }).ranks(),
                ElementsAre(2, 3));
  });
  runThreads(2, [&](int) {
    setupErrorOf([&] { bootstrapAndCheck(earlier, 1, 3, 1, withTimeout(100ms)); });
  });

  useTestClock();
  for (const WatchedStore::Values& stale : earlier->history) {
    for (const int late : {0, 1}) {
      const auto store = std::make_shared<WatchedStore>(stale);
      runThreads(3, [&](int rank) {
        if (rank == late) {
          // The others must have come to a scan, with only stale records to find.
          waitUntil([&] { return store->sets >= 2; });
          advanceClock(detail::timing::kBootstrapScan.longest);
          waitUntil([&, before = store->gets.load()] { return store->gets > before + 16; });
        }
        bootstrapAndCheck(store, rank, 3, 2);
      });
    }
  }
}

TEST(StoreExchange, PublishesAgainWhatAReplacedStoreHasLost) {
  const auto store = std::make_shared<WatchedStore>();
  runThreads(3, [&](int rank) {
    waitUntil([&] { return store->sets >= rank; });
    if (rank == 2) store->clear();
    bootstrapAndCheck(store, rank, 3);
  });
}

TEST(StoreExchange, NeverPutsAPartIntoTheStoreInTheClear) {
  const auto store = std::make_shared<WatchedStore>();
  store->keepsHistory = true;
  runThreads(3, [&](int rank) {
    const Exchange exchange = allgatherThrough(store, rank, 3, withTimeout());
    for (int round = 0; round < 2; ++round)
      EXPECT_THAT(exchange("confidential"), testing::Each("confidential"));
  });
  for (const WatchedStore::Values& values : store->history) {
    for (const auto& [key, value] : values)
      EXPECT_EQ(value.find("confidential"), value.npos) << key;
  }
}

TEST(StoreExchange, IgnoresValuesThatAreNoRecords) {
  const auto earlier = std::make_shared<WatchedStore>();
  runThreads(2, [&](int rank) { bootstrapAndCheck(earlier, rank, 2); });
  for (const std::size_t length : {0, 5, 12}) {
    WatchedStore::Values damaged = earlier->values();
    for (auto& [key, value] : damaged) value.resize(length);
    const auto store = std::make_shared<WatchedStore>(damaged);
    runThreads(2, [&](int rank) { bootstrapAndCheck(store, rank, 2, 1); });
  }
}

TEST(StoreExchange, CanBeTriedAgainAfterAFailure) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    setupErrorOf([&] { bootstrapAndCheck(store, rank, rank == 1 ? 2 : 3); });
    bootstrapAndCheck(store, rank, 3, 1);
  });
}

TEST(StoreExchange, EndsForAllWhenOneRankIsInterrupted) {
  struct CtrlC {};
  for (const int interrupted : {0, 1}) {
    const auto store = std::make_shared<WatchedStore>();
    runThreads(2, [&](int rank) {
      Options options = withTimeout();
      if (rank == interrupted) {
        options.interruptCheck = [&] {
          if (store->get("wigwag/rank/0") && store->get("wigwag/rank/1")) throw CtrlC{};
        };
        EXPECT_THROW(bootstrapAndCheck(store, rank, 3, 0, options), CtrlC);
      } else {
        const SetupError error = setupErrorOf([&] { bootstrapAndCheck(store, rank, 3); });
        EXPECT_THAT(error.what(), HasSubstr("was interrupted"));
        EXPECT_THAT(error.ranks(), ElementsAre(interrupted));
      }
    });
  }
}

// Rank 2 comes last and is not next to rank 0, whose store closes before rank 2 looks at it again.
TEST(StoreExchange, KeepsTheBuiltInStoreOpenForARankThatIsSlowToFinish) {
  const SparePort port;
  std::atomic<int> arrived = 0;
  std::atomic<bool> isClosing = false;
  runThreads(4, [&](int rank) {
    if (rank == 2) waitUntil([&] { return arrived == 3; });
    const auto role = rank == 0 ? TcpStore::Role::kServer : TcpStore::Role::kClient;
    const auto store = std::make_shared<TcpStore>("127.0.0.1", port, role, withTimeout(10s));
    const auto observed =
        std::make_shared<ObservedStore>(store, [&, writes = 0](const std::string&) mutable {
          if (++writes == 1) ++arrived;
        });
    bootstrapAndCheck(observed, rank, 4);
    if (rank == 0) isClosing = true;
    if (rank != 2) return;
    waitUntil([&] {
      return isClosing && !detail::stores::jobServedAt({"127.0.0.1", port}, 1s).has_value();
    });
    EXPECT_TRUE(store->get("wigwag/rank/0"));
  });
}

TEST(StoreExchange, BlamesNotTheServerOfAClosedStoreForARankThatHasStopped) {
  useTestClock();
  const auto store = std::make_shared<WatchedStore>();
  std::atomic<int> arrived = 0;
  std::atomic<bool> hasFailed = false;
  runThreads(2, [&](int rank) {
    Options options = withTimeout();
    options.interruptCheck = [&, timeout = options.timeout] {
      if (store->hasRefused.exchange(false)) advanceClock(timeout);
    };
    const Exchange exchange = allgatherThrough(store, rank, 2, options);
    exchange("first");
    ++arrived;
    waitUntil([&] { return rank == 0 ? arrived == 2 : hasFailed.load(); });
    if (rank == 1) return;
    store->isClosed = true;
    EXPECT_THAT(setupErrorOf([&] { exchange("second"); }).ranks(), ElementsAre(1));
    hasFailed = true;
  });
}

// Ranks that are not yet connected have only the store to hear of it.
TEST(StoreExchange, StoresTheFailureOfARankWhoseStoreIsBroken) {
  struct CtrlC {};
  const auto store = std::make_shared<WatchedStore>();
  std::atomic<int> stage = 0;
  runThreads(2, [&](int rank) {
    Options options = withTimeout();
    options.interruptCheck = [&] {
      if (store->isClosed) throw CtrlC{};
    };
    const Exchange exchange = allgatherThrough(store, rank, 2, options);
    exchange("first");
    ++stage;
    waitUntil([&] { return stage >= 3 - rank; });
    store->isClosed = rank == 1;
    if (rank == 1) {
      EXPECT_THROW(exchange("second"), CtrlC);
    } else {
      EXPECT_THAT(setupErrorOf([&] { exchange(exchange("second").front()); }).ranks(),
                  ElementsAre(1));
      EXPECT_THAT(store->values()["wigwag/failure"], HasSubstr("rank 1 was interrupted"));
    }
    ++stage;
    waitUntil([&] { return stage == 4; });
  });
}

// One of two ranks, with no encryption.
class BootstrapOfTwo {
 public:
  using Machine = detail::control::Bootstrap;

  explicit BootstrapOfTwo(int rank)
      : machine(rank, {.nonce = 10U + rank, .size = 2, .networkKey = 20U + rank}, false, 1h,
                {[](const auto&, std::string_view text) { return std::string(text); },
                 [](int, const auto&, std::string_view bytes) { return std::string(bytes); },
                 [](const auto&) { return false; }}) {
    machine.setEndpoint("endpoint");
    machine.startAllgather("part", 1h, now_);
  }

  Machine::Output read(const Machine::Values& values) {
    EXPECT_TRUE(machine.takeReads(now_ += 1min));
    machine.onValues(values);
    return machine.takeOutput();
  }

  Machine machine;

 private:
  detail::Clock::time_point now_ = detail::Clock::now();
};

TEST(Bootstrap, TakesNoAddressOnAnotherNetworkThanItsRecordSays) {
  for (const bool lies : {false, true}) {
    BootstrapOfTwo ranks[] = {BootstrapOfTwo(0), BootstrapOfTwo(1)};
    BootstrapOfTwo::Machine::Values store;
    for (int turn = 0; turn < 8; ++turn) {
      if (auto record = ranks[turn % 2].read(store).record) store.records[turn % 2] = *record;
      if (lies && turn % 2 == 1) store.records[1].networkKey = store.records[0].networkKey;
    }
    EXPECT_EQ(ranks[0].machine.takeNewAddresses().size(), lies ? 0 : 1);
  }
}

TEST(Bootstrap, IgnoresASecondFailureOfAnEarlierSetUp) {
  BootstrapOfTwo rank(0);
  const auto failure = [](std::uint64_t id, std::uint64_t generation) {
    return BootstrapOfTwo::Machine::Values{.failure = {{id, 2, {"rank 1 died", {1}}, generation}}};
  };
  rank.read(failure(1, 7));
  rank.read(failure(2, 7));
  EXPECT_FALSE(rank.machine.failure());
  rank.read(failure(3, rank.machine.nextGeneration()));
  EXPECT_TRUE(rank.machine.failure());
}

TEST(StoreExchange, PollsSeldomInALongWait) {
  const auto store = std::make_shared<WatchedStore>();
  setupErrorOf([&] { bootstrapAndCheck(store, 0, 2, 0, withTimeout(1s)); });
  EXPECT_LT(store->gets, 150);
}

TEST(StoreExchange, RefusesBadArguments) {
  const auto store = std::make_shared<MemoryStore>();
  EXPECT_THROW(allgatherThrough(nullptr, 0, 1, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, 2, 2, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, -1, 2, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, 0, 0, {}), ArgumentError);
}

}  // namespace
}  // namespace wigwag::test
