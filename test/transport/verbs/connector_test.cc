// The making of RDMA links, on faults that only the model can stage. The test's own thread plays
// the mesh of both sides, so a connector that blocked would stop it.

#include <gmock/gmock.h>

#include <deque>
#include <thread>

#include "test/transport/verbs/fabric.h"

namespace wigwag::detail::verbs {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Not;

class ModelConnectors : public test::ModelTest {
 protected:
  struct Side {
    explicit Side(const Options& options)
        : provider(options), self(connect::Endpoint::ofThisRank(options)) {}

    VerbsProvider provider;
    connect::Endpoint self;
    connect::Poller poller;
    connect::DialContext context{poller, self, {}, LogLevel::kOff};
    std::deque<std::string> inbox;
    std::unique_ptr<transport::Connector> connector;
    std::unique_ptr<transport::Link> link;
  };

  void formGroup(const std::string& devices, Options options = {}) {
    for (int at = 0; at < 2; ++at) {
      options.hostId = std::to_string(at);
      options.rdmaDevices = devices;
      options.log = LogLevel::kOff;
      sides_[at].emplace(options);
    }
    const std::array members{sides_[0]->self, sides_[1]->self};
    for (auto& side : sides_) {
      MemoryBudget budget(12 << 20);
      side->provider.prepareGroup(side->self, members, budget).commit({});
    }
  }

  void destroyConnectors() {
    for (auto& side : sides_) {
      side->link.reset();
      side->connector.reset();
      side->inbox.clear();
    }
  }

  void makeConnectors() {
    destroyConnectors();
    for (int at = 0; at < 2; ++at) {
      Side& own = *sides_[at];
      Side& other = *sides_[1 - at];
      own.connector = own.provider.makeConnector(
          {.context = own.context,
           .peer = other.self,
           .sendMessage = [&other](std::string_view message) { other.inbox.emplace_back(message); },
           .openSocket = {},
           .reserveDescriptors = {},
           .onLink = [&own](auto link) { own.link = std::move(link); },
           .guard = [](const auto& step) { step(); },
           .wake = [] {}});
    }
    sides_[0]->connector->start();
  }

  // Each side takes at most one message.
  void step() {
    for (auto& side : sides_) {
      side->connector->advance(true);
      if (side->inbox.empty()) continue;
      side->connector->onMessage(side->inbox.front());
      side->inbox.pop_front();
    }
  }

  void stepUntil(const std::function<bool()>& isSo) {
    transport::pollUntilTrue([&] {
      step();
      return isSo();
    });
  }

  VerbsProvider::PeerStatus statusOf(int at) {
    return sides_[at]->provider.statusOf(sides_[1 - at]->self.id);
  }

