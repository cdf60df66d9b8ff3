// The set-up of groups in which not all ranks are neighbours.

#include <array>
#include <atomic>
#include <latch>

#include "test/communicator/helpers.h"
#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

// Rank 5 is no neighbour of ranks 0, 2, 8, 10 and 11.
constexpr int kLargeSize = 13;
constexpr int kOddRank = 5;

TEST(LargeSetUp, GivesAWorkingGroupInEveryPlacement) {
  for (const Placement placement : kPlacements) {
    for (const int size : {2, 7}) {
      const auto store = std::make_shared<MemoryStore>();
      runThreads(size, [&](int rank) {
        for (int turn = 0; turn < 2; ++turn) {
          Communicator world(store, rank, size, place(testOptions(), placement, rank));
          expectAllreduceWorks(world);
          EXPECT_EQ(detail::communicator::Group::of(world).context().groupCount(), 1U);
        }
      });
    }
  }
}

// It keeps a record for each rank, whose length grows at most with the number of neighbours.
TEST(LargeSetUp, PutsNoMoreIntoTheStoreThanEachRanksNeighboursNeed) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "too many threads";
  constexpr int kSize = 130;
  const auto store = std::make_shared<MemoryStore>();
  runThreads(kSize, [&](int rank) {
    Options options = testOptions();
    options.hostId = std::to_string(rank / 8);
    Communicator world(store, rank, kSize, options);
    expectAllreduceWorks(world);
    EXPECT_LT(store->get("wigwag/rank/" + std::to_string(rank)).value().size(),
              512 * (1 + detail::control::neighboursOf(rank, kSize).size()));
  });
}

// Each rank but the odd one must fail with `text`, and blame that rank.
void expectAllToBlameTheOddRank(
    const std::string& text, const std::function<void(const std::shared_ptr<Store>&, Options)>& odd,
    const Options& usual = testOptions(), Placement placement = Placement::kUnevenHosts) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(kLargeSize, [&](int rank) {
    const Options options = place(usual, placement, rank);
    if (rank == kOddRank) return odd(store, options);
    const auto error = errorOf<SetupError>([&] { Communicator(store, rank, kLargeSize, options); });
    EXPECT_THAT(error.what(), HasSubstr(text));
    EXPECT_THAT(error.ranks(), ElementsAre(kOddRank)) << error.what();
  });
}

TEST(LargeSetUp, NamesARankWithOtherSettingsBeforeAnyConnects) {
  expectAllToBlameTheOddRank(
      "rank 5 has WIGWAG_REPRODUCIBLE=1", [](const auto& store, Options own) {
        own.reproducible = true;
        EXPECT_THROW(Communicator(store, kOddRank, kLargeSize, own), SetupError);
      });
}

TEST(LargeSetUp, NamesARankThatFailsOnceTheNeighboursAreConnected) {
  expectAllToBlameTheOddRank("WIGWAG_MEMORY_LIMIT", [](const auto& store, Options own) {
    const auto context = detail::communicator::Context::forThisThread(own);
    const auto all = context->budget().grant(0, context->budget().left(), 1);
    EXPECT_THROW(Communicator(store, kOddRank, kLargeSize, own), ResourceError);
  });
}

TEST(LargeSetUp, NamesARankThatStopsAnsweringAndNotThoseThatWaitForIt) {
  Options brief = testOptions();
  brief.timeout = 3s;
  expectAllToBlameTheOddRank(
      "rank 5 arrived, but then did not answer",
      [](const auto& store, const Options& own) {
        const auto stopAfterFirst = [&](int /*ended*/) {
          waitUntil([&] { return store->get("wigwag/failure").has_value(); });
        };
        EXPECT_THROW(formInSteps(store, kOddRank, kLargeSize, own, stopAfterFirst), SetupError);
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
      EXPECT_THROW(Communicator(store, rank, kLargeSize, options), CtrlC);
      isInterrupted = true;
      return;
    }
    const auto holdUp = [&](int /*ended*/) {
      if (rank != 0) return;
      isHeldUp = true;
      waitUntil([&] { return isInterrupted.load(); });
    };
    const auto error =
        errorOf<SetupError>([&] { formInSteps(store, rank, kLargeSize, options, holdUp); });
    EXPECT_THAT(error.what(), HasSubstr("rank 5 was interrupted"));
    EXPECT_THAT(error.ranks(), ElementsAre(kOddRank));
  });
}

TEST(LargeSetUp, TellsAllWhyARankCannotBeReached) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(kLargeSize, [&](int rank) {
    Options own = testOptions();
    own.secret = rank == kOddRank ? "wrong" : "right";
    EXPECT_THAT(errorOf<SetupError>([&] { Communicator(store, rank, kLargeSize, own); }).what(),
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
      if (isLate) advanceClock(own.timeout);
    };
    EXPECT_THAT(errorOf<SetupError>([&] { Communicator(store, rank, 3, own); }).what(),
                HasSubstr("WIGWAG_SECRET"));
  });
}

}  // namespace
}  // namespace wigwag::test
