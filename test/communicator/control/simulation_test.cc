// The control plane's promises, in seeded simulations. CHAOS_ROUNDS sets how many of each.

#include "test/communicator/control/simulation.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>

#include "test/communicator/control/elastic_programs.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using Status = Simulation::Status;

constexpr Duration kLinkTimeout = 4s;
constexpr Duration kCallTimeout = 1s;  // every rank has shown its call by then
constexpr Duration kForEver = 1h;
const unsigned kRounds = WIGWAG_SANITIZED ? 40 : quickOrFull(120, 500);

// Up to 64 ranks, and mostly few, since that is where the quorum is close.
Simulation::Settings drawSettings(unsigned seed, int fewest) {
  Random random(~seed);
  const int size = fewest + draw(random, (draw(random, 4) == 0 ? 65 : 12) - fewest);
  return {
      size,
      {50us, (1 << draw(random, 15)) * 1us, draw(random, 2) * (5 << draw(random, 6)), kLinkTimeout},
      kCallTimeout};
}

// A job in which every rank has finished a call, and is about to make the next.
class Job : public Simulation {
 public:
  Job(const Settings& settings, unsigned seed)
      : Simulation(settings, seed),
        firstSize(settings.size),
        size(settings.size + settings.newcomers),
        everyone(RankSet::all(size)) {
    for (int rank = 0; rank < size; ++rank) makeCall(rank, 7, /*finishes=*/true);
  }

  int any() { return draw(random(), size); }
  Duration upTo(Duration most) { return most * draw(random(), 1000) / 1000; }
  // Soon after the timeout at any scale of time, so that faults hit every step.
  Duration anyStep() { return kCallTimeout + upTo(100us * (1 << draw(random(), 17))); }
  RankSet some(int most) {
    RankSet ranks;
    for (int left = 1 + draw(random(), most); left > 0; --left) ranks.insert(any());
    return ranks;
  }

  void at(Duration time, std::function<void()> action) {
    network().schedule(time, -1, std::move(action));
  }

  void waitInNextCall(const RankSet& ranks) {
    for (const int rank : ranks.ranks()) {
      makeCall(rank, 100, /*finishes=*/false);
      network().schedule(kCallTimeout + upTo(20ms), rank, [this, rank] { timeOut(rank); });
    }
  }

  // Stops some of `ranks` once, for less than the link timeout.
  void addLoad(const RankSet& ranks) {
    const int oneIn = 1 + draw(random(), 8);
    for (const int rank : ranks.ranks()) {
      if (draw(random(), oneIn) != 0) continue;
      at(kCallTimeout + upTo(kLinkTimeout / 4),
         [this, rank] { network().pause(rank, upTo(kLinkTimeout / 2)); });
    }
  }

  // Of any kind, at any step of the first shrink or of one after the link timeout.
  void addFaults(int count) {
    for (; count > 0; --count) {
      const Duration length = upTo(3 * kLinkTimeout);
      const RankSet ranks = some(draw(random(), 2) == 0 ? size : 2);
      at(anyStep() + draw(random(), 2) * kLinkTimeout,
         [this, length, ranks, kind = draw(random(), kKindsOfFault)] {
           injectFault(ranks, kind, length);
         });
    }
  }

  static constexpr int kKindsOfFault = 5;

  void injectFault(const RankSet& ranks, int kind, Duration length) {
    if (kind == 0) network().partition(ranks, length);
    for (const int rank : ranks.ranks()) {
      if (kind == 1) network().pause(rank, length);
      if (kind == 2) network().kill(rank);
      if (kind == 3) network().killAfterMessages(rank, draw(random(), 30));
      for (const int peer : kind == 4 ? network().peersOf(rank) : std::vector<int>()) {
        if (draw(random(), 2) == 0) network().loseConnection(rank, peer);
      }
    }
  }

  void runToEnd(Duration earliest = kCallTimeout + kLinkTimeout) {
    ASSERT_TRUE(run(earliest, 2min)) << "it does not end:\n" << describe();
  }

