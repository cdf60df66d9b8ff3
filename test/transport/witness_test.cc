// When a mesh counts as a witness of a death. The test plays a rank of another host, frame by
// frame.

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <memory>

#include "core/wire.h"
#include "test/transport/test_mesh.h"
#include "transport/connect/dial.h"

namespace wigwag::detail::transport {
namespace {

using connect::FrameType;

class Witness : public testing::Test {
 protected:
  Witness() {
    mesh_->admit(std::vector{voter_});  // it listens on loopback only
    ++voter_.networkKey;
    control_ = dial(connect::Purpose::kControl);
  }

  std::unique_ptr<connect::FramedSocket> dial(connect::Purpose purpose) {
    const connect::DialContext context{poller_, voter_, kTestTimeout, LogLevel::kOff};
    connect::Dial dial(context, mesh_->self(), mesh_->self().addresses, purpose);
    std::optional<connect::Dial::Result> result;
    pollUntilTrue([&] {
      poller_.wait(Clock::now());
      poller_.dispatch();
      return (result = dial.advance(/*isTick=*/false)).has_value();
    });
    return std::move(result.value().connection);
  }

  // Returns the mesh's own count, which it sends unasked.
  std::uint64_t dialIdleConnection() {
    idle_ = dial(connect::Purpose::kIdle);
    std::optional<connect::Frame> frame;
    pollUntilTrue([&] { return (frame = idle_->receive(sizeof(std::uint64_t))).has_value(); });
    return WireReader(frame.value().payload).get<std::uint64_t>();
  }

  void noteVote(std::uint64_t frames) {
    idle_->send(FrameType::kVoted, WireWriter().put(frames).bytes());
    pollUntilTrue([&] { return peer().hasIdleConnection(); });
  }

  // Both connections get an end of file.
  bool isDeathWitnessed() {
    if (idle_) shutdown(idle_->socket().get(), SHUT_WR);
    shutdown(control_->socket().get(), SHUT_WR);
    const mesh::Loss loss = mesh_.awaitLoss(peer());
    EXPECT_EQ(loss.kind, mesh::Loss::Kind::kDied);
    return loss.isWitnessed;
  }

  mesh::Peer& peer() { return *mesh_->findPeer(voter_.id); }

  TestMesh mesh_{kTwoHosts.optionsOf(0)};
  connect::Endpoint voter_ = connect::Endpoint::ofThisRank(kTwoHosts.optionsOf(1));
  connect::Poller poller_;
  std::unique_ptr<connect::FramedSocket> control_;
  std::unique_ptr<connect::FramedSocket> idle_;
};

TEST_F(Witness, IsOneIfThePeerHasNotVoted) {
  EXPECT_EQ(dialIdleConnection(), 0);
  noteVote(0);
  EXPECT_TRUE(isDeathWitnessed());
}

TEST_F(Witness, IsOneIfThePeersVoteHasArrived) {
  dialIdleConnection();
  control_->send(FrameType::kMessage, "a vote");
  noteVote(1);
  EXPECT_TRUE(isDeathWitnessed());
}

TEST_F(Witness, IsNoneIfAVoteIsLost) {
  dialIdleConnection();
  noteVote(1);
  EXPECT_FALSE(isDeathWitnessed());
}

// It may have voted before it heard that its dial was accepted.
TEST_F(Witness, IsNoneIfThePeerDiesInTheHandshakeOfTheIdleConnection) {
  dialIdleConnection();
  EXPECT_FALSE(isDeathWitnessed());
}

TEST_F(Witness, IsNoneByTheCountOfAnEarlierIdleConnection) {
  dialIdleConnection();
  noteVote(0);
  const auto earlier = std::move(idle_);
  dialIdleConnection();
  EXPECT_FALSE(isDeathWitnessed());
}

TEST_F(Witness, IsNoneByTheEndOfTheControlConnectionAlone) { EXPECT_FALSE(isDeathWitnessed()); }

TEST_F(Witness, HearsOfAVoteFromBeforeTheIdleConnection) {
  peer().sendVote("a vote");
  EXPECT_EQ(dialIdleConnection(), 1);
}

}  // namespace
}  // namespace wigwag::detail::transport
