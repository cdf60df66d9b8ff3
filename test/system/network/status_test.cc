// What a job of 8 ranks on 4 hosts says of itself, as seen from one of those hosts.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include "core/clock.h"
#include "test/support/processes.h"
#include "test/system/network/job.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class WatchedJob : public Lab {
 protected:
  // What the ranks and the observer tell each other.
  struct Signals {
    std::atomic<int> steps;
    std::atomic<int> warnings;
    std::atomic<int> frozenPid;
    std::atomic<bool> isOver;
  };

  void SetUp() override {
    Lab::SetUp();
    if (IsSkipped()) return;
    for (int host = 1; host <= 4; ++host)
      hosts_.push_back(addHost({fmt::format("10.0.0.{}/24", host)}));
    for (int rank = 0; rank < 8; ++rank) job_.ranks.push_back({&hosts_[rank / 2]});
    // Hosts were not all started at one moment.
    job_.wrapper = [](const auto& rest) {
      static const auto ahead = 1000h * (std::atoi(std::getenv("RANK")) / 2 * 3 % 4);
      detail::Clock::replace([]() noexcept -> detail::Clock::duration {
        return std::chrono::steady_clock::now().time_since_epoch() + ahead;
      });
      rest();
    };
  }

  // `compute` stands for a rank's own work between two calls.
  void train(std::size_t count, const std::function<void(Communicator&)>& compute) {
    job_.afterwards = [this, count, compute](Communicator& world) {
      std::vector<int> values(count);
      while (values[0] == 0) {
        compute(world);
        values[0] = signals_->isOver;
        world.allreduce(std::span(values), ReduceOp::kMax);
        if (world.rank() == 0) ++signals_->steps;
      }
    };
  }

  // Runs the job, and returns its verdict once `isReady` has held and `culprits` have been named
  // three times in a row, or after a minute. A busy machine makes ranks late too, now and then.
  std::string verdictOn(const std::vector<int>& culprits, const std::function<bool()>& isReady) {
    Process observer([&] {
      const std::shared_ptr<void> atEnd(nullptr, [&](void*) {
        signals_->isOver = true;
        if (signals_->frozenPid != 0) kill(signals_->frozenPid, SIGCONT);
      });
      hosts_[3].enter();
      std::string verdict = "there is no job";
      int streak = 0;
      waitUntil(isReady);
      for (const auto end = std::chrono::steady_clock::now() + 1min;
           streak < 3 && std::chrono::steady_clock::now() < end;) {
        const int step = signals_->steps;
        const std::vector<JobStatus> jobs = JobStatus::find();
        require(jobs.size() == 1, "not one job");
        streak = jobs[0].culprits() == culprits ? streak + 1 : 0;
        verdict = jobs[0].verdict();
        if (step > 0) waitUntil([&] { return signals_->steps >= step + 2; });
      }
      std::fputs((streak == 3 ? verdict : "unsteady: " + verdict).c_str(), stdout);
    });
    outputs_ = run(job_);
    const std::string verdict = observer.finish();
    EXPECT_THAT(verdict, testing::Not(HasSubstr("unsteady")));
    return verdict;
  }

  std::string verdictAfterSteps(int steps, const std::vector<int>& culprits) {
    const std::string verdict = verdictOn(culprits, [&] { return signals_->steps >= steps; });
    EXPECT_THAT(outputs_, Each("ok"));
    return verdict;
  }

  // The job must also log one warning, which says the same, and then that the stall has ended.
  void expectStall(const std::vector<int>& culprits, const std::string& pattern,
                   const std::function<void(Communicator&)>& stall) {
    job_.variables["WIGWAG_STALL_WARNING"] = "2";
    job_.afterwards = [&](Communicator& world) {
      world.barrier();
      setLogSink([&](LogLevel level, std::string_view message) {
        require(level == LogLevel::kWarn, "another level");
        fmt::print("{}\n", message);
        ++signals_->warnings;
      });
      stall(world);
      waitUntil([&] { return signals_->warnings >= 2; });
    };
    EXPECT_THAT(verdictOn(culprits, [&] { return signals_->warnings > 0; }),
                ContainsRegex("^." + pattern + "\\.$"));
    std::erase(outputs_, "ok");
    EXPECT_THAT(outputs_, ElementsAre(ContainsRegex("^." + pattern +
                                                    "\nthe stall has ended after [0-9.]+ s\nok$")));
  }

  void awaitEnd() const {
    while (!signals_->isOver) std::this_thread::sleep_for(10ms);
  }

  // Every host sends at this rate, but the second and the third at `between` to each other.
  void limitRates(int megabits, int between) const {
    for (int host = 0; host < 4; ++host) {
      hosts_[host].run(fmt::format(R"(
        tc qdisc add dev eth0 root handle 1: htb default 1
        tc class add dev eth0 parent 1: classid 1:1 htb rate {}mbit quantum 60000
        tc class add dev eth0 parent 1: classid 1:2 htb rate {}mbit quantum 60000)",
                                   megabits, between));
      if (host != 1 && host != 2) continue;
      hosts_[host].run(fmt::format(
          "tc filter add dev eth0 parent 1: u32 match ip dst 10.0.0.{} flowid 1:2", 4 - host));
    }
  }

  const Shared<Signals> signals_;
  std::vector<Host> hosts_;
  Job job_;
  std::vector<std::string> outputs_;
};

