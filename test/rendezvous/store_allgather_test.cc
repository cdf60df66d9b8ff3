#include "rendezvous/bootstrap/store_allgather.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>

#include "core/mutex.h"
#include "core/timing.h"
#include "test/rendezvous/fixtures.h"
#include "test/rendezvous/stopped_clock.h"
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
    EXPECT_LT(value.size(), 8U << 20);
    values_[key] = value;
    ++sets;
    if (keepsHistory) history.push_back(values_);
  }

  std::optional<std::string> get(const std::string& key) override {
    const detail::MutexLock lock(mutex_);
    ++gets;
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
  bool keepsHistory = false;
  std::vector<Values> history;

 private:
  detail::Mutex mutex_;
  Values values_ WIGWAG_GUARDED_BY(mutex_);
};

// Calls `before` ahead of each read.
class SlowStore final : public Store {
 public:
  SlowStore(std::shared_ptr<Store> store, std::function<void(const std::string&)> before)
      : store_(std::move(store)), before_(std::move(before)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::optional<std::string> get(const std::string& key) override {
    before_(key);
    return store_->get(key);
  }

 private:
  std::shared_ptr<Store> store_;
  std::function<void(const std::string&)> before_;
};

// Runs `body(index, store)` on `count` threads. The clock stands still, and takes a step only when
// all have ended or are polling in vain. So no thread is ever late, and no timeout is waited out.
void runAndSkipTime(int count, const std::shared_ptr<Store>& store,
                    const std::function<void(int, const std::shared_ptr<Store>&)>& body) {
  constexpr int kEnded = -1;
  constexpr int kReadsToAnswer = 24;  // more than two polls and a diagnosis
  constexpr auto kStep = 500ms;
  static_assert(kStep < detail::timing::kBootstrapResultWait);
  const StoppedClock clock;
  std::vector<std::atomic<int>> reads(count);
  std::atomic<int> writes = 0;
  const auto observed =
      std::make_shared<ObservedStore>(store, [&](const std::string&) { ++writes; });
  runThreads(count + 1, [&](int index) {
    if (index < count) {
      EXPECT_NO_THROW(body(index, std::make_shared<SlowStore>(
                                      observed, [&](const std::string&) { ++reads[index]; })));
      reads[index] = kEnded;
      return;
    }
    while (std::ranges::any_of(reads, [&](int made) { return made != kEnded; })) {
      const int writesBefore = writes;
      const std::vector<int> before(reads.begin(), reads.end());
      for (int i = 0; i < count; ++i)
        waitUntil([&] { return reads[i] == kEnded || reads[i] > before[i] + kReadsToAnswer; });
      if (writes == writesBefore) clock.advance(kStep);
    }
  });
}

struct Process {
  int rank;
  int size;
  std::chrono::milliseconds timeout = 60s;
};

// Every one of `processes` must fail with `text`, and blame exactly `blamed`.
void expectAllToFail(const std::vector<Process>& processes, const std::string& text,
                     const std::vector<int>& blamed,
                     const std::shared_ptr<Store>& store = std::make_shared<MemoryStore>()) {
  runAndSkipTime(std::ssize(processes), store, [&](int index, const std::shared_ptr<Store>& own) {
    const auto [rank, size, timeout] = processes[index];
    const SetupError error =
        setupErrorOf([&] { bootstrapAndCheck(own, rank, size, 0, withTimeout(timeout)); });
    EXPECT_THAT(error.what(), HasSubstr(text));
    EXPECT_EQ(error.ranks(), blamed) << error.what();
  });
}

TEST(StoreAllgather, GivesEveryRankAllPartsInOrder) {
  for (const int size : {1, 2, 3, 40}) {
    const auto store = std::make_shared<MemoryStore>();
    runThreads(size, [&](int rank) { bootstrapAndCheck(store, rank, size, 0, withTimeout(), 4); });
  }
}

TEST(StoreAllgather, WritesAFewValuesForEachRank) {
  const auto store = std::make_shared<WatchedStore>();
  runThreads(64, [&](int rank) { bootstrapAndCheck(store, rank, 64); });
  EXPECT_LE(store->sets, 3 * 64 + 5);
}

TEST(StoreAllgather, CutsALongResultIntoValuesThatStoresTake) {
  const auto store = std::make_shared<WatchedStore>();
  const std::vector<std::string> parts = {bytesOf(0, 4 << 20), bytesOf(1, 3 << 20),
                                          bytesOf(2, 2 << 20)};
  runThreads(3, [&](int rank) {
    EXPECT_TRUE(allgatherThrough(store, rank, 3, withTimeout())(parts[rank]) == parts);
  });
}

TEST(StoreAllgather, ServesManyCommunicatorsInTurnWithoutGrowing) {
  const auto store = std::make_shared<WatchedStore>();
  runThreads(4, [&](int process) {
    // The processes change ranks each time, and some epochs have a single round.
    for (int i = 0; i < 100; ++i) {
      bootstrapAndCheck(store, (process + i) % 4, 4, i, withTimeout(), 1 + i % 3);
    }
  });
  EXPECT_LE(store->values().size(), 12U);
}

TEST(StoreAllgather, LetsASlowRankFinishWhileOthersSetUpWithoutIt) {
  const auto store = std::make_shared<WatchedStore>();
  std::promise<void> othersAreDone;
  const auto slow = std::make_shared<SlowStore>(
      store, [reads = 0, done = othersAreDone.get_future().share()](const std::string&) mutable {
        if (++reads > 2) done.wait();  // it has joined by then
      });
  runThreads(3, [&](int rank) {
    if (rank != 0) waitUntil([&] { return store->sets > 0; });
    bootstrapAndCheck(rank == 2 ? slow : std::shared_ptr<Store>(store), rank, 3, 0, withTimeout(),
                      1);
    for (int i = 1; i < 20 && rank < 2; ++i) bootstrapAndCheck(store, rank, 2, i);
    if (rank == 0) othersAreDone.set_value();
    bootstrapAndCheck(store, rank, 3, 20);
  });
}

TEST(StoreAllgather, LetsARankWaitWhileASmallerGroupSetsUpFirst) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    for (int i = 1; i < 20 && rank < 2; ++i) bootstrapAndCheck(store, rank, 2, i);
    bootstrapAndCheck(store, rank, 3);
  });
}

