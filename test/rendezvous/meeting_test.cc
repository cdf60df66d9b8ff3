#include "rendezvous/meeting.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::meetThrough;
using testing::ElementsAre;
using testing::HasSubstr;

// Counts what is asked of it, and can be copied at any moment, as a crash would leave it.
class WatchedStore final : public Store {
 public:
  using Values = std::map<std::string, std::string>;

  explicit WatchedStore(Values values = {}) : values_(std::move(values)) {}

  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    EXPECT_LT(value.size(), 8U << 20);
    values_[key] = value;
    ++sets;
    if (keepsHistory) history.push_back(values_);
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    ++gets;
    if (!values_.contains(key)) return std::nullopt;
    return values_[key];
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    values_.clear();
  }

  const Values& values() const { return values_; }

  std::atomic<int> sets = 0;
  std::atomic<int> gets = 0;
  bool keepsHistory = false;
  std::vector<Values> history;

 private:
  std::mutex mutex_;
  Values values_;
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

struct Process {
  int rank;
  int size;
  std::chrono::milliseconds timeout = 60s;
};

// Every one of `processes` must fail with `text`, and blame exactly `guilty`.
void expectAllToFail(const std::vector<Process>& processes, const std::string& text,
                     const std::vector<int>& guilty,
                     const std::shared_ptr<Store>& store = std::make_shared<MemoryStore>()) {
  inParallel(std::ssize(processes), [&](int index) {
    const auto [rank, size, timeout] = processes[index];
    const SetupError error =
        setupErrorOf([&] { meetAndCheck(store, rank, size, 0, withTimeout(timeout)); });
    EXPECT_THAT(error.what(), HasSubstr(text));
    EXPECT_EQ(error.ranks(), guilty) << error.what();
  });
}

TEST(Meeting, GivesEveryRankAllPartsInOrder) {
  for (const int size : {1, 2, 3, 40}) {
    const auto store = std::make_shared<MemoryStore>();
    inParallel(size, [&](int rank) { meetAndCheck(store, rank, size, 0, withTimeout(), 4); });
  }
}

TEST(Meeting, WritesAFewValuesForEachRank) {
  const auto store = std::make_shared<WatchedStore>();
  inParallel(64, [&](int rank) { meetAndCheck(store, rank, 64); });
  EXPECT_LE(store->sets, 3 * 64 + 5);
}

TEST(Meeting, CutsALongResultIntoValuesThatStoresTake) {
  const auto store = std::make_shared<WatchedStore>();
  const std::vector<std::string> parts = {bytesOf(0, 4 << 20), bytesOf(1, 3 << 20),
                                          bytesOf(2, 2 << 20)};
  inParallel(3, [&](int rank) {
    EXPECT_TRUE(meetThrough(store, rank, 3, withTimeout())(parts[rank]) == parts);
  });
}

TEST(Meeting, ServesManyCommunicatorsInTurnWithoutGrowing) {
  const auto store = std::make_shared<WatchedStore>();
  inParallel(4, [&](int process) {
    // The processes change ranks each time, and some meetings have a single round.
    for (int i = 0; i < 100; ++i) {
      meetAndCheck(store, (process + i) % 4, 4, i, withTimeout(), 1 + i % 3);
    }
  });
  EXPECT_LE(store->values().size(), 12U);
}

TEST(Meeting, LetsASlowRankFinishWhileOthersMeetWithoutIt) {
  const auto store = std::make_shared<WatchedStore>();
  std::promise<void> othersAreDone;
  const auto slow = std::make_shared<SlowStore>(
      store, [reads = 0, done = othersAreDone.get_future().share()](const std::string&) mutable {
        if (++reads > 2) done.wait();  // it has entered by then
      });
  inParallel(3, [&](int rank) {
    while (rank != 0 && store->sets == 0) std::this_thread::sleep_for(1ms);
    meetAndCheck(rank == 2 ? slow : std::shared_ptr<Store>(store), rank, 3, 0, withTimeout(), 1);
    for (int i = 1; i < 20 && rank < 2; ++i) meetAndCheck(store, rank, 2, i);
    if (rank == 0) othersAreDone.set_value();
    meetAndCheck(store, rank, 3, 20);
  });
}

TEST(Meeting, LetsARankWaitWhileASmallerGroupMeetsFirst) {
  const auto store = std::make_shared<MemoryStore>();
  inParallel(3, [&](int rank) {
    for (int i = 1; i < 20 && rank < 2; ++i) meetAndCheck(store, rank, 2, i);
    meetAndCheck(store, rank, 3);
  });
}

TEST(Meeting, IgnoresAnEarlierRunWhereverItStopped) {
  const auto earlier = std::make_shared<WatchedStore>();
  earlier->keepsHistory = true;
  inParallel(3, [&](int rank) { meetAndCheck(earlier, rank, 3, 1); });
  expectAllToFail({{0, 3}, {1, 3}, {2, 4}, {3, 4}}, "size", {2, 3}, earlier);
  inParallel(
      2, [&](int) { setupErrorOf([&] { meetAndCheck(earlier, 1, 3, 1, withTimeout(100ms)); }); });

  for (const WatchedStore::Values& leftovers : earlier->history) {
    for (const int late : {0, 1}) {
      const auto store = std::make_shared<WatchedStore>(leftovers);
      inParallel(3, [&](int rank) {
        if (rank == late) std::this_thread::sleep_for(30ms);
        meetAndCheck(store, rank, 3, 2);
      });
    }
  }
}

TEST(Meeting, PostsAgainWhatAReplacedStoreHasLost) {
  const auto store = std::make_shared<WatchedStore>();
  inParallel(3, [&](int rank) {
    while (rank > 0 && store->sets < rank) std::this_thread::sleep_for(1ms);
    if (rank == 2) store->clear();
    meetAndCheck(store, rank, 3);
  });
}