TEST_F(WatchedJob, NamesNobodyIfItIsHealthy) {
  limitRates(200, 200);
  train(200'000, [](Communicator&) { std::this_thread::sleep_for(50ms); });
  EXPECT_EQ(verdictAfterSteps(20, {}), "No rank and no link holds the job up.");
}

// Rank 5 holds up rank 4, which is then late for the even ranks.
TEST_F(WatchedJob, NamesARankThatIsALittleLateAndNotThoseThatItHoldsUp) {
  using Milliseconds = std::chrono::duration<double, std::milli>;
  // A busy machine adds to the 5 ms, but no rank is later than another has had to wait.
  const Shared<std::array<Milliseconds, 8>> longestWaits;
  std::optional<std::chrono::steady_clock::time_point> arrival;
  std::optional<Communicator> pair;
  train(1000, [&](Communicator& world) {
    Milliseconds& longest = longestWaits->at(world.rank());
    if (arrival)
      longest = std::max<Milliseconds>(longest, std::chrono::steady_clock::now() - *arrival);
    if (!pair) pair = world.split(world.rank() / 2);
    std::this_thread::sleep_for(world.rank() == 5 ? 105ms : 100ms);
    arrival = std::chrono::steady_clock::now();
    pair->barrier();
  });
  const std::string verdict = verdictAfterSteps(25, {5});
  ASSERT_THAT(verdict,
              ContainsRegex("^Rank 5 .* arrives [.0-9]+ ms late at [0-9]+% of the calls of "));
  const double late = std::stod(verdict.substr(verdict.find("arrives ") + sizeof "arrives"));
  EXPECT_GE(late, 2);
  EXPECT_LE(late, std::ceil(std::ranges::max(*longestWaits).count()));
}

TEST_F(WatchedJob, NamesALinkThatRunsAtATenth) {
  limitRates(200, 20);
  train(200'000, [](Communicator&) {});
  EXPECT_THAT(verdictAfterSteps(4, {2, 3, 4, 5}),
              ContainsRegex("^The link between .* .ranks 2 and 3. and .* .ranks 4 and 5. runs at "
                            "([1-5][.0-9]* M|[3-9][0-9][0-9] k)B/s, [^.]*[.0-9]* ?[^.]*\\.$"));
}

TEST_F(WatchedJob, FollowsAChainAcrossGroupsToAStuckRank) {
  expectStall({6},
              "anks? [157][^;]* waited .* s in call #1 .barrier. of group .1, 3, 5, 7. for rank 3, "
              "which waits in a receive of the world for rank 6; rank 6 .* is busy: it runs, but "
              "has not made the call",
              [&](Communicator& world) {
                Communicator odd = world.split(world.rank() % 2).value();
                std::array value{0};
                if (world.rank() % 2 == 0) awaitEnd();
                if (world.rank() == 6) world.send(std::span(value), 3);
                if (world.rank() == 3) world.receive(std::span(value), 6);
                if (world.rank() % 2 == 1) odd.barrier();
              });
}

TEST_F(WatchedJob, NamesAFrozenRankOfTheHostOnWhichItIsAsked) {
  expectStall({6},
              "anks .* have waited .* s in call #[0-9]+ .barrier. of the world for rank 6; rank 6 "
              ".* is frozen: its host answers, its process does not",
              [&](Communicator& world) {
                if (world.rank() == 6) {
                  signals_->frozenPid = getpid();
                  raise(SIGSTOP);
                }
                world.barrier();
              });
}

TEST_F(WatchedJob, NamesTwoGroupsThatAreCalledInOppositeOrdersAsADeadlock) {
  expectStall(
      {2, 5},
      "eadlock of ranks 2 and 5 for .* s: rank 2 .* waits in call #1 .barrier. of group \"first\" "
      ".2, 5. for rank 5, which waits in call #1 .barrier. of group \"second\" .2, 5. for rank 2",
      [&](Communicator& world) {
        if (world.rank() == 2 || world.rank() == 5) {
          std::array groups{world.subgroup(std::array{2, 5}), world.subgroup(std::array{2, 5})};
          groups[0].setName("first");
          groups[1].setName("second");
          const std::jthread other([&] {
            awaitEnd();
            groups[world.rank() == 2 ? 1 : 0].barrier();
          });
          groups[world.rank() == 2 ? 0 : 1].barrier();
        }
        world.barrier();
      });
}

}  // namespace
}  // namespace wigwag::test
