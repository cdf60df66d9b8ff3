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

#include "core/socket.h"
#include "test/transport/test_mesh.h"

namespace wigwag::detail {
namespace {

using namespace std::chrono_literals;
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
    line_ = ends.at(rank);
    close(ends.at(1 - rank));
    if (rank == 0) return meet(rank);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      meet(rank);
      body();
    } catch (const std::exception& error) {
      say(error.what());
    }
    for (;;) pause();
  }

  void TearDown() override {
    if (child_ <= 0) return;
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
    close(line_);
  }

  void say(const std::string& text) const { send(line_, text.data(), text.size(), MSG_NOSIGNAL); }

  std::string hear() const {
    std::array<char, 2048> text{};
    const ssize_t size = recv(line_, text.data(), text.size(), 0);
    return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
  }

  void freezeChild() const {
    kill(child_, SIGSTOP);
    waitpid(child_, nullptr, WUNTRACED);
  }

  pid_t child_ = -1;
  std::unique_ptr<TestMesh> mesh_;
  Peer* peer_ = nullptr;

 private:
  void meet(int rank) {
    mesh_ = std::make_unique<TestMesh>(GetParam().optionsOf(rank));
    for (int round = 0; round < 2; ++round) {
      say((*mesh_)->self().serialise());
      const Endpoint other = Endpoint::parse(hear());
      (*mesh_)->admit({&other, 1});
      peer_ = &(*mesh_)->peer(other);
    }
  }

  int line_ = -1;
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
      hear();  // until the test ends
      _exit(0);
    }
    peer_->sendControl("last words");
    raise(SIGKILL);
  });
  EXPECT_NE(peer_->endpoint().processKey, (*mesh_)->self().processKey);
  EXPECT_EQ(mesh_->awaitLoss(*peer_).kind, Loss::Kind::kDied);
  EXPECT_THAT(mesh_->awaitMessages(0), ElementsAre("last words"));

  Link& link = mesh_->awaitLink(*peer_);
  std::array<std::byte, 16> target{};
  EXPECT_EQ(link.receive(target), 5);
  if (auto wanted = link.armForSleep(false)) pollUntil({&*wanted, 1}, deadlineAfter(kPatience));
  link.disarm();
  EXPECT_THROW(link.receive(target), LinkClosed);
}

TEST_P(Faults, AStoppedPeerIsFrozenAndNotLost) {
  start([this] { peer_->sendControl(std::to_string(mesh_->awaitMessages(8).size())); });
  EXPECT_EQ(peer_->silence(), Silence::kUnknown);
  mesh_->awaitControl(*peer_);
  freezeChild();
  for (int index = 0; index < 8; ++index) peer_->sendControl(std::string(1 << 20, 'x'));
  std::this_thread::sleep_for(1s);  // its window has closed by now
  EXPECT_EQ(peer_->silence(), Silence::kFrozen);
  kill(child_, SIGCONT);
  EXPECT_THAT(mesh_->awaitMessages(1), ElementsAre("8"));
}

TEST_P(Faults, APeerThatIsStoppedWhenDialledConnectsOnWaking) {
  start([] {});
  freezeChild();
  peer_->link();
  std::this_thread::sleep_for(300ms);
  EXPECT_FALSE(peer_->loss());
  kill(child_, SIGCONT);
  EXPECT_NO_THROW(mesh_->awaitLink(*peer_));
}

TEST_P(Faults, ARankThatCannotDialNamesItsLimit) {
  start([this] {
    mesh_->awaitControl(*peer_);
    allowNoMoreDescriptors();
    peer_->link();
    const Loss loss = mesh_->awaitLoss(*peer_);
    say(loss.kind == Loss::Kind::kNoResources ? loss.detail : "the wrong kind");
  });
  EXPECT_THAT(hear(), HasSubstr("ulimit -n"));
  const Loss loss = mesh_->awaitLoss(*peer_);
  EXPECT_EQ(loss.kind, Loss::Kind::kUnreachable);
  EXPECT_THAT(loss.detail, HasSubstr("ulimit -n"));
}

TEST_P(Faults, ARankThatCannotAcceptNamesItsLimit) {
  start([this] {
    allowNoMoreDescriptors();
    say("ready");
    const Loss loss = mesh_->awaitLoss(*peer_);
    say(loss.kind == Loss::Kind::kNoResources ? loss.detail : "the wrong kind");
  });
  ASSERT_EQ(hear(), "ready");
  peer_->connectControl();
  EXPECT_THAT(hear(), HasSubstr("ulimit -n"));
  EXPECT_EQ(mesh_->awaitLoss(*peer_).kind, Loss::Kind::kUnreachable);
}

}  // namespace
}  // namespace wigwag::detail