  void expectBlamed(const RankSet& guilty) const {
    EXPECT_FALSE(findings().empty());
    for (const Finding& finding : findings()) EXPECT_EQ(finding.blamed.ranks(), guilty.ranks());
  }

  void expectToGoOn(const RankSet& survivors) {
    const std::vector<int> ranks = survivors.ranks();
    for (const int rank : ranks) {
      ASSERT_EQ(statusOf(rank), Status::kRunning) << "rank " << rank << " of\n" << describe();
      ASSERT_EQ(groupOf(rank), groupOf(ranks[0])) << "rank " << rank << " of\n" << describe();
    }
    std::vector<int> members = groups().at(groupOf(ranks[0])).members;
    if (size > firstSize) std::sort(members.begin(), members.end());  // newcomers come in any order
    EXPECT_EQ(members, ranks);
  }

  // The groups that were ever formed must descend from each other.
  void expectOneJob() const {
    const auto descends = [&](std::uint64_t group, std::uint64_t ancestor) {
      while (group != 0 && group != ancestor) group = groups().at(group).parent;
      return group != 0;
    };
    for (const auto& [one, first] : groups()) {
      for (const auto& [other, second] : groups()) {
        EXPECT_TRUE(!first.isFormed || !second.isFormed || descends(one, other) ||
                    descends(other, one))
            << testing::PrintToString(first.members) << " and "
            << testing::PrintToString(second.members) << " of " << size << " both went on";
      }
    }
  }

  const int firstSize;
  const int size;
  const RankSet everyone;
};

TEST(SimulatedJobs, NameALateRankAndNoOtherUnderLoad) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Job job(drawSettings(seed, 3), seed);
    const RankSet late{job.any()};
    job.keepBusy(late.ranks()[0]);
    job.waitInNextCall(job.everyone - late);
    job.addLoad(job.everyone);
    job.runToEnd();
    job.expectBlamed(late);
    job.expectToGoOn(job.everyone - late);
  });
}

TEST(SimulatedJobs, NameAllLateAndFrozenRanks) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Simulation::Settings settings = drawSettings(seed, 5);
    settings.network.resetsOneIn = 0;
    Job job(settings, seed);
    const RankSet guilty = job.some(2);
    for (const int rank : guilty.ranks())
      draw(job.random(), 2) == 0 ? job.keepBusy(rank) : job.network().pause(rank, kForEver);
    job.waitInNextCall(job.everyone - guilty);
    job.runToEnd();
    job.expectBlamed(guilty);
    EXPECT_LT(job.findings().at(0).at, kCallTimeout + 1s);
    job.expectToGoOn(job.everyone - guilty);
  });
}

TEST(SimulatedJobs, NameTheRankThatDiffersUnderLoad) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Job job(drawSettings(seed, 5), seed);
    const int odd = job.any();
    job.addLoad(job.everyone);
    job.at(kCallTimeout + job.upTo(kLinkTimeout / 4), [&] {
      for (int rank = 0; rank < job.size; ++rank) job.makeCall(rank, rank == odd ? 99 : 100, false);
    });
    job.runToEnd();
    job.expectBlamed({odd});
    job.expectToGoOn(job.everyone);
  });
}

TEST(SimulatedJobs, KeepEveryRankThroughLoadAndAShortOutage) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Job job(drawSettings(seed, 2), seed);
    const int behind = job.any();
    for (int rank = 0; rank < job.size; ++rank) job.makeCall(rank, 100, rank != behind);
    job.at(kCallTimeout, [&] { job.abort(job.any()); });
    job.addLoad(job.everyone);
    job.at(job.anyStep(), [&] { job.network().partition(job.some(job.size), job.upTo(1s)); });
    job.runToEnd();
    job.expectToGoOn(job.everyone);
    EXPECT_EQ(job.groups().at(job.groupOf(0)).finished, 1);
  });
}

