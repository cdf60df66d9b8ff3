#include <gtest/gtest.h>

#include <set>
#include <thread>

#include "core/os/socket.h"
#include "test/transport/link_contract.h"
#include "transport/doorbell.h"
#include "transport/resume/resumable_link.h"
#include "transport/tcp/striped_link.h"

namespace wigwag::detail::transport {
namespace {

struct StripedPair {
  explicit StripedPair(unsigned stripes) {
    auto [near, far] = connect();
    a = std::make_shared<tcp::StripedLink>(std::move(near), [count = bulkCalls] { ++*count; });
    b = std::make_shared<tcp::StripedLink>(std::move(far), nullptr);
    for (unsigned index = 1; index < stripes; ++index) addStripe(index);
  }

  void addStripe(unsigned index) {
    auto [near, far] = connect();
    a->attach(index, std::move(near));
    b->attach(index, std::move(far));
    a->enable(index);
    b->enable(index);
  }

  std::pair<std::unique_ptr<tcp::TcpLink>, std::unique_ptr<tcp::TcpLink>> connect() {
    const auto linkOver = [](os::FileDescriptor& socket) {
      return std::make_unique<tcp::TcpLink>(
          std::make_unique<connect::SocketStream>(std::move(socket)));
    };
    auto [near, far] = connectedSockets();
    socketsOfA.push_back(near.get());
    socketsOfB.push_back(far.get());
    std::pair links(linkOver(near), linkOver(far));
    ownedSocketsOfA.push_back(&links.first->socket());
    return links;
  }

  // The stripes on which a message of this size arrives. It must fit into the sockets.
  std::set<std::size_t> stripesTakenBy(std::size_t bytes) const {
    const Data data = patternOf(bytes, bytes);
    sendAll(*a, data);
    std::set<std::size_t> taken;
    for (std::size_t index = 0; index < socketsOfB.size(); ++index) {
      pollfd wanted{socketsOfB[index], POLLIN, 0};
      pollUntilTrue([&] {
        return connect::unacknowledgedBytes(*ownedSocketsOfA[index]) == 0 ||
               poll(&wanted, 1, 0) == 1;
      });
      if (poll(&wanted, 1, 0) == 1) taken.insert(index);
    }
    EXPECT_TRUE(same(receiveAll(*b, bytes), data));
    return taken;
  }

  std::uint64_t bytesDeliveredByA() const {
    std::uint64_t bytes = 0;
    for (const os::FileDescriptor* socket : ownedSocketsOfA)
      bytes += connect::statsOf(*socket).bytes;
    return bytes;
  }

