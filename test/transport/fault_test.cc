// A peer in a process of its own, which dies, freezes or runs out of descriptors.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <memory>
#include <thread>

#include "core/os/socket.h"
#include "test/transport/test_mesh.h"

namespace wigwag::detail::transport {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Forks before either side has a thread. The child runs `body`, and then waits to be killed.
class Faults : public testing::TestWithParam<Placement> {
 protected:
  void start(const std::function<void()>& body) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    child_ = fork();
    ASSERT_GE(child_, 0);
    const int rank = child_ == 0 ? 1 : 0;
    socket_ = ends.at(rank);
    close(ends.at(1 - rank));
    if (rank == 0) return exchangeEndpoints(rank);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      exchangeEndpoints(rank);
      body();
    } catch (const std::exception& error) {
      sendText(error.what());
    }
    for (;;) pause();
  }

  void TearDown() override {
    if (child_ <= 0) return;
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
    close(socket_);
  }

  void sendText(const std::string& text) const {
    send(socket_, text.data(), text.size(), MSG_NOSIGNAL);
  }

  std::string receiveText() const {
    std::array<char, 2048> text{};
    const ssize_t size = recv(socket_, text.data(), text.size(), 0);
    return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
  }

  void freezeChild() const {
    kill(child_, SIGSTOP);
    waitpid(child_, nullptr, WUNTRACED);
  }

  pid_t child_ = -1;
  std::unique_ptr<TestMesh> mesh_;
  mesh::Peer* peer_ = nullptr;

 private:
  void exchangeEndpoints(int rank) {
    mesh_ = std::make_unique<TestMesh>(GetParam().optionsOf(rank));
    for (int round = 0; round < 2; ++round) {
      sendText((*mesh_)->self().serialise());
      const connect::Endpoint other = connect::Endpoint::parse(receiveText());
      (*mesh_)->admit({&other, 1});
      peer_ = &(*mesh_)->peer(other);
    }
  }

  int socket_ = -1;
};

INSTANTIATE_TEST_SUITE_P(, Faults, testing::Values(kShm, kTwoHosts), nameOfPlacement);
#ifdef WIGWAG_CERTIFICATES
INSTANTIATE_TEST_SUITE_P(Tls, Faults, testing::Values(kTls), nameOfPlacement);
#endif

void allowNoMoreDescriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const int firstFree = dup(0);
  close(firstFree);
  limit.rlim_cur = firstFree;
  setrlimit(RLIMIT_NOFILE, &limit);
}

TEST_P(Faults, ADeathIsToldAfterTheLastWordsThoughAForkedChildLivesOn) {
  start([this] {
    const std::array<Bytes, 1> data{std::as_bytes(std::span("data"))};
    mesh_->awaitLink(*peer_).send(data);
    if (fork() == 0) {
      mesh_.reset();
      receiveText();  // until the test ends
      _exit(0);
    }
    peer_->sendControl("last words");
    raise(SIGKILL);
  });
  EXPECT_NE(peer_->endpoint().processKey, (*mesh_)->self().processKey);
  EXPECT_EQ(mesh_->awaitLoss(*peer_).kind, mesh::Loss::Kind::kDied);
  EXPECT_THAT(mesh_->awaitMessages(0), ElementsAre("last words"));

  Link& link = mesh_->awaitLink(*peer_);
  std::array<std::byte, 16> target{};
  EXPECT_EQ(link.receive(target), 5);
  if (auto wanted = link.armForSleep(false))
    os::pollUntil({&*wanted, 1}, deadlineAfter(kTestTimeout));
  link.disarm();
  EXPECT_THROW(link.receive(target), LinkClosed);
}

TEST_P(Faults, AStoppedPeerIsFrozenAndNotLost) {
  start([this] { peer_->sendControl(std::to_string(mesh_->awaitMessages(8).size())); });
  EXPECT_EQ(peer_->liveness(), mesh::PeerLiveness::kUnknown);
  mesh_->awaitControl(*peer_);
  freezeChild();
  for (int index = 0; index < 8; ++index) peer_->sendControl(std::string(1 << 20, 'x'));
  // The answer comes from the kernel's own timers, which no test clock moves. It must hold once the
  // peer's TCP window has been closed for longer than an acknowledgement may take.
  std::this_thread::sleep_for(4 * timing::kAckOverdue);
  EXPECT_EQ(peer_->liveness(), mesh::PeerLiveness::kFrozen);
  kill(child_, SIGCONT);
  EXPECT_THAT(mesh_->awaitMessages(1), ElementsAre("8"));
}

TEST_P(Faults, APeerThatIsStoppedWhenDialledConnectsOnWaking) {
  start([] {});
  freezeChild();
  peer_->link();
  pollUntilTrue([&] { return peer_->liveness() == mesh::PeerLiveness::kFrozen || peer_->loss(); });
  EXPECT_FALSE(peer_->loss());
  kill(child_, SIGCONT);
  EXPECT_NO_THROW(mesh_->awaitLink(*peer_));
}

TEST_P(Faults, ARankThatCannotDialNamesItsLimit) {
  start([this] {
    mesh_->awaitControl(*peer_);
    allowNoMoreDescriptors();
    peer_->link();
    const mesh::Loss loss = mesh_->awaitLoss(*peer_);
    sendText(loss.kind == mesh::Loss::Kind::kNoResources ? loss.detail : "the wrong kind");
  });
  EXPECT_THAT(receiveText(), HasSubstr("ulimit -n"));
  const mesh::Loss loss = mesh_->awaitLoss(*peer_);
  EXPECT_EQ(loss.kind, mesh::Loss::Kind::kUnreachable);
  EXPECT_THAT(loss.detail, HasSubstr("ulimit -n"));
}

TEST_P(Faults, ARankThatCannotAcceptNamesItsLimit) {
  start([this] {
    allowNoMoreDescriptors();
    sendText("ready");
    const mesh::Loss loss = mesh_->awaitLoss(*peer_);
    sendText(loss.kind == mesh::Loss::Kind::kNoResources ? loss.detail : "the wrong kind");
  });
  ASSERT_EQ(receiveText(), "ready");
  peer_->connectControl();
  EXPECT_THAT(receiveText(), HasSubstr("ulimit -n"));
  EXPECT_EQ(mesh_->awaitLoss(*peer_).kind, mesh::Loss::Kind::kUnreachable);
}

}  // namespace
}  // namespace wigwag::detail::transport