TEST(SimulatedJobs, GoOnWithoutAnyNumberOfRanksThatDieAtAnyStep) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Job job(drawSettings(seed, 2), seed);
    const RankSet victims = job.some(job.size) - RankSet{job.any()};
    job.at(kCallTimeout, [&] {
      for (int rank = 0; rank < job.size; ++rank) job.abort(rank);
    });
    for (const int rank : victims.ranks()) {
      const Duration time = job.anyStep();
      job.at(time, [&, rank] { job.network().killAfterMessages(rank, draw(job.random(), 20)); });
      job.at(time + 100ms, [&, rank] { job.network().kill(rank); });
    }
    job.runToEnd(10s);
    job.expectOneJob();
    // A dead rank that no survivor can prove dead counts against them.
    if (2 * victims.size() < job.size) job.expectToGoOn(job.everyone - victims);
  });
}

TEST(SimulatedJobs, NameTheEndOfAChainOfWaits) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Simulation::Settings settings = drawSettings(seed, 4);
    settings.network.resetsOneIn = 0;
    Job job(settings, seed);
    std::vector<int> chain = job.everyone.ranks();
    std::ranges::shuffle(chain, job.random());
    const int guilty = chain.back();
    draw(job.random(), 2) == 0 ? job.keepBusy(guilty) : job.network().pause(guilty, kForEver);
    // The first few wait for a message of the next. The rest wait in a collective.
    const int receivers = 1 + draw(job.random(), job.size - 1);
    for (int place = 0; place < job.size - 1; ++place) {
      const bool receives = place < receivers;
      if (!receives) job.makeCall(chain[place], 100, /*finishes=*/false);
      job.block(chain[place], {receives ? RankSet{chain[place + 1]} : RankSet(), !receives});
    }
    const int first = draw(job.random(), job.size - 1);
    job.at(kCallTimeout, [&] {
      first < receivers ? job.timeOutOnMessage(chain[first]) : job.timeOut(chain[first]);
    });
    job.runToEnd();
    job.expectBlamed({guilty});
    job.expectToGoOn(job.everyone - RankSet{guilty});
  });
}

TEST(SimulatedJobs, KeepAPunctualRankThoughMostAreLate) {
  runChaosRounds(kRounds / 5, [](unsigned seed) {
    Simulation::Settings settings = drawSettings(seed, 3);
    settings.timeout = 20s;
    Job job(settings, seed);
    const RankSet punctual{job.any()};
    job.waitInNextCall(punctual);
    for (const int rank : (job.everyone - punctual).ranks()) job.keepBusy(rank, /*until=*/10s);
    job.runToEnd(11s);
    job.expectOneJob();
    EXPECT_EQ(job.statusOf(punctual.ranks()[0]), Status::kRunning);
  });
}

TEST(SimulatedJobs, LoseAtMostTheTwoEndsOfABrokenLink) {
  runChaosRounds(kRounds, [](unsigned seed) {
    Job job(drawSettings(seed, 4), seed);
    const int one = job.any();
    const int other = (one + 1) % job.size;
    job.at(0s, [&] { job.network().loseConnection(one, other); });
    job.runToEnd(3 * kLinkTimeout);
    job.expectOneJob();
    for (const int rank : (job.everyone - RankSet{one, other}).ranks())
      EXPECT_EQ(job.statusOf(rank), Status::kRunning) << job.describe();
  });
}

TEST(SimulatedJobs, NeverBecomeTwoAndAlwaysEnd) {
  runChaosRounds(4 * kRounds, [](unsigned seed) {
    Job job(drawSettings(seed, 2), seed);
    job.waitInNextCall(job.everyone);
    job.addFaults(1 + draw(job.random(), 6));
    job.runToEnd(25s);
    job.expectOneJob();
  });
}

// A fault in the members' last vote can leave any of them in the old group and the rest in the new.
TEST(SimulatedJobs, NeverBecomeTwoAsRanksJoin) {
  runChaosRounds(2 * kRounds, [](unsigned seed) {
    Simulation::Settings settings = drawSettings(seed, 2);
    settings.newcomers = 1 + static_cast<int>(seed % 5);
    Job job(settings, seed);
    const RankSet members = RankSet::all(settings.size);
    const RankSet staying = draw(job.random(), 3) == 0 ? RankSet() : job.some(job.size) & members;
    job.beginGrow(/*willAllGoOver=*/staying.empty());
    for (int rank = 0; rank < job.size; ++rank) {
      const bool goesOver = members.contains(rank) ? !staying.contains(rank) : staying.empty();
      job.network().schedule(job.anyStep(), rank,
                             [&, rank, goesOver] { job.endGrow(rank, goesOver); });
    }
    const int faults = draw(job.random(), 5);
    job.addFaults(faults);
    job.runToEnd(25s);
    job.expectOneJob();
    if (faults == 0 && staying.empty()) job.expectToGoOn(job.everyone);
  });
}

