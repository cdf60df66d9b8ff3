// Jobs whose RDMA links break.

#include <gmock/gmock.h>

#include <latch>

#include "test/support/test_clock.h"
#include "test/transport/healing_contract.h"
#include "test/transport/verbs/fabric.h"

namespace wigwag::test {
namespace {

HealingKind over(const char* name, Transport transport) {
  return {name, [transport](Options& options, int rank) {
            options.transport = transport;
            options.rdmaDevices = fabric().joined[rank % 2];
          }};
}

INSTANTIATE_TEST_SUITE_P(, Healing,
                         testing::Values(over("Rdma", Transport::kVerbs),
                                         over("RdmaOrTcp", Transport::kAuto)),
                         nameOfHealingKind);

class ModelFailover : public ModelTest {
 protected:
  ModelFailover() {
    useTestClock();
    options_.rdmaDevices = fabric().rails[0];
    options_.log = LogLevel::kOff;
  }

  // Makes checked calls until rank 0 finds `isSo`. With `hurries`, each takes a second of the
  // clock.
  static void callUntil(Communicator& world, const std::function<bool()>& isSo,
                        bool hurries = false) {
    for (std::array isDone{false}; !isDone[0]; world.broadcast(std::span(isDone), 0)) {
      auto values = patternOf<int>(world.rank(), 300'001);
      world.allreduce(std::span(values));
      ASSERT_TRUE(values == sumOfPatterns<int>(2, values.size()));
      if (world.rank() != 0) continue;
      isDone[0] = isSo();
      if (hurries) advanceClock(std::chrono::seconds(1));
    }
  }

  void callUntilUsed(Communicator& world, const char* device, bool hurries = false) {
    const std::size_t before = model_.bytesSentBy(device);
    callUntil(world, [&] { return model_.bytesSentBy(device) > before + 1'000'000; }, hurries);
  }

  // Rank 0 runs `cut` while a call is in flight, and `mend` after `whileCut`.
  void run(const std::function<void()>& cut, const std::function<void(Communicator&)>& whileCut,
           const std::function<void()>& mend) {
    runRanks(
        2, Placement::kTcp,
        [&](Communicator& world) {
          callUntilUsed(world, "roce1");
          auto values = patternOf<int>(world.rank(), 3'000'001);
          const Request request = world.allreduceAsync(std::span(values));
          if (world.rank() == 0) cut();
          request.wait();
          EXPECT_TRUE(values == sumOfPatterns<int>(2, values.size()));
          whileCut(world);
          EXPECT_GT(faultCountsOf(world, 1 - world.rank()).linkBreaks, 0);
          if (world.rank() == 0) mend();
          callUntilUsed(world, "roce1", /*hurries=*/true);
        },
        options_);
  }

  static void callOnce(Communicator& world) {
    callUntil(world, [] { return true; });
  }

  Options options_ = testOptions();
};

TEST_F(ModelFailover, GoesToTheOtherRailAndBack) {
  run([&] { model_.cutCableOf("roce1"); },
      [&](Communicator& world) {
        callOnce(world);
        callUntilUsed(world, "roce0");
      },
      [&] { model_.cutCableOf({}); });
}

TEST_F(ModelFailover, GoesToTcpAndBack) {
  run([&] { model_.cutCables(true); }, callOnce, [&] { model_.cutCables(false); });
}

// The device reports nothing, as it would not for half a minute.
TEST_F(ModelFailover, DoesNotWaitForTheDeviceToGiveUp) {
  run([&] { model_.holdWrites(true); }, callOnce, [&] { model_.holdWrites(false); });
}

TEST_F(ModelFailover, IsNotToTcpIfRdmaIsForced) {
  options_.transport = Transport::kVerbs;
  options_.linkTimeout = std::chrono::milliseconds(100);
  std::latch linked(2);
  runRanks(
      2, Placement::kTcp,
      [&](Communicator& world) {
        callOnce(world);
        linked.arrive_and_wait();
        model_.cutCables(true);
        EXPECT_THAT([&] { callOnce(world); },
                    testing::ThrowsMessage<PeerError>(
                        testing::ContainsRegex("the link has been down .* on roce0")));
      },
      options_);
}

}  // namespace
}  // namespace wigwag::test