  std::shared_ptr<int> bulkCalls = std::make_shared<int>(0);
  std::vector<int> socketsOfA;
  std::vector<const os::FileDescriptor*> ownedSocketsOfA;
  std::vector<int> socketsOfB;
  std::shared_ptr<tcp::StripedLink> a;
  std::shared_ptr<tcp::StripedLink> b;
};

LinkKind striped(unsigned stripes) {
  return {"Stripes" + std::to_string(stripes), [stripes] {
            const StripedPair pair(stripes);
            return LinkPair{pair.a, pair.b};
          }};
}

INSTANTIATE_TEST_SUITE_P(, Links,
                         testing::Values(throughMesh(kShm), throughMesh(kForcedTcp),
                                         throughMesh(kTwoHosts), striped(1), striped(3),
                                         striped(tcp::StripedLink::kMaxStripes)),
                         nameOfKind);

TEST(Stripes, AllCarryLargeMessagesAndTheFirstAloneSmallOnes) {
  const StripedPair pair(4);
  const std::set<std::size_t> first{0};
  EXPECT_EQ(pair.stripesTakenBy(8), first);
  EXPECT_EQ(pair.stripesTakenBy(30'000), first);
  EXPECT_EQ(*pair.bulkCalls, 0);
  EXPECT_EQ(pair.stripesTakenBy(400'000).size(), 4);
  EXPECT_EQ(pair.stripesTakenBy(400'000).size(), 4);
  EXPECT_EQ(*pair.bulkCalls, 1);
  for (int message = 0; message < 10; ++message) pair.stripesTakenBy(8);
  EXPECT_EQ(pair.stripesTakenBy(8), first);
  EXPECT_EQ(pair.stripesTakenBy(8), first);
}

TEST(Stripes, CanBeAddedWhileBytesFlow) {
  StripedPair pair(1);
  const Data fromA = patternOf(1, 12'000'001);
  const Data fromB = patternOf(2, fromA.size());
  const std::jthread a([&] { EXPECT_TRUE(same(exchange(*pair.a, fromA, 3), fromB)); });
  const std::jthread b([&] { EXPECT_TRUE(same(exchange(*pair.b, fromB, 4), fromA)); });
  for (const unsigned index : {5, 1, 7, 2}) {
    pollUntilTrue([&] { return pair.bytesDeliveredByA() > pair.socketsOfA.size() * 500'000; });
    pair.addStripe(index);
  }
  EXPECT_THROW(pair.addStripe(5), Error);
  EXPECT_THROW(pair.addStripe(tcp::StripedLink::kMaxStripes), Error);
}

TEST(Stripes, OneThatIsResetIsFoundByTheCheckOfPaths) {
  const StripedPair pair(3);
  pair.stripesTakenBy(200'000);
  pair.b->checkPaths();
  const sockaddr nowhere{AF_UNSPEC, {}};  // connecting to this resets the connection
  ASSERT_EQ(::connect(pair.socketsOfA[2], &nowhere, sizeof nowhere), 0);
  pollfd reset{pair.socketsOfB[2], POLLIN, 0};
  ASSERT_EQ(poll(&reset, 1, 10'000), 1);
  EXPECT_THROW(pair.a->checkPaths(), LinkClosed);
  EXPECT_THROW(pair.b->checkPaths(), LinkClosed);
}

// As when a process ends: one connection is reset while another still has its last frame on the
// way.
TEST(Stripes, OneThatIsResetLosesNoFrameOfTheOthers) {
  const StripedPair pair(3);
  pair.stripesTakenBy(200'000);
  const std::size_t latest = *pair.stripesTakenBy(100).begin();
  const sockaddr nowhere{AF_UNSPEC, {}};
  ASSERT_EQ(::connect(pair.socketsOfA[latest], &nowhere, sizeof nowhere), 0);
  pollfd reset{pair.socketsOfB[latest], POLLIN, 0};
  ASSERT_EQ(poll(&reset, 1, 10'000), 1);
  EXPECT_TRUE(pair.b->peek(1).empty());

  const Data data = patternOf(100, 100);
  sendAll(*pair.a, data);
  pair.a->close(deadlineAfter(kTestTimeout));
  EXPECT_TRUE(same(receiveAll(*pair.b, data.size()), data));
  EXPECT_THROW(receiveAll(*pair.b, 1), LinkClosed);
}

TEST(AResumableLink, WakesItsSleeperWhenAnotherThreadReadsPartOfAFrame) {
  auto [near, far] = connectedSockets();
  MemoryBudget budget(1 << 20);
  resume::ResendPool pool(budget, 1 << 20);
  resume::ResumableLink link(
      std::make_unique<tcp::TcpLink>(std::make_unique<connect::SocketStream>(std::move(near))),
      pool, [] {});
  auto wanted = link.armForSleep(false).value();
  EXPECT_TRUE(link.peek(1).empty());
  EXPECT_FALSE(link.poll().mustWakeUser);

  ASSERT_EQ(os::sendSome(far, "part", 4), 4);
  ASSERT_TRUE(os::pollUntil({&wanted, 1}, deadlineAfter(kTestTimeout)));
  EXPECT_TRUE(link.peek(1).empty());
  EXPECT_TRUE(link.poll().mustWakeUser);
  link.disarm();
}

// Two routes of two stripes each, and a sender that always has more.
class TwoRoutes {
 public:
  // The mean rate over this many samples, as a fraction of the two capacities. `busyAt` is how busy
  // a route looks that is not the bottleneck.
  double run(
      int samples, std::array<double, 2> capacities,
      double (*busyAt)(double load) = [](double load) { return load; }) {
    double sum = 0;
    for (int sample = 0; sample < samples; ++sample) {
      const double pace =
          std::min(capacities[0] / balancer_.weightOf(0), capacities[1] / balancer_.weightOf(1));
      for (std::size_t stripe = 0; stripe < 4; ++stripe) {
        const double rate = pace * balancer_.weightOf(stripe % 2);
        const double load = rate / capacities[stripe % 2];
        const double busy = load > 0.999 ? 1 : busyAt(load);
        totals_[stripe].bytes += static_cast<std::uint64_t>(rate / 2 / 10);
        totals_[stripe].busy += std::chrono::microseconds(static_cast<long>(busy * 100'000));
        sum += rate / 2;
      }
      balancer_.update(totals_, {0, 1, 0, 1});
    }
    return sum / samples / (capacities[0] + capacities[1]);
  }

 private:
  tcp::StripeBalancer balancer_;
  std::array<connect::TcpStats, tcp::StripeBalancer::kCount> totals_{};
};

TEST(StripeBalancer, FollowTheCapacitiesOfTheRoutes) {
  for (const double slower : {1e9, 6e8, 2e8, 5e7}) {
    EXPECT_GT(TwoRoutes().run(100, {1e9, slower}), 0.9) << slower;
    EXPECT_GT(TwoRoutes().run(100, {slower, 1e9}), 0.9) << slower;
  }
}

TEST(StripeBalancer, RecoverWithARouteThoughItLooksBusyAllAlong) {
  const auto always = [](double) { return 1.0; };
  TwoRoutes routes;
  routes.run(20, {1e9, 1e8});
  routes.run(70, {1e9, 1e9}, always);
  EXPECT_GT(routes.run(20, {1e9, 1e9}, always), 0.99);
}

// Behind a token bucket, a route that is loaded almost to the full has no queue.
TEST(StripeBalancer, AreNotMisledByARouteThatLooksIdle) {
  EXPECT_GT(TwoRoutes().run(100, {1e9, 0.98e9}, [](double load) { return load / 4; }), 0.93);
}

bool isRinging(const Doorbell& bell) {
  pollfd wanted{bell.descriptor(), POLLIN, 0};
  return poll(&wanted, 1, 0) == 1;
}

TEST(Doorbell, RingsUntilItIsCleared) {
  Doorbell one;
  Doorbell other;
  EXPECT_FALSE(isRinging(other));
  for (int ring = 0; ring < 1000; ++ring) one.ring(other.address());
  EXPECT_FALSE(isRinging(one));
  EXPECT_TRUE(isRinging(other));
  other.clear();
  EXPECT_FALSE(isRinging(other));
  one.ring(one.address());
  EXPECT_TRUE(isRinging(one));
}

TEST(Doorbell, RingsThoughManyOthersHaveNotCleared) {
  const Doorbell ringer;
  ringer.ring(Doorbell().address());
  const std::vector<Doorbell> bells(200);
  for (const Doorbell& bell : bells) {
    for (int ring = 0; ring < 12; ++ring) ringer.ring(bell.address());
    ASSERT_TRUE(isRinging(bell));
  }
}

}  // namespace
}  // namespace wigwag::detail::transport