TEST(StoreAllgather, IgnoresAnEarlierRunWhereverItStopped) {
  const auto earlier = std::make_shared<WatchedStore>();
  earlier->keepsHistory = true;
  runThreads(3, [&](int rank) { bootstrapAndCheck(earlier, rank, 3, 1); });
  expectAllToFail({{0, 3}, {1, 3}, {2, 4}, {3, 4}}, "size", {2, 3}, earlier);
  runThreads(2, [&](int) {
    setupErrorOf([&] { bootstrapAndCheck(earlier, 1, 3, 1, withTimeout(100ms)); });
  });

  useTestClock();
  for (const WatchedStore::Values& stale : earlier->history) {
    for (const int late : {0, 1}) {
      const auto store = std::make_shared<WatchedStore>(stale);
      runThreads(3, [&](int rank) {
        if (rank == late) {
          // The others must have come to the reads of a slow round, with only stale records to
          // find.
          waitUntil([&] { return store->sets >= 2; });
          advanceClock(detail::timing::kBootstrapSlowRound);
          waitUntil([&, before = store->gets.load()] { return store->gets > before + 16; });
        }
        bootstrapAndCheck(store, rank, 3, 2);
      });
    }
  }
}

TEST(StoreAllgather, PublishesAgainWhatAReplacedStoreHasLost) {
  const auto store = std::make_shared<WatchedStore>();
  runThreads(3, [&](int rank) {
    waitUntil([&] { return store->sets >= rank; });
    if (rank == 2) store->clear();
    bootstrapAndCheck(store, rank, 3);
  });
}

TEST(StoreAllgather, NeverPutsAPartIntoTheStoreInTheClear) {
  const auto store = std::make_shared<WatchedStore>();
  store->keepsHistory = true;
  runThreads(3, [&](int rank) {
    const Exchange exchange = allgatherThrough(store, rank, 3, withTimeout());
    // The long ones are published in slices.
    for (const std::size_t padding : {0, 5000, 0}) {
      const std::string part = "confidential" + std::string(padding, ' ');
      EXPECT_THAT(exchange(part), ElementsAre(part, part, part));
    }
  });
  for (const WatchedStore::Values& values : store->history) {
    for (const auto& [key, value] : values)
      EXPECT_EQ(value.find("confidential"), value.npos) << key;
  }
}

TEST(StoreAllgather, IgnoresValuesThatAreNoRecords) {
  const auto earlier = std::make_shared<WatchedStore>();
  runThreads(2, [&](int rank) { bootstrapAndCheck(earlier, rank, 2); });
  for (const std::size_t length : {0, 5, 12}) {
    WatchedStore::Values damaged = earlier->values();
    for (auto& [key, value] : damaged) value.resize(length);
    const auto store = std::make_shared<WatchedStore>(damaged);
    runThreads(2, [&](int rank) { bootstrapAndCheck(store, rank, 2, 1); });
  }
}