// The whole of `grow` and `join`, with the library's own protocol.
class SimulatedGrow : public testing::Test {
 protected:
  using Outcome = ElasticPrograms::Outcome;
  using Step = ElasticPrograms::Step;

  static constexpr Duration kTimeout = 3s;
  // About as many as a newcomer takes if nothing fails. Rank 0 takes twice that.
  static constexpr int kSteps = 12;

  void SetUp() override {
    if (WIGWAG_SANITIZED) GTEST_SKIP() << "sanitizers do not follow a switch of stacks";
  }

  static Simulation::Settings drawGrowing(unsigned seed) {
    Simulation::Settings settings = drawSettings(seed, 1);
    settings.newcomers = 1 + static_cast<int>(seed % 5);
    settings.timeout = kTimeout;
    settings.network.resetsOneIn *= 4;  // so that resets alone do not make a collective time out
    return settings;
  }

  // A member may fail with its group, but none gets a new group while another keeps the old one.
  static void expectAgreement(const ElasticPrograms& programs) {
    for (const auto& [call, outcomes] : programs.outcomes())
      EXPECT_FALSE(outcomes.contains(Outcome::kGrown) && outcomes.contains(Outcome::kRefused));
  }
};

TEST_F(SimulatedGrow, AdmitsAsManyAsAreWantedThroughLoadAndAShortOutage) {
  runChaosRounds(kRounds / 10, [](unsigned seed) {
    const Simulation::Settings settings = drawGrowing(seed);
    Job job(settings, seed);
    const int wanted = settings.size + 1 + draw(job.random(), settings.newcomers);
    ElasticPrograms programs(job, settings, wanted, [&](int rank, Step /*step*/) {
      if (draw(job.random(), 4 * job.size) == 0) job.network().pause(rank, job.upTo(200ms));
    });
    for (int rank = 0; rank < job.size; ++rank) programs.start(rank, job.upTo(200ms));
    job.at(job.upTo(1s), [&] { job.network().partition(job.some(job.size), job.upTo(500ms)); });
    job.runToEnd();
    const Simulation::Group& grown = job.groups().at(job.groupOf(0));
    EXPECT_EQ(grown.parent, Simulation::kFirstGroup);
    ASSERT_EQ(std::ssize(grown.members), wanted);
    for (int rank = 0; rank < settings.size; ++rank) EXPECT_EQ(grown.members[rank], rank);
    job.expectToGoOn(RankSet(grown.members));
  });
}