TEST(Meeting, IgnoresValuesThatAreNoRecords) {
  const auto earlier = std::make_shared<WatchedStore>();
  inParallel(2, [&](int rank) { meetAndCheck(earlier, rank, 2); });
  for (const std::size_t length : {0, 5, 12}) {
    WatchedStore::Values damaged = earlier->values();
    for (auto& [key, value] : damaged) value.resize(length);
    const auto store = std::make_shared<WatchedStore>(damaged);
    inParallel(2, [&](int rank) { meetAndCheck(store, rank, 2, 1); });
  }
}

TEST(Meeting, NamesMissingRanksToAllAtTheFirstTimeout) {
  expectAllToFail({{0, 4, 1s}, {1, 4}, {3, 4}}, "rank 2 did not arrive within 1 s", {2});
  expectAllToFail({{0, 5}, {2, 5, 1s}, {4, 5}}, "ranks 1 and 3 did not arrive within 1 s", {1, 3});
}

TEST(Meeting, NamesAMissingRankZeroDespiteLeftovers) {
  const auto store = std::make_shared<MemoryStore>();
  inParallel(3, [&](int rank) { meetAndCheck(store, rank, 3); });
  expectAllToFail({{1, 3, 500ms}, {2, 3, 500ms}}, "rank 0 did not arrive", {0}, store);
  expectAllToFail({{1, 3, 100ms}}, "ranks 0 and 2 did not arrive", {0, 2});
}

TEST(Meeting, NamesADuplicatedRank) {
  inParallel(2, [](int twice) {
    expectAllToFail({{0, 4}, {twice, 4}, {1, 4}, {2, 4}},
                    "rank " + std::to_string(twice) + " was given to more than one process",
                    {twice, 3});
  });
}

TEST(Meeting, NamesADuplicateThatComesBetweenRounds) {
  const auto store = std::make_shared<MemoryStore>();
  std::vector<detail::Exchange> exchanges;
  for (const int rank : {0, 1, 2, 1})
    exchanges.push_back(meetThrough(store, rank, 3, withTimeout()));
  inParallel(3, [&](int rank) { exchanges[rank]("first"); });
  inParallel(4, [&](int index) {
    if (index == 2) return;
    EXPECT_THAT(setupErrorOf([&] { exchanges[index]("second"); }).ranks(), ElementsAre(1));
  });
}

TEST(Meeting, NamesTheRanksThatWereToldAnotherSize) {
  inParallel(3, [](int which) {
    if (which == 0) {
      expectAllToFail({{0, 3}, {1, 3}, {2, 4}}, "rank 2 gave the size as 4, but ranks 0 and 1 as 3",
                      {2});
    } else if (which == 1) {
      expectAllToFail({{0, 2}, {1, 3}, {2, 3}}, "rank 0 gave the size as 2", {0});
    } else {
      expectAllToFail({{0, 3}, {1, 2}, {2, 3}}, "rank 1 gave the size as 2", {1});
    }
  });
}

TEST(Meeting, NamesARankThatStopsBetweenRounds) {
  for (const int quitter : {0, 2}) {
    const auto store = std::make_shared<MemoryStore>();
    inParallel(3, [&](int rank) {
      const SetupError error = setupErrorOf([&] {
        meetAndCheck(store, rank, 3, 0, withTimeout(1s), rank == quitter ? 1 : 2);
        throw SetupError("arrived, but then left", {quitter});
      });
      EXPECT_THAT(error.what(), HasSubstr("arrived, but then"));
      EXPECT_THAT(error.ranks(), ElementsAre(quitter));
    });
  }
}

TEST(Meeting, CanBeTriedAgainAfterAFailure) {
  const auto store = std::make_shared<MemoryStore>();
  inParallel(3, [&](int rank) {
    setupErrorOf([&] { meetAndCheck(store, rank, rank == 1 ? 2 : 3); });
    meetAndCheck(store, rank, 3, 1);
  });
}

TEST(Meeting, EndsForAllWhenOneRankIsInterrupted) {
  struct CtrlC {};
  for (const int interrupted : {0, 1}) {
    const auto store = std::make_shared<WatchedStore>();
    inParallel(2, [&](int rank) {
      Options options = withTimeout();
      if (rank == interrupted) {
        options.interruptCheck = [&] {
          if (store->get("wigwag/invitation") && store->get("wigwag/entry/1")) throw CtrlC{};
        };
        EXPECT_THROW(meetAndCheck(store, rank, 3, 0, options), CtrlC);
      } else {
        const SetupError error = setupErrorOf([&] { meetAndCheck(store, rank, 3); });
        EXPECT_THAT(error.what(), HasSubstr("was interrupted"));
        EXPECT_THAT(error.ranks(), ElementsAre(interrupted));
      }
    });
  }
}

TEST(Meeting, PollsSeldomInALongWait) {
  const auto store = std::make_shared<WatchedStore>();
  setupErrorOf([&] { meetAndCheck(store, 0, 2, 0, withTimeout(1s)); });
  EXPECT_LT(store->gets, 150);
}

TEST(Meeting, RefusesBadArguments) {
  const auto store = std::make_shared<MemoryStore>();
  EXPECT_THROW(meetThrough(nullptr, 0, 1, {}), ArgumentError);
  EXPECT_THROW(meetThrough(store, 2, 2, {}), ArgumentError);
  EXPECT_THROW(meetThrough(store, -1, 2, {}), ArgumentError);
  EXPECT_THROW(meetThrough(store, 0, 0, {}), ArgumentError);
  EXPECT_THROW(meetThrough(store, 0, 1, {})(std::string(5 << 20, 'x')), ArgumentError);
}

}  // namespace
}  // namespace wigwag::test
