// When a mesh counts as a witness of a death.

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <memory>
#include <string>

#include "core/wire.h"
#include "test/transport/test_mesh.h"
#include "transport/connect/dial.h"

namespace wigwag::detail::transport {
namespace {

using connect::FrameType;

// The test plays a rank of another host, frame by frame. The parameter says whether that has
// another network namespace too.
class Witness : public testing::TestWithParam<bool> {
 protected:
  Witness() {
    mesh_->admit(std::vector{voter_});  // it listens on loopback only
    if (GetParam()) ++voter_.networkKey;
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

  void dialIdleConnection() { idle_ = dial(connect::Purpose::kIdle); }

  // The first on a connection. Returns the mesh's own count, with which it answers.
  std::uint64_t noteVote(std::uint64_t frames) {
    idle_->send(FrameType::kVoted, WireWriter().put(frames).bytes());
    std::optional<connect::Frame> frame;
    pollUntilTrue([&] { return (frame = idle_->receive(sizeof(std::uint64_t))).has_value(); });
    EXPECT_TRUE(peer().hasIdleConnection());
    return WireReader(frame.value().payload).get<std::uint64_t>();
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

TEST_P(Witness, IsOneIfThePeerHasNotVoted) {
  dialIdleConnection();
  EXPECT_EQ(noteVote(0), 0);
  EXPECT_TRUE(isDeathWitnessed());
}

TEST_P(Witness, IsOneIfThePeersVoteHasArrived) {
  dialIdleConnection();
  control_->send(FrameType::kMessage, "a vote");
  noteVote(1);
  EXPECT_TRUE(isDeathWitnessed());
}

TEST_P(Witness, IsNoneIfAVoteIsLost) {
  dialIdleConnection();
  noteVote(1);
  EXPECT_FALSE(isDeathWitnessed());
}

// It may have voted before it heard that its dial was accepted.
TEST_P(Witness, IsNoneIfThePeerDiesInTheHandshakeOfTheIdleConnection) {
  dialIdleConnection();
  EXPECT_FALSE(isDeathWitnessed());
}

TEST_P(Witness, IsNoneByTheCountOfAnEarlierIdleConnection) {
  dialIdleConnection();
  noteVote(0);
  const auto earlier = std::move(idle_);
  dialIdleConnection();
  EXPECT_FALSE(isDeathWitnessed());
}

TEST_P(Witness, IsNoneByTheEndOfTheControlConnectionAlone) { EXPECT_FALSE(isDeathWitnessed()); }

TEST_P(Witness, HearsOfAVoteFromBeforeTheIdleConnection) {
  peer().sendVote("a vote");
  dialIdleConnection();
  EXPECT_EQ(noteVote(0), 1);
}

INSTANTIATE_TEST_SUITE_P(, Witness, testing::Bool(),
                         [](const auto& each) { return each.param ? "Remote" : "Loopback"; });

// Two meshes of one host. One is stopped while the other fills its Unix socket and ends.
class StoppedWitness : public testing::Test {
 protected:
  StoppedWitness() {
    pair_.a.awaitControl(pair_.aToB);
    pollUntilTrue([&] { return pair_.bToA.hasIdleConnection(); });
    stall_ = pair_.b.stall();
  }

  void fillSocket() {
    for (int count = 0; count < 128; ++count) pair_.aToB.sendControl(std::string(1 << 18, 'x'));
  }

  bool isEndWitnessed() {
    pair_.a->shutDown(Clock::now());
    stall_.unlock();
    const mesh::Loss loss = pair_.b.awaitLoss(pair_.bToA);
    EXPECT_EQ(loss.kind, mesh::Loss::Kind::kDied);
    return loss.isWitnessed;
  }

  MeshPair pair_{kShm};
  std::unique_lock<std::mutex> stall_;
};

TEST_F(StoppedWitness, IsOneIfTheSocketHasTakenTheVote) {
  pair_.aToB.sendVote("a vote");
  fillSocket();
  EXPECT_TRUE(isEndWitnessed());
}

TEST_F(StoppedWitness, IsNoneIfTheSocketHadNoRoomForTheVote) {
  fillSocket();
  pair_.aToB.sendVote("a vote");
  EXPECT_FALSE(isEndWitnessed());
}

}  // namespace
}  // namespace wigwag::detail::transport
