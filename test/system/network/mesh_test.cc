#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <thread>

#include "test/support/test_clock.h"
#include "test/system/network/lab.h"
#include "test/transport/test_mesh.h"
#include "transport/connect/addresses.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::mesh::Loss;
using detail::mesh::Peer;
using detail::mesh::PeerLiveness;
using detail::transport::TestMesh;

// A mesh's sockets and its thread belong to the namespace of the thread that made them.
struct MeshOn {
  explicit MeshOn(const Host& host, std::chrono::seconds linkTimeout = 2s) {
    Options options;
    options.linkTimeout = linkTimeout;
    options.log = LogLevel::kOff;
    std::jthread([&] {
      host.enter();
      mesh = std::make_unique<TestMesh>(options);
      const detail::connect::Endpoint remote;
      (*mesh)->admit({&remote, 1});
    }).join();
  }

  Peer& connectTo(const MeshOn& other) const {
    Peer& peer = (*mesh)->peer((*other.mesh)->self());
    mesh->awaitControl(peer);
    return peer;
  }

  std::unique_ptr<TestMesh> mesh;
};

TEST_F(Lab, FastInterfacesAreOfferedFirstAndContainerBridgesLast) {
  // A bridge with no ports claims no speed.
  const Host host;
  const Host other;
  host.run(
      "ip link add docker0 up type bridge; ip link add slow up type bridge\n"
      "ip address add 172.17.0.1/16 dev docker0; ip address add 10.1.0.1/24 dev slow");
  addSlowCable(host, other, "eth0", "10.0.0");
  std::vector<std::string> offered;
  const detail::connect::Endpoint self = (*MeshOn(host).mesh)->self();
  for (const auto& address : self.addresses) offered.push_back(address.host());
  EXPECT_THAT(offered, testing::ElementsAre("10.0.0.1", "10.1.0.1", "172.17.0.1"));

  const std::jthread there([&] {
    host.enter();
    EXPECT_FALSE(detail::connect::canShareTheLoad(self.addresses.at(0), self.addresses.at(1)));
    EXPECT_TRUE(detail::connect::canShareTheLoad(self.addresses.at(1), self.addresses.at(0)));
  });
}

// A first dial gives up sooner, since an address that refuses is most likely a wrong one.
TEST_F(Lab, AConnectionThatWasClosedAsUnusedOutlivesAnOutageOfRefusals) {
  const Host here = addHost({"10.0.0.1/24"});
  const Host there = addHost({"10.0.0.2/24"});
  Process process([&] {
    useTestClock();
    const MeshOn one(here, 120s);
    const MeshOn other(there, 120s);
    Peer& peer = one.connectTo(other);
    detail::waitUntil([&] {
      advanceClock(detail::timing::kUnusedTimeout);
      return !peer.isControlConnected();
    });
    there.filter("tcp flags & rst == 0 reject with tcp reset");
    peer.sendControl("after the outage");
    const detail::Deadline end = detail::deadlineAfter(40s);
    detail::transport::pollUntilTrue([&, before = detail::Clock::now()]() mutable {
      if (detail::Clock::now() - before > 5ms) {  // the mesh's thread has woken since
        advanceClock(detail::timing::kDialTick);
        before = detail::Clock::now();
      }
      return detail::Clock::now() > end;
    });
    there.unfilter();
    std::puts(peer.loss() ? peer.loss()->detail.c_str() : other.mesh->awaitMessages(1)[0].c_str());
  });
  EXPECT_THAT(process.finish(), testing::StartsWith("after the outage"));
}

// Without the answer, the rank that leaves would wait in vain, or warn of a broken connection.
TEST_F(Lab, TheAnswerToAGoodbyeIsSentAgainIfItsPacketIsLost) {
  const Host here = addHost({"10.0.0.1/24"});
  const Host there = addHost({"10.0.0.2/24"});
  const MeshOn leaving(here, 120s);
  const MeshOn staying(there, 120s);
  Peer& peer = staying.connectTo(leaving);
  detail::transport::pollUntilTrue([&] { return peer.hasIdleConnection(); });
  // A frame begins with its type, 256 bits into a TCP segment.
  here.filter(fmt::format("ip length > 64 @th,256,8 {} numgen inc mod 1000 == 0 drop",
                          static_cast<int>(detail::connect::FrameType::kGoodbye)));
  const Peer& answerer = leaving.connectTo(staying);
  (*leaving.mesh)->shutDown(detail::deadlineAfter(20s));
  EXPECT_EQ(staying.mesh->awaitLoss(peer).kind, Loss::Kind::kClosed);
  EXPECT_THAT(answerer.loss(), testing::Optional(testing::Field(&Loss::kind, Loss::Kind::kClosed)));
}