TEST(StoreAllgather, NamesMissingRanksToAllAtTheFirstTimeout) {
  expectAllToFail({{0, 4, 1s}, {1, 4}, {3, 4}}, "rank 2 did not arrive within 1 s", {2});
  expectAllToFail({{0, 5}, {2, 5, 1s}, {4, 5}}, "ranks 1 and 3 did not arrive within 1 s", {1, 3});
}

TEST(StoreAllgather, NamesAMissingRankZeroDespiteStaleRecords) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) { bootstrapAndCheck(store, rank, 3); });
  expectAllToFail({{1, 3, 500ms}, {2, 3, 500ms}}, "rank 0 did not arrive", {0}, store);
  expectAllToFail({{1, 3, 100ms}}, "ranks 0 and 2 did not arrive", {0, 2});
}

TEST(StoreAllgather, NamesADuplicatedRank) {
  for (const int twice : {0, 1}) {
    expectAllToFail({{0, 4}, {twice, 4}, {1, 4}, {2, 4}},
                    "rank " + std::to_string(twice) + " was given to more than one process",
                    {twice, 3});
  }
}

TEST(StoreAllgather, NamesADuplicateThatComesBetweenRounds) {
  const auto store = std::make_shared<MemoryStore>();
  std::vector<Exchange> exchanges;
  for (const int rank : {0, 1, 2, 1})
    exchanges.push_back(allgatherThrough(store, rank, 3, withTimeout()));
  runThreads(3, [&](int rank) { exchanges[rank]("first"); });
  runThreads(4, [&](int index) {
    if (index == 2) return;
    EXPECT_THAT(setupErrorOf([&] { exchanges[index]("second"); }).ranks(), ElementsAre(1));
  });
}

TEST(StoreAllgather, NamesTheRanksThatWereToldAnotherSize) {
  expectAllToFail({{0, 3}, {1, 3}, {2, 4}}, "rank 2 gave the size as 4, but ranks 0 and 1 as 3",
                  {2});
  expectAllToFail({{0, 2}, {1, 3}, {2, 3}}, "rank 0 gave the size as 2", {0});
  expectAllToFail({{0, 3}, {1, 2}, {2, 3}}, "rank 1 gave the size as 2", {1});
}

TEST(StoreAllgather, NamesARankThatStopsBetweenRounds) {
  for (const int leaver : {0, 2}) {
    runAndSkipTime(
        3, std::make_shared<MemoryStore>(), [&](int rank, const std::shared_ptr<Store>& store) {
          const SetupError error = setupErrorOf([&] {
            bootstrapAndCheck(store, rank, 3, 0, withTimeout(1s), rank == leaver ? 1 : 2);
            throw SetupError("arrived, but then left", {leaver});
          });
          EXPECT_THAT(error.what(), HasSubstr("arrived, but then"));
          EXPECT_THAT(error.ranks(), ElementsAre(leaver));
        });
  }
}

TEST(StoreAllgather, CanBeTriedAgainAfterAFailure) {
  const StoppedClock clock;  // so rank 0 holds the failure back until all have come
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    setupErrorOf([&] { bootstrapAndCheck(store, rank, rank == 1 ? 2 : 3); });
    bootstrapAndCheck(store, rank, 3, 1);
  });
}

TEST(StoreAllgather, EndsForAllWhenOneRankIsInterrupted) {
  struct CtrlC {};
  for (const int interrupted : {0, 1}) {
    const auto store = std::make_shared<WatchedStore>();
    runThreads(2, [&](int rank) {
      // A rank can tell only a rank 0 that it has seen.
      if (rank == 1) waitUntil([&] { return store->sets > 0; });
      Options options = withTimeout();
      if (rank == interrupted) {
        options.interruptCheck = [&] {
          if (store->get("wigwag/epoch") && store->get("wigwag/join/1")) throw CtrlC{};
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

TEST(StoreAllgather, PollsSeldomInALongWait) {
  const auto store = std::make_shared<WatchedStore>();
  setupErrorOf([&] { bootstrapAndCheck(store, 0, 2, 0, withTimeout(1s)); });
  EXPECT_LT(store->gets, 150);
}

TEST(StoreAllgather, RefusesBadArguments) {
  const auto store = std::make_shared<MemoryStore>();
  EXPECT_THROW(allgatherThrough(nullptr, 0, 1, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, 2, 2, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, -1, 2, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, 0, 0, {}), ArgumentError);
  EXPECT_THROW(allgatherThrough(store, 0, 1, {})(std::string(5 << 20, 'x')), ArgumentError);
}

}  // namespace
}  // namespace wigwag::test
