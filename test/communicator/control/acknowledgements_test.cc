#include "communicator/control/acknowledgements.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <utility>

namespace wigwag::test {
namespace {

using detail::timing::kAnswerTime;
using detail::timing::kGroupTick;

// So many that some ranks hear of each other only through a third.
constexpr int kRanks = 12;
constexpr int kLate = 5;

// All ranks but one have acknowledged.
class Acknowledging : public testing::Test {
 protected:
  Acknowledging() {
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks.emplace_back(rank, kRanks);
      if (rank != kLate) ranks.back().acknowledge();
    }
  }

  // Lets `time` pass, delivers messages until none is left, and gives the ranks that wait no more.
  int countOverAfter(detail::timing::Duration time) {
    now_ += time;
    for (bool hasSent = true; std::exchange(hasSent, false);) {
      for (int rank = 0; rank < kRanks; ++rank) {
        for (const auto& [to, state] : ranks[rank].tick(now_).messages) {
          ranks[to].receive(rank, *state);
          hasSent = true;
        }
      }
    }
    return static_cast<int>(
        std::ranges::count_if(ranks, &detail::control::Acknowledgements::isOver));
  }

  // For a tick less than timing::kAnswerTime.
  void expectAllToWait() {
    ASSERT_EQ(countOverAfter({}), 0);
    for (auto waited = kGroupTick; waited < kAnswerTime; waited += kGroupTick)
      ASSERT_EQ(countOverAfter(kGroupTick), 0);
  }

  std::deque<detail::control::Acknowledgements> ranks;

 private:
  detail::Clock::time_point now_;
};

TEST_F(Acknowledging, EndsWhenTheLastRankHasDoneSo) {
  expectAllToWait();
  ranks[kLate].acknowledge();
  EXPECT_EQ(countOverAfter(kGroupTick / 2), kRanks);
}

TEST_F(Acknowledging, DoesNotWaitForARankThatIsExcused) {
  for (auto& rank : ranks) rank.excuse({kLate});
  countOverAfter({});
  EXPECT_EQ(countOverAfter(kGroupTick), kRanks - 1);
}

TEST_F(Acknowledging, GivesUpOnASilentRankButNeverOnItself) {
  expectAllToWait();
  for (int tick = 0; tick < 4; ++tick) countOverAfter(kGroupTick);
  EXPECT_EQ(countOverAfter(kGroupTick), kRanks - 1);
  EXPECT_FALSE(ranks[kLate].isOver());
}

TEST_F(Acknowledging, DoesNotCountAPauseOfItsOwnAgainstTheOthers) {
  countOverAfter({});
  EXPECT_EQ(countOverAfter(10 * kAnswerTime), 0);
}

}  // namespace
}  // namespace wigwag::test
