#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "test/network/lab.h"
#include "test/transport/test_mesh.h"
#include "transport/addresses.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::Loss;
using detail::Peer;
using detail::Silence;
using detail::TestMesh;

// A mesh's sockets and its thread belong to the namespace of the thread that made them.
struct MeshOn {
  explicit MeshOn(const Host& host) {
    std::jthread([&] {
      host.enter();
      mesh = std::make_unique<TestMesh>();
      const detail::Endpoint stranger;
      (*mesh)->admit({&stranger, 1});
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
  // A veth claims 10 Gbit/s, and a bridge with no ports claims no speed.
  const Host host = addHost({"10.0.0.1/24"},
                            "ip link add docker0 up type bridge; ip link add slow up type bridge\n"
                            "ip address add 172.17.0.1/16 dev docker0\n"
                            "ip address add 10.1.0.1/24 dev slow");
  host.awaitCarrier("eth0");
  std::vector<std::string> offered;
  const detail::Endpoint self = (*MeshOn(host).mesh)->self();
  for (const auto& address : self.addresses) offered.push_back(address.host());
  EXPECT_THAT(offered, testing::ElementsAre("10.0.0.1", "10.1.0.1", "172.17.0.1"));

  const std::jthread there([&] {
    host.enter();
    EXPECT_FALSE(detail::canShareTheLoad(self.addresses.at(0), self.addresses.at(1)));
    EXPECT_TRUE(detail::canShareTheLoad(self.addresses.at(1), self.addresses.at(0)));
  });
}

// Sends until the link is full.
void fill(detail::Link& link) {
  const std::vector<std::byte> zeros(1 << 20);
  const detail::Bytes piece = zeros;
  while (link.send({&piece, 1}) > 0) {
  }
}

// One test, since each part of it needs the same 20 s to pass.
// Machines that were restored from one snapshot have nothing else to tell them apart.
TEST_F(Lab, AHostIsKnownByItsMainAddressToo) {
  const Host host = addHost({"10.0.0.1/24"});
  Process process([&] {
    host.enter();
    const auto key = [] { return detail::Endpoint::ofThisRank({}).networkKey; };
    const std::uint64_t first = key();
    host.run("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
    if (key() != first) throw Error("a container bridge made it another host");
    host.run("ip address flush dev eth0; ip address add 10.0.0.2/24 dev eth0");
    if (key() == first) throw Error("another address left it the same host");
  });
  EXPECT_EQ(process.finish(), "");
}

TEST_F(Lab, ACutLinkIsNoticedAndAStalledRankIsNotAccused) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"}),
                         addHost({"10.0.0.3/24"}), addHost({"10.0.0.4/24"})};
  const std::array<Host, 2> twins;
  addCable(twins[0], twins[1], "eth0", "10.0.0");
  addCable(twins[0], twins[1], "eth1", "10.1.0");
  const MeshOn striper(twins[0]);
  const MeshOn halfCut(twins[1]);
  const MeshOn watcher(hosts[0]);
  const MeshOn stalled(hosts[1]);
  const MeshOn cutAtTheSwitch(hosts[2]);
  const MeshOn unplugged(hosts[3]);
  Peer& toStalled = watcher.connectTo(stalled);
  Peer& toCut = watcher.connectTo(cutAtTheSwitch);
  Peer& fromCut = cutAtTheSwitch.connectTo(watcher);
  Peer& fromUnplugged = unplugged.connectTo(watcher);

  // The second network is cut under a link, while the heartbeats still pass on the first.
  Peer& toHalfCut = striper.connectTo(halfCut);
  detail::Link& striped = striper.mesh->awaitLink(toHalfCut);
  detail::Link& far = halfCut.mesh->awaitLink(halfCut.connectTo(striper));
  while (twins[1].run("awk '/eth1:/ {print ($2 > 1e6)}' /proc/net/dev") != "1\n") {
    fill(striped);
    while (const std::size_t bytes = far.peek(1 << 20).size()) far.consume(bytes);
  }
  twins[1].run("ip address flush dev eth1");
  fill(striped);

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
  std::this_thread::sleep_for(500ms);
  EXPECT_EQ(toCut.silence(), Silence::kUnreachable);
  EXPECT_EQ(fromUnplugged.silence(), Silence::kUnreachable);
  EXPECT_FALSE(toCut.loss());

  EXPECT_EQ(watcher.mesh->awaitLoss(toCut).kind, Loss::Kind::kUnreachable);
  EXPECT_EQ(unplugged.mesh->awaitLoss(fromUnplugged).kind, Loss::Kind::kUnreachable);
  EXPECT_THAT(striper.mesh->awaitLoss(toHalfCut).detail, testing::HasSubstr("10.1.0.2"));
  // Once the network heals, neither side may take the other for dead.
  theSwitch().run("ip link set port2 master switch");
  EXPECT_EQ(cutAtTheSwitch.mesh->awaitLoss(fromCut).kind, Loss::Kind::kUnreachable);

  std::this_thread::sleep_for(3s);
  EXPECT_EQ(toStalled.silence(), Silence::kFrozen);
  stall.unlock();
  EXPECT_EQ(stalled.mesh->awaitMessages(kMessages).size(), kMessages);
  EXPECT_FALSE(toStalled.loss());
}

}  // namespace
}  // namespace wigwag::test
