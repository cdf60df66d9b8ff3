// Jobs whose RDMA links break.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <barrier>
#include <cstdlib>
#include <latch>

#include "communicator/group.h"
#include "core/text.h"
#include "test/support/log_lines.h"
#include "test/support/processes.h"
#include "test/support/test_clock.h"
#include "test/transport/healing_contract.h"
#include "test/transport/verbs/fabric.h"

namespace wigwag::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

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

// Makes checked calls until rank 0 finds `isSo`. With `hurries`, each takes a second of the clock.
void callUntil(Communicator& world, const std::function<bool()>& isSo, bool hurries = false) {
  for (std::array isDone{false}; !isDone[0]; world.broadcast(std::span(isDone), 0)) {
    auto values = patternOf<int>(world.rank(), 300'001);
    world.allreduce(std::span(values));
    ASSERT_TRUE(values == sumOfPatterns<int>(2, values.size()));
    if (world.rank() != 0) continue;
    isDone[0] = isSo();
    if (hurries) advanceClock(std::chrono::seconds(1));
  }
}

void callUntilUsed(Communicator& world, const std::string& device, bool hurries = false) {
  const std::size_t before = fabric().trafficOf(device);
  // The model counts bytes, and a device packets.
  const std::size_t enough = fabric().model != nullptr ? 1'000'000 : 250;
  callUntil(world, [&] { return fabric().trafficOf(device) > before + enough; }, hurries);
}

// Two ranks on two rails, whose device events are logged. Rank 0 runs `fault`, and then `repair`
// if there is one. Returns the warnings.
std::vector<std::string> runThroughEvents(
    const std::function<void()>& fault, const std::function<void()>& repair,
    const std::function<void(Communicator&)>& afterwards = [](Communicator&) {}) {
  Options options = testOptions();
  options.rdmaDevices = fabric().rails[0];
  options.log = LogLevel::kWarn;
  const std::size_t comma = options.rdmaDevices.find(',');
  const std::string first = options.rdmaDevices.substr(0, comma);
  const std::string second = options.rdmaDevices.substr(comma + 1);
  const LogLines lines;
  runRanks(
      2, Placement::kTcp,
      [&](Communicator& world) {
        callUntilUsed(world, second);
        if (world.rank() == 0) fault();
        callUntil(world, [&] { return !lines.get().empty(); });
        callUntilUsed(world, first);
        if (repair) {
          const auto start = detail::Clock::now();
          if (world.rank() == 0) repair();
          callUntilUsed(world, second);
          EXPECT_LT(detail::Clock::now() - start, detail::timing::kFailBackInterval / 2)
              << "it took the periodic try";
        }
        afterwards(world);
      },
      options);
  return lines.get();
}

using ModelEvents = ModelTest;

TEST_F(ModelEvents, TakeTrafficOffAPortThatIsDownAndBringItBack) {
  EXPECT_THAT(runThroughEvents([&] { model_.setPortDown("roce1", true); },
                               [&] { model_.setPortDown("roce1", false); }),
              ElementsAre(HasSubstr("the port is down on roce1:2 to roce1:2")));
}

TEST_F(ModelEvents, LeaveTheRingsAsLargeAsTheyWere) {
  std::size_t pinned = 0;
  const auto measure = [&](Communicator& world) {
    if (world.rank() == 0) pinned = model_.pinnedBytes();
    world.barrier();
  };
  runThroughEvents([&] { model_.setPortDown("roce1", true); },
                   [&] { model_.setPortDown("roce1", false); }, measure);
  EXPECT_GE(pinned, 2 * 2 * detail::verbs::RingPool::kMostBlock) << "two ranks, two devices";
}

TEST_F(ModelEvents, MoveARailToItsNewAddress) {
  EXPECT_THAT(runThroughEvents([&] { model_.moveAddress("roce1", true); }, [] {}),
              ElementsAre(HasSubstr("the port's address has changed on roce1:2")));
}

TEST_F(ModelEvents, SayWhyAQueuePairHasFailed) {
  EXPECT_THAT(runThroughEvents([&] { model_.failQueuePairs("roce1"); }, [] {}),
              ElementsAre(HasSubstr("local work queue catastrophic error on roce")));
}

TEST_F(ModelEvents, LeaveTheOtherDevicesInUseWhenOneHasFailed) {
  const auto registerAndCall = [&](Communicator& world) {
    std::vector<int> values(300'000);
    const Registration registration = world.registerBuffer(std::span(values));
    callUntilUsed(world, "roce0");
  };
  EXPECT_THAT(runThroughEvents([&] { model_.failDevice("roce1", true); }, {}, registerAndCall),
              ElementsAre(HasSubstr("the device has failed on roce1:2")));
}

TEST_F(ModelEvents, AFirstLinkThatFindsItsPortDownUsesItOnceItIsBack) {
  for (const Transport transport : {Transport::kAuto, Transport::kVerbs}) {
    Options options = testOptions();
    options.transport = transport;
    options.rdmaDevices = "roce0";
    options.log = LogLevel::kWarn;
    const LogLines lines;
    std::barrier formed(2, [&]() noexcept { model_.setPortDown("roce0", true); });
    const auto body = [&](Communicator& world) {
      formed.arrive_and_wait();
      const std::jthread repair([&] {
        const auto& peer = detail::communicator::Group::of(world).roster().peer(1 - world.rank());
        if (world.rank() != 0) return;
        waitUntil([&] { return peer.whyLinkIsDown() || peer.transportName() == "tcp"; });
        model_.setPortDown("roce0", false);
      });
      callUntilUsed(world, "roce0");
    };
    runRanks(2, Placement::kTcp, body, options);
    EXPECT_THAT(lines.get(), ElementsAre(HasSubstr("no active ports")));
  }
}

TEST(DeviceEvents, TakeTrafficOffAPortThatIsDownAndBringItBack) {
  const std::string_view interface = detail::environmentValue("WIGWAG_TEST_RDMA_INTERFACE");
  if (interface.empty()) GTEST_SKIP() << "no interface may be taken down";
  const auto set = [&](const char* state) {
    return [=] {
      EXPECT_EQ(std::system(fmt::format("ip link set {} {}", interface, state).c_str()), 0);
    };
  };
  EXPECT_THAT(runThroughEvents(set("down"), set("up")),
              ElementsAre(HasSubstr("the port is down on")));
}

class ModelFailover : public ModelTest {
 protected:
  ModelFailover() {
    useTestClock();
    options_.rdmaDevices = fabric().rails[0];
    options_.log = LogLevel::kOff;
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
