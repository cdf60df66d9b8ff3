// The conclusions that are drawn from given reports.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>

#include "communicator/status/activity.h"
#include "communicator/status/render.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::status::DelayCaused;
using detail::status::GroupReport;
using detail::status::MessageWait;
using detail::status::RankReport;
using detail::status::RankState;
using detail::status::Snapshot;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// A ring of ranks, eight to a host, that have finished 600 calls in a minute.
std::vector<RankReport> healthyReports(int size) {
  std::vector<RankReport> reports(size);
  for (int rank = 0; rank < size; ++rank) {
    RankReport& report = reports[rank];
    report.numbers = {.id = rank + 1U,
                      .hostKey = rank / 8U,
                      .pid = 100 + rank,
                      .madeAt = {},
                      .window = 60,
                      .inCalls = 20};
    report.hostName = "node" + std::to_string(rank / 8);
    report.groups.emplace_back().numbers = {.id = 4,
                                            .size = size,
                                            .rank = rank,
                                            .globalRank = rank,
                                            .entered = 600,
                                            .finished = 600,
                                            .delay = {}};
    report.links.push_back(
        {{(rank + size - 1) % size + 1U, 1U << 30, 1U << 30, {}, {1e9, 1}}, "tcp", ""});
  }
  return reports;
}

void stallInNextCall(RankReport& report) {
  GroupReport& group = report.groups[0];
  group.numbers.entered = 601;
  group.numbers.stalledFor = 70;
  group.numbers.isBlocked = true;
  group.call = "barrier";
}

constexpr DelayCaused kHabit{18, 18, 0.4, 0.03, 60, 588, 600};

TEST(Findings, AreNoneForRanksThatTakeTurnsAtBeingLate) {
  auto reports = healthyReports(16);
  for (RankReport& report : reports) report.groups[0].numbers.delay = kHabit;
  EXPECT_THAT(Snapshot(reports, false).findings, IsEmpty());
}

TEST(Findings, NameTheLateRankThatWaitsForNobodyItself) {
  auto reports = healthyReports(16);
  reports[3].groups[0].numbers.delay = reports[5].groups[0].numbers.delay = kHabit;
  reports[5].numbers.inCalls = 2;
  EXPECT_EQ(Snapshot(reports, false).verdict(),
            "Rank 5 (node0, pid 105) arrives 30 ms late at 98% of the calls of the world.");
}

// Rank 5 has the habit, and holds rank 3 up. Rank 3 stays away once, and holds rank 5 up.
TEST(Findings, TellOneLongAbsenceFromAHabitThatIsAnotherRanks) {
  auto reports = healthyReports(16);
  for (RankReport& report : reports) report.numbers.inCalls = 40;
  reports[3].numbers.inCalls = 25;
  reports[5].numbers.inCalls = 22;
  reports[3].groups[0].numbers.delay = reports[5].groups[0].numbers.delay = kHabit;
  const std::string habit =
      "Rank 5 (node0, pid 105) arrives 30 ms late at 98% of the calls of the world.";

  auto during = reports;
  for (RankReport& report : during) {
    if (&report == &during[3]) continue;
    stallInNextCall(report);
    report.groups[0].numbers.stalledFor = 15;
  }
  EXPECT_THAT(Snapshot(during, false).verdict(),
              testing::EndsWith("pid 103) is busy: it runs, but has not made the call. " + habit));

  for (const int rank : {3, 5}) reports[rank].groups[0].numbers.delay.longest = 15;
  reports[5].groups[0].numbers.longestCall = 15;
  EXPECT_EQ(Snapshot(reports, false).verdict(),
            habit + " Rank 3 (node0, pid 103) has lately come 15 s late to a call of the world.");
}

TEST(ActivityOfARank, KeepsItsLongestCallWhileThatIsRecent) {
  const detail::call::CallHistory history;
  detail::status::Activity activity(history, 1);
  const detail::Clock::time_point start(1h);
  const auto longestAfter = [&](std::chrono::seconds begin, std::chrono::seconds end) {
    activity.begin(1, {}, start + begin);
    activity.end(start + end);
    GroupReport report;
    activity.report(report, start + end, 0);
    return report.numbers.longestCall;
  };
  EXPECT_EQ(longestAfter(0s, 15s), 15);
  EXPECT_EQ(longestAfter(20s, 22s), 15);
  EXPECT_EQ(longestAfter(100s, 101s), 1);
}

TEST(Findings, NameTheSlowStageOfAPipelineButNotARankThatNobodyWaitsFor) {
  auto reports = healthyReports(4);
  for (RankReport& report : reports) report.numbers.inCalls = 54;
  reports[2].numbers.inCalls = 6;
  EXPECT_THAT(Snapshot(reports, false).findings, IsEmpty());
  reports[3].groups[0].numbers.mostAwaited = 2;
  reports[1].groups[0].numbers.mostAwaited = 0;
  EXPECT_EQ(Snapshot(reports, false).verdict(),
            "The others wait for the messages of rank 2: they spend 90% of their time in calls, "
            "and rank 2 (node0, pid 102) only 10%.");
}

TEST(RecentSum, CountsOnlyThePartOfALongTimeThatIsRecent) {
  const detail::Clock::time_point now(1h + 5s);
  detail::RecentSum sum;
  sum.addTime(now - 10min, now);
  EXPECT_DOUBLE_EQ(sum.lately(now), 55);
  EXPECT_DOUBLE_EQ(sum.lately(now + 30s), 25);
}

