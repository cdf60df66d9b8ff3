// The set-up of groups that are too large to exchange everything at the store.

#include <array>
#include <atomic>
#include <latch>

#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "test/communicator/helpers.h"
#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

// Rank 5 is no neighbour of ranks 0, 2, 8, 10 and 11.
constexpr int kLargeSize = 13;
constexpr int kOddRank = 5;

class CountingStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override { values_.set(key, value); }

  std::optional<std::string> get(const std::string& key) override {
    std::optional<std::string> value = values_.get(key);
    if (value && key.find('-') != key.npos) pageBytesRead += value->size();
    return value;
  }

  std::atomic<std::size_t> pageBytesRead = 0;

 private:
  MemoryStore values_;
};

TEST(LargeSetUp, GivesAWorkingGroupInEveryPlacement) {
  for (const Placement placement : kPlacements) {
    for (const int size : {2, 7}) {
      const auto store = std::make_shared<MemoryStore>();
      runThreads(size, [&](int rank) {
        for (int turn = 0; turn < 2; ++turn) {
          Communicator world =
              formAsLargeGroup(store, rank, size, place(testOptions(), placement, rank));
          expectAllreduceWorks(world);
          EXPECT_EQ(detail::communicator::Group::of(world).context().groupCount(), 1U);
        }
      });
    }
  }
}

TEST(LargeSetUp, ReadsNoMoreOfTheStoreOnEachRankAsTheGroupGrows) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "too many threads";
  const auto bytesPerRank = [](int size) {
    const auto store = std::make_shared<CountingStore>();
    runThreads(size, [&](int rank) {
      Options options = testOptions();
      options.hostId = std::to_string(rank / 8);
      Communicator world(store, rank, size, options);
      expectAllreduceWorks(world);
    });
    return store->pageBytesRead / size;
  };
  const std::size_t few = bytesPerRank(65);
  EXPECT_GT(few, 0U);
  EXPECT_LT(bytesPerRank(130), few * 5 / 4);
}

// Each rank but the odd one must fail with `text`, and blame that rank.
void expectAllToBlameTheOddRank(
    const std::string& text, const std::function<void(const std::shared_ptr<Store>&, Options)>& odd,
    const Options& usual = testOptions(), Placement placement = Placement::kUnevenHosts) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(kLargeSize, [&](int rank) {
    const Options options = place(usual, placement, rank);
    if (rank == kOddRank) return odd(store, options);
    const auto error =
        errorOf<SetupError>([&] { formAsLargeGroup(store, rank, kLargeSize, options); });
    EXPECT_THAT(error.what(), HasSubstr(text));
    EXPECT_THAT(error.ranks(), ElementsAre(kOddRank)) << error.what();
  });
}

TEST(LargeSetUp, NamesARankWithOtherSettingsBeforeAnyConnects) {
  expectAllToBlameTheOddRank(
      "rank 5 has WIGWAG_REPRODUCIBLE=1", [](const auto& store, Options own) {
        own.reproducible = true;
        EXPECT_THROW(formAsLargeGroup(store, kOddRank, kLargeSize, own), SetupError);
      });
}

TEST(LargeSetUp, NamesARankThatFailsOnceTheNeighboursAreConnected) {
  expectAllToBlameTheOddRank("WIGWAG_MEMORY_LIMIT", [](const auto& store, Options own) {
    const auto context = detail::communicator::Context::forThisThread(own);
    const auto all = context->budget().grant(0, context->budget().left(), 1);
    EXPECT_THROW(formAsLargeGroup(store, kOddRank, kLargeSize, own), ResourceError);
  });
}

// The odd rank's store, which calls `then` once that rank has given its part of the second round.
std::shared_ptr<Store> afterSecondRound(const std::shared_ptr<Store>& store,
                                        const std::function<void()>& then) {
  return std::make_shared<ObservedStore>(store, [=, keys = detail::bootstrap::RendezvousKeys(store),
                                                 isDone = false](const std::string&) mutable {
    const auto join = keys.readJoin(kOddRank);
    if (join && join->round == 1 && !std::exchange(isDone, true)) then();
  });
}

TEST(LargeSetUp, NamesARankThatStopsAnsweringAndNotThoseThatWaitForIt) {
  Options brief = testOptions();
  brief.timeout = 3s;
  expectAllToBlameTheOddRank(
      "rank 5 arrived, but then did not answer",
      [](const auto& store, const Options& own) {
        detail::bootstrap::RendezvousKeys keys(store);
        const auto untilFailure = [&] {
          waitUntil([&] {
            const auto result = keys.readResult(keys.readEpoch());
            return result && !result->failure.empty();
          });
        };
        EXPECT_THROW(
            formAsLargeGroup(afterSecondRound(store, untilFailure), kOddRank, kLargeSize, own),
            SetupError);
      },
      brief);
}