// Sends until the link is full.
void fill(detail::transport::Link& link) {
  const std::vector<std::byte> zeros(1 << 20);
  const detail::transport::Bytes buffer = zeros;
  while (link.send({&buffer, 1}) > 0) {
  }
}

// Machines that were restored from one snapshot have nothing else to tell them apart.
TEST_F(Lab, AHostIsKnownByItsMainAddressToo) {
  const Host host = addHost({"10.0.0.1/24"});
  Process process([&] {
    host.enter();
    const auto key = [] { return detail::connect::Endpoint::ofThisRank({}).networkKey; };
    const std::uint64_t first = key();
    host.run("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
    if (key() != first) throw Error("a container bridge made it another host");
    host.run("ip address flush dev eth0; ip address add 10.0.0.2/24 dev eth0");
    if (key() == first) throw Error("another address left it the same host");
  });
  EXPECT_EQ(process.finish(), "");
}

// One test, since each case needs the same seconds to pass in the kernel, which no test clock
// moves.
TEST_F(Lab, ACutLinkIsNoticedAndAStalledRankIsNotLost) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"}),
                         addHost({"10.0.0.3/24"}), addHost({"10.0.0.4/24"})};
  const MeshOn watcher(hosts[0]);
  const MeshOn stalled(hosts[1]);
  const MeshOn cutAtTheSwitch(hosts[2]);
  const MeshOn unplugged(hosts[3]);
  Peer& toStalled = watcher.connectTo(stalled);
  Peer& toCut = watcher.connectTo(cutAtTheSwitch);
  Peer& fromCut = cutAtTheSwitch.connectTo(watcher);
  Peer& fromUnplugged = unplugged.connectTo(watcher);

  fill(watcher.mesh->awaitLink(toStalled));
  auto stall = stalled.mesh->stall();
  constexpr std::size_t kMessages = 32;  // more than its kernel will hold
  for (std::size_t index = 0; index < kMessages; ++index) {
    toStalled.sendControl(std::string(1 << 20, 'x'));
  }
  theSwitch().run("ip link set port2 nomaster");
  hosts[3].run("ip link set eth0 down");

  toCut.sendControl("are you there?");
  fromUnplugged.sendControl("are you there?");
  for (const Peer* peer : {&toCut, &fromUnplugged})
    detail::transport::pollUntilTrue(
        [&] { return peer->liveness() == PeerLiveness::kUnreachable; });
  EXPECT_EQ(toCut.liveness(), PeerLiveness::kUnreachable);
  EXPECT_EQ(fromUnplugged.liveness(), PeerLiveness::kUnreachable);
  EXPECT_FALSE(toCut.loss());

  EXPECT_EQ(watcher.mesh->awaitLoss(toCut).kind, Loss::Kind::kUnreachable);
  EXPECT_EQ(unplugged.mesh->awaitLoss(fromUnplugged).kind, Loss::Kind::kUnreachable);
  // Once the network heals, neither side may take the other for dead.
  theSwitch().run("ip link set port2 master switch");
  EXPECT_EQ(cutAtTheSwitch.mesh->awaitLoss(fromCut).kind, Loss::Kind::kUnreachable);

  // The stalled rank has now been silent for as long. It must also pass the next heartbeat.
  std::this_thread::sleep_for(2 * detail::timing::kHeartbeatInterval);
  EXPECT_EQ(toStalled.liveness(), PeerLiveness::kFrozen);
  stall.unlock();
  EXPECT_EQ(stalled.mesh->awaitMessages(kMessages).size(), kMessages);
  EXPECT_FALSE(toStalled.loss());
}

}  // namespace
}  // namespace wigwag::test