// Newcomers never come, or die before any step, or freeze before any write. Any rank's store fails.
TEST_F(SimulatedGrow, FailsAloneAndOnAllMembersIfNewcomersOrTheStoreFail) {
  runChaosRounds(kRounds / 4, [](unsigned seed) {
    const Simulation::Settings settings = drawGrowing(seed);
    Job job(settings, seed);
    const RankSet members = RankSet::all(settings.size);
    const int count = 1 + draw(job.random(), settings.newcomers);
    std::map<int, int> stepsLeft{{job.any(), draw(job.random(), 3 * kSteps)}};
    for (const int rank : (job.everyone - members).ranks()) {
      if (draw(job.random(), 3) == 0) stepsLeft[rank] = draw(job.random(), kSteps);
    }
    ElasticPrograms programs(job, settings, settings.size + count, [&](int rank, Step step) {
      if (draw(job.random(), 2 * job.size) == 0) Programs::sleep(job.upTo(100ms));
      if (!stepsLeft.contains(rank) || stepsLeft[rank]-- != 0) return;
      const int kind = step.isWrite ? draw(job.random(), 3) : 0;
      if (kind == 0 && step.isOfJoin) job.network().kill(rank);
      if (kind == 1 && step.isOfJoin) job.network().pause(rank, kForEver);
      if (kind == 2) throw std::runtime_error("the server has gone away");
    });
    for (int rank = 0; rank < job.size; ++rank) {
      const bool comes = members.contains(rank) || draw(job.random(), 8) != 0;
      comes ? programs.start(rank, job.upTo(200ms)) : job.network().kill(rank);
    }
    job.runToEnd();
    job.expectOneJob();
    for (const auto& [call, outcomes] : programs.outcomes()) {
      EXPECT_EQ(outcomes.size(), 1U);
      EXPECT_FALSE(outcomes.contains(Outcome::kGroupFailed));
    }
    // Those that are not at fault go on waiting, for as long as they meant to.
    for (const auto& [rank, error] : programs.joinErrors()) {
      if (!stepsLeft.contains(rank)) {
        EXPECT_THAT(error, testing::HasSubstr("no group admitted")) << "rank " << rank;
      }
    }
    const RankSet last(job.groups().at(job.groupOf(0)).members);
    EXPECT_TRUE(last.includes(members));
    job.expectToGoOn(last);
  });
}

TEST_F(SimulatedGrow, NeverMakesTwoJobsAndAlwaysEnds) {
  runChaosRounds(kRounds / 5, [](unsigned seed) {
    const Simulation::Settings settings = drawGrowing(seed);
    Job job(settings, seed);
    std::map<int, int> stepsLeft;
    for (const int rank : job.some(4).ranks()) stepsLeft[rank] = draw(job.random(), 3 * kSteps);
    const int wanted = settings.size + 1 + draw(job.random(), settings.newcomers);
    ElasticPrograms programs(job, settings, wanted, [&](int rank, Step /*step*/) {
      if (!stepsLeft.contains(rank) || stepsLeft[rank]-- != 0) return;
      job.injectFault(draw(job.random(), 2) == 0 ? RankSet{rank} : job.some(job.size),
                      draw(job.random(), Job::kKindsOfFault), job.upTo(3 * kLinkTimeout));
    });
    for (int rank = 0; rank < job.size; ++rank) programs.start(rank, job.upTo(200ms));
    job.addFaults(draw(job.random(), 2));
    job.runToEnd(25s);
    job.expectOneJob();
    expectAgreement(programs);
  });
}

// One rank is late, and is named and left out. Returns the most messages that a rank has sent.
std::int64_t loseALateRank(int size) {
  Job job({size, {50us, {}, 0, 2min}, 30min, /*isThorough=*/false}, 1);
  const RankSet late{size / 3};
  job.keepBusy(size / 3);
  job.waitInNextCall(job.everyone - late);
  job.runToEnd(kCallTimeout);
  job.expectBlamed(late);
  job.expectToGoOn(job.everyone - late);

  const Duration named = job.findings().at(0).at - kCallTimeout;
  const Duration agreed = job.lastFormedAt() - job.findings().at(0).at;
  EXPECT_LT(named, 2s);
  EXPECT_LT(agreed, 2s);
  std::int64_t most = 0;
  for (int rank = 0; rank < size; ++rank) most = std::max(most, job.network().sentBy(rank));
  fmt::print("{} simulated ranks: named in {} ms, agreed in {} ms, at most {} messages a rank\n",
             size, named / 1ms, agreed / 1ms, most);
  return most;
}

TEST(ALargeSimulatedJob, NeedsMessagesThatGrowWithTheLogarithmOfItsSize) {
  constexpr int kSmallBits = 7;
  const int largeBits = WIGWAG_SANITIZED ? 9 : static_cast<int>(quickOrFull(11, 14));
  const std::int64_t small = loseALateRank(1 << kSmallBits);
  // A rank has 2 log N - 1 neighbours. The square of the logarithm would double the bound.
  EXPECT_LE(loseALateRank(1 << largeBits),
            small * (2 * largeBits - 1) / (2 * kSmallBits - 1) * 5 / 4);
}

}  // namespace
}  // namespace wigwag::test