// Rank 0 is held up, so the others are waiting for their neighbours when the interrupt comes.
TEST(LargeSetUp, EndsForAllWhenARankIsInterruptedAmongItsNeighbours) {
  struct CtrlC {};
  const auto store = std::make_shared<MemoryStore>();
  std::atomic<bool> isHeldUp = false;
  std::atomic<bool> isInterrupted = false;
  runThreads(kLargeSize, [&](int rank) {
    Options options = place(testOptions(), Placement::kUnevenHosts, rank);
    if (rank == kOddRank) {
      const auto context = detail::communicator::Context::forThisThread(options);
      options.interruptCheck = [&, checks = 0]() mutable {
        if (isHeldUp && ++checks > 1) throw CtrlC{};
      };
      EXPECT_THROW(formAsLargeGroup(store, rank, kLargeSize, options), CtrlC);
      isInterrupted = true;
      return;
    }
    const auto own =
        std::make_shared<ObservedStore>(store, [&, results = 0](const auto& key) mutable {
          if (!key.starts_with("wigwag/result/") || key.find('-') != key.npos || ++results != 2)
            return;
          isHeldUp = true;
          waitUntil([&] { return isInterrupted.load(); });
        });
    const auto error =
        errorOf<SetupError>([&] { formAsLargeGroup(own, rank, kLargeSize, options); });
    EXPECT_THAT(error.what(), HasSubstr("rank 5 was interrupted"));
    EXPECT_THAT(error.ranks(), ElementsAre(kOddRank));
  });
}

TEST(LargeSetUp, TellsAllWhyARankCannotBeReached) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(kLargeSize, [&](int rank) {
    Options own = testOptions();
    own.secret = rank == kOddRank ? "wrong" : "right";
    EXPECT_THAT(errorOf<SetupError>([&] { formAsLargeGroup(store, rank, kLargeSize, own); }).what(),
                HasSubstr("WIGWAG_SECRET"));
  });
}

// A dial counts its time in ticks, so moving the clock ends only the wait for the neighbours.
TEST(LargeSetUp, TellsAllOfAWrongSecretThoughItsTimeEndsBeforeTheDials) {
  const ScopedTestClock clock;
  const auto store = std::make_shared<MemoryStore>();
  std::array<std::shared_ptr<detail::communicator::Context>, 3> contexts;
  std::latch haveContexts(3);
  const auto peerOf = [&](int rank, int other) {
    return contexts[rank]->mesh().findPeer(contexts[other]->mesh().self().id);
  };
  const auto hasFoundOut = [&](int rank, int other) {
    const auto* peer = peerOf(rank, other);
    return peer && peer->whyDialFails().value_or("").find("WIGWAG_SECRET") != std::string::npos;
  };
  bool isLate = false;
  runThreads(3, [&](int rank) {
    Options own = testOptions();
    own.secret = rank == 1 ? "wrong" : "right";
    contexts[rank] = detail::communicator::Context::forThisThread(own);
    haveContexts.arrive_and_wait();
    own.interruptCheck = [&] {
      if (rank != 0 || isLate || !hasFoundOut(0, 1) || !hasFoundOut(1, 0) || !hasFoundOut(2, 1))
        return;
      isLate = peerOf(2, 0) && peerOf(2, 0)->isControlConnected();
      if (isLate) advanceClock(own.timeout * 3 / 5);
    };
    EXPECT_THAT(errorOf<SetupError>([&] { formAsLargeGroup(store, rank, 3, own); }).what(),
                HasSubstr("WIGWAG_SECRET"));
  });
}

TEST(LargeSetUp, StaysAtTheStoreIfARankExpectsOneHost) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(5, [&](int rank) {
    Communicator world = detail::communicator::Group::formAt({.store = store,
                                                              .rank = rank,
                                                              .size = 5,
                                                              .waiting = testOptions(),
                                                              .expectsOneHost = rank == 3,
                                                              .largestSmallGroup = 1},
                                                             testOptions());
    expectAllreduceWorks(world);
  });
  EXPECT_EQ(detail::bootstrap::RendezvousKeys(store).readJoin(1).value().round, 3);
}

}  // namespace
}  // namespace wigwag::test
