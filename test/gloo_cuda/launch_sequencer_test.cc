#include "gloo_cuda/launch/launch_sequencer.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "test/support/ranks.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::gpu::launch::LaunchSequencer;

// Rank 1 is in another process.
std::vector<LaunchSequencer> sequencersOfFour(std::chrono::milliseconds limit) {
  const std::vector<detail::gpu::devices::DeviceInfo> devices = {
      {.context = 5}, {.context = 6}, {.context = 5}, {.context = 5}};
  std::vector<LaunchSequencer> sequencers;
  sequencers.reserve(devices.size());
  for (int rank = 0; rank < 4; ++rank) sequencers.emplace_back(1, devices, rank, limit);
  return sequencers;
}

TEST(LaunchSequencers, LetNoRankLaunchWhileAnotherOfItsContextDoes) {
  std::vector<LaunchSequencer> sequencers = sequencersOfFour(60s);
  std::atomic<int> launching = 0;
  const auto launch = [&](bool mustBeAlone) {
    const int before = launching++;
    std::this_thread::sleep_for(200us);
    const int after = --launching;
    EXPECT_TRUE(!mustBeAlone || before + after == 0);
  };
  runThreads(4, [&](int rank) {
    for (int round = 0; rank != 1 && round < 20; ++round) {
      if (round % 3 == 0 && rank != 3) {
        const int peer = 2 - rank;
        const LaunchSequencer::Section message(sequencers[rank], std::span(&peer, 1),
                                               LaunchSequencer::Queue::kIrrelevant);
      }
      for (int own = 0; own < (rank + round) % 4; ++own) launch(/*mustBeAlone=*/false);
      const LaunchSequencer::Section section(sequencers[rank], {},
                                             LaunchSequencer::Queue::kUnknown);
      EXPECT_FALSE(section.hasGivenUp());
      launch(/*mustBeAlone=*/true);
    }
  });
}

TEST(LaunchSequencers, GoOnWithoutALatePeerAndSaySo) {
  std::vector<LaunchSequencer> sequencers = sequencersOfFour(1ms);
  using enum LaunchSequencer::Queue;
  const auto hasGivenUp = [&](int rank, LaunchSequencer::Queue queue) {
    return LaunchSequencer::Section(sequencers[rank], {}, queue).hasGivenUp();
  };
  EXPECT_FALSE(hasGivenUp(1, kUnknown));
  EXPECT_TRUE(hasGivenUp(0, kUnknown));
  EXPECT_FALSE(hasGivenUp(0, kKept));
  EXPECT_FALSE(hasGivenUp(2, kIrrelevant));
  EXPECT_FALSE(hasGivenUp(3, kUnknown));
}

TEST(LaunchSequencers, WaitForTheRanksThatAMessageLeftOut) {
  std::vector<LaunchSequencer> sequencers = sequencersOfFour(1ms);
  const auto hasGivenUp = [&](int peer) {
    return LaunchSequencer::Section(sequencers[0], std::span(&peer, 1),
                                    LaunchSequencer::Queue::kKept)
        .hasGivenUp();
  };
  EXPECT_TRUE(hasGivenUp(2));
  EXPECT_FALSE(hasGivenUp(2));
  EXPECT_TRUE(hasGivenUp(3));
}

// Rank 0 makes a call that rank 2 replays from a graph.
TEST(LaunchSequencers, GetBackInStepAfterACallThatOneRankDidNotCount) {
  std::vector<LaunchSequencer> sequencers = sequencersOfFour(1ms);
  const auto hasGivenUp = [&](int rank) {
    const int peer = 2 - rank;
    return LaunchSequencer::Section(sequencers[rank], std::span(&peer, 1),
                                    LaunchSequencer::Queue::kUnknown)
        .hasGivenUp();
  };
  bool isIdle = false;
  sequencers[0].setIdleCheck([&] { return isIdle; });
  EXPECT_TRUE(hasGivenUp(0));
  isIdle = true;
  EXPECT_TRUE(hasGivenUp(2)) << "it is the first at the next call";
  EXPECT_FALSE(hasGivenUp(0));

  // A rank that is only late skips nothing, whether its peer waits for it or is gone.
  for (const bool isGone : {false, true}) {
    isIdle = isGone;
    if (isGone) sequencers[0].setIdleCheck(nullptr);
    EXPECT_TRUE(hasGivenUp(0));
    EXPECT_FALSE(hasGivenUp(2));
  }
}

}  // namespace
}  // namespace wigwag::test