TEST(Findings, NameASlowLinkOnlyIfItIsWaitedFor) {
  auto reports = healthyReports(32);
  reports[16].links[0].numbers.rate = {1e8, 0.5};
  EXPECT_THAT(Snapshot(reports, false).findings, IsEmpty());
  reports[16].links[0].numbers.rate.secondsWaited = 10;
  EXPECT_THAT(
      Snapshot(reports, false).verdict(),
      testing::ContainsRegex(
          "^The link between node1 .* and node2 .* runs at 100 MB/s, 10% of the others' 1 GB/s.$"));
  for (const int rank : {0, 8, 24}) reports[rank].links[0].numbers.rate = {};
  EXPECT_THAT(Snapshot(reports, false).verdict(),
              HasSubstr("no other is slow enough to be waited for"));
}

TEST(Findings, FollowALongChainAndShortenIt) {
  auto reports = healthyReports(1000);
  for (int rank = 0; rank < 999; ++rank)
    reports[rank].groups[0].messageWaits = {{MessageWait::Kind::kReceive, rank + 1, 2000.0 - rank}};
  const Snapshot stuck(reports, false);
  EXPECT_THAT(stuck.culprits(), ElementsAre(999));
  EXPECT_THAT(stuck.verdict(),
              HasSubstr("for rank 4, which waits through 991 more for rank 996, which"));

  reports[999].groups[0].messageWaits = {{MessageWait::Kind::kSend, 998, 5}};
  EXPECT_THAT(Snapshot(reports, false).verdict(), HasSubstr("Deadlock of ranks 998 and 999"));
  reports[999].links[0].whyDown = "no route";
  EXPECT_THAT(Snapshot(reports, false).verdict(),
              HasSubstr("and rank 999 (node124, pid 1099) is down: no route."));
}

TEST(Findings, BlameNoRankIfAllHaveMadeTheCall) {
  auto reports = healthyReports(4);
  std::ranges::for_each(reports, stallInNextCall);
  EXPECT_THAT(Snapshot(reports, false).verdict(),
              HasSubstr("every rank has made that call, but no data moves"));
  reports.pop_back();
  EXPECT_THAT(Snapshot(reports, false).verdict(),
              HasSubstr("nothing was heard of 1 of that group's ranks"));
}

TEST(Findings, BelieveARanksOwnReportBeforeItsNeighbours) {
  auto reports = healthyReports(4);
  reports.insert(reports.begin(), reports[2]);
  reports.push_back(reports[0]);
  reports.front().numbers.state = reports.back().numbers.state = RankState::kFrozen;
  EXPECT_THAT(Snapshot(reports, false).findings, IsEmpty());
}

TEST(StatusText, OfAThousandRanksFitsAScreenAndShowsTheCulprit) {
  auto reports = healthyReports(1000);
  std::ranges::for_each(reports, stallInNextCall);
  reports[777].groups[0].numbers.entered = 0;
  reports[777].numbers.state = RankState::kFrozen;
  const Snapshot snapshot(reports, false);
  const std::string text = renderText(snapshot, /*listsAll=*/false);
  EXPECT_LE(std::ranges::count(text, '\n'), 40) << text;
  EXPECT_THAT(text, testing::ContainsRegex("\n777 +node97 +877 +frozen\n"));
  EXPECT_GT(std::ranges::count(renderText(snapshot, /*listsAll=*/true), '\n'), 2000);
}

class LatenessOfARank : public testing::Test {
 protected:
  // Some of five neighbours have waited in the next call.
  void call(int waiting, std::chrono::milliseconds waited) {
    ++calls_;
    for (; waiting > 0; --waiting) lateness_.addWait(calls_, waited, now_);
    now_ += 100ms;
    lateness_.noteProgress(now_, calls_);
    lateness_.settle(now_);
  }
  DelayCaused summary() {
    lateness_.settle(now_ += 1s);
    return lateness_.summarise(now_, calls_, start_);
  }

  const detail::Clock::time_point start_{1h};
  detail::Clock::time_point now_ = start_;
  detail::status::Lateness lateness_{5};
  std::uint64_t calls_ = 0;
};

TEST_F(LatenessOfARank, IsNoneIfOnlyOneNeighbourIsEarly) {
  for (int i = 0; i < 50; ++i) call(1, 20ms);
  EXPECT_EQ(summary().inAll, 0);
}

TEST_F(LatenessOfARank, HasAHabitThatJitterAndOneLongDelayDoNotChange) {
  call(5, 900ms);
  for (int i = 1; i < 200; ++i) call(2, i % 10 == 0 ? 300ms : 1ms);
  const DelayCaused delay = summary();
  EXPECT_NEAR(delay.inAll, 0.9 + 19 * 0.3 + 180 * 0.001, 1e-9);
  EXPECT_DOUBLE_EQ(delay.longest, 0.9);
  EXPECT_DOUBLE_EQ(delay.usual, 0.3);
  EXPECT_EQ(delay.lateCalls, 20U);
  EXPECT_EQ(delay.calls, 200U);
}

TEST_F(LatenessOfARank, FadesAfterAMinuteButStaysInTheTotal) {
  for (int i = 0; i < 50; ++i) call(5, 20ms);
  for (int i = 0; i < 600; ++i) call(0, 0ms);
  const DelayCaused delay = summary();
  EXPECT_NEAR(delay.inAll, 1, 1e-9);
  EXPECT_EQ(delay.lately, 0);
  EXPECT_EQ(delay.lateCalls, 0U);
}

}  // namespace
}  // namespace wigwag::test