  // Returns its rails.
  std::string finishLink() {
    stepUntil([&] { return sides_[0]->link && sides_[1]->link; });
    const transport::Data data = transport::patternOf(7, 700'001);
    const std::jthread sender([&] { transport::sendAll(*sides_[0]->link, data); });
    EXPECT_TRUE(transport::same(transport::receiveAll(*sides_[1]->link, data.size()), data));
    EXPECT_TRUE(statusOf(0).isUsed && statusOf(1).isUsed);
    return statusOf(0).detail;
  }

  std::string makeLink() {
    makeConnectors();
    return finishLink();
  }

  // Returns why.
  std::string failToLink() {
    makeConnectors();
    stepUntil([&] { return !statusOf(0).isUsed && !statusOf(1).isUsed; });
    return statusOf(0).detail;
  }

  std::array<std::optional<Side>, 2> sides_;
};

TEST_F(ModelConnectors, StepDownToTheMtuOfTheSwitches) {
  formGroup("roce0,roce1");
  EXPECT_THAT(makeLink(), testing::ContainsRegex("MTU 4096.*MTU 4096"));
  model_.limitPackets(1500);
  EXPECT_THAT(makeLink(), testing::ContainsRegex("MTU 1024.*MTU 1024"));
  model_.limitPackets(256);
  EXPECT_THAT(makeLink(), testing::ContainsRegex("MTU 256.*MTU 256"));
  model_.limitPackets(255);
  EXPECT_THAT(failToLink(), HasSubstr("no RDMA write gets through"));
}

TEST_F(ModelConnectors, GiveUpAProbeBeforeTheDeviceDoesAndLeaveTheNextToTryAgain) {
  formGroup("roce0");
  model_.holdWrites(true);
  EXPECT_THAT(failToLink(), HasSubstr("a write was not acknowledged"));
  EXPECT_EQ(model_.pinnedBytes(), 0);
  model_.holdWrites(false);
  EXPECT_THAT(makeLink(), HasSubstr("roce0"));
}

TEST_F(ModelConnectors, RepeatAConnectThatTimesOutAndThenUseTheOtherRails) {
  formGroup("roce0,roce1");
  model_.failConnects("roce1", timing::kRdmaConnectTries - 1);
  EXPECT_THAT(makeLink(), HasSubstr("roce1"));
  model_.failConnects("roce1", 100);
  EXPECT_THAT(makeLink(), testing::AllOf(HasSubstr("roce0"), Not(HasSubstr("roce1"))));
  model_.failConnects("roce0", 100);
  EXPECT_THAT(failToLink(), HasSubstr("cannot connect a queue pair: Connection timed out"));
  model_.failConnects("roce0", 0);
  model_.failConnects("roce1", 0);
  EXPECT_THAT(makeLink(), testing::ContainsRegex("roce0.*roce1"));
}

TEST_F(ModelConnectors, RunAndEndWhileTheKernelIsStillConnecting) {
  formGroup("roce0,roce1");
  model_.holdConnects(true);
  for (const std::size_t held : {4, 8}) {
    makeConnectors();
    stepUntil([&] { return model_.heldConnects() == held; });
  }
  model_.holdConnects(false);
  finishLink();
}

TEST_F(ModelConnectors, GiveBackAllThatTheyTookAtAnyStage) {
  formGroup("roce0,roce1");
  const std::size_t handles = model_.openHandles();
  makeLink();
  const std::size_t pinned = model_.pinnedBytes();
  for (int steps = 0; steps < 8; ++steps) {
    makeConnectors();
    for (int done = 0; done < steps; ++done) {
      step();
      transport::pollUntilTrue([&] {
        return sides_[0]->provider.connectThreads().isIdle() &&
               sides_[1]->provider.connectThreads().isIdle() && model_.isIdle();
      });
    }
    destroyConnectors();
    EXPECT_EQ(model_.openHandles(), handles) << "after " << steps << " steps";
    makeLink();
    EXPECT_EQ(model_.pinnedBytes(), pinned) << "its rings are as large as the first";
  }
}

TEST_F(ModelConnectors, MakeLinksThatOutlastAnOutageOf25Seconds) {
  formGroup("roce0");
  makeLink();
  model_.cutCablesFor(25s);
  finishLink();
}

TEST_F(ModelConnectors, GiveEveryQueuePairTheSettings) {
  Options options;
  options.rdmaTrafficClass = 106;
  options.rdmaServiceLevel = 3;
  options.rdmaPkeyIndex = 1;
  formGroup("roce0,roce1", options);
  makeLink();
  EXPECT_THAT(model_.queueSettings(),
              testing::AllOf(testing::SizeIs(8), testing::Each(std::tuple(106, 3, 1))));
}

TEST_F(ModelConnectors, LeaveOutPortsWhileTheyAreDown) {
  formGroup("roce0,roce1");
  model_.setPortDown("roce0", true);
  EXPECT_THAT(makeLink(), Not(HasSubstr("roce0")));
  model_.setPortDown("roce1", true);
  EXPECT_THAT(failToLink(), HasSubstr("no active ports"));
  for (const char* device : {"roce0", "roce1"}) model_.setPortDown(device, false);
  EXPECT_THAT(makeLink(), testing::ContainsRegex("roce0.*roce1"));
}

TEST_F(ModelConnectors, UseTheAddressOfTheirOwnNetworkNamespace) {
  model_.showRareDevices(true);
  formGroup("pod0");
  EXPECT_THAT(makeLink(), testing::StartsWith("pod0:2 RoCE v2 127.0.0.1 (GID 3)"));
}

}  // namespace
}  // namespace wigwag::detail::verbs
