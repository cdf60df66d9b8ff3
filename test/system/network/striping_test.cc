#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "core/wait.h"
#include "test/system/network/job.h"

namespace wigwag::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// Two hosts with three networks between them, of which one looks like a container bridge.
class Rails : public Lab {
 protected:
  void SetUp() override {
    Lab::SetUp();
    if (IsSkipped()) return;
    hosts_.resize(2);
    job_.ranks = {{&hosts_[0]}, {&hosts_[1]}};
    for (int net = 0; const char* name : {"eth0", "eth1", "docker0"}) {
      addSlowCable(hosts_[0], hosts_[1], name, fmt::format("10.{}.0", net++));
      for (const Host& host : hosts_) {
        host.run(fmt::format("tc qdisc add dev {} root tbf rate {}mbit burst 128kb latency 20ms",
                             name, kMegabits));
      }
    }
  }

  int connectionsOfTheLink() const {
    const auto lines = hosts_[0].run("ss -Htn state established '( sport != 29500 )' | wc -l");
    return std::stoi(lines) - 2;  // the control connection and the idle one
  }

  // Runs `job_`, which sends this many elements, and returns the connections of its link. Calls do
  // not wait for stripes, so with `awaited` these begin once the link has that many.
  int connectionsAfter(std::size_t count, int awaited = 0) {
    job_.afterwards = [&](Communicator& world) {
      if (awaited > 0) {
        checkAllreduce(world, kEnoughForStripes);
        detail::waitUntil([&] { return connectionsOfTheLink() >= awaited; },
                          detail::deadlineAfter(std::chrono::seconds(60)));
      }
      for (int call = 0; call < 4; ++call) checkAllreduce(world, count / 4);
      if (world.rank() == 0) std::printf("%d\n", connectionsOfTheLink());
    };
    const std::vector<std::string> outputs = run(job_);
    EXPECT_THAT(outputs, Each(testing::MatchesRegex("([0-9]+\n)?ok")));
    return std::stoi(outputs[0]);
  }

  long bytesSentOn(const char* name) const {
    return std::stol(hosts_[0].run(fmt::format("awk '/{}:/ {{print $10}}' /proc/net/dev", name)));
  }

  // The shares are even only while the wire is the limit, and not the processor.
  static constexpr int kMegabits = WIGWAG_SANITIZED ? 50 : 200;
  static constexpr std::size_t kLarge = 4'000'000;
  static constexpr std::size_t kEnoughForStripes = 100'000;
  static constexpr long kNextToNothing = 20'000;
  std::vector<Host> hosts_;
  Job job_;
};

TEST_F(Rails, ShareLargeMessages) {
  EXPECT_EQ(connectionsAfter(4000), 1);
  EXPECT_EQ(connectionsAfter(kLarge, /*awaited=*/2), 2);
  EXPECT_GT(bytesSentOn("eth0"), (kEnoughForStripes + kLarge / 3) * sizeof(int));
  EXPECT_GT(bytesSentOn("eth1"), kLarge * sizeof(int) / 3);
  EXPECT_LT(bytesSentOn("docker0"), kNextToNothing);
}

TEST_F(Rails, HaveSeveralConnectionsIfTheirSpeedIsUnknown) {
  for (int number = 1; const Host& host : hosts_) {
    host.run(fmt::format(
        "ip address flush dev eth0; ip link add cloud up type bridge\n"
        "ip address add 10.0.0.{0}/32 dev cloud; ip route add 10.0.0.0/24 dev eth0 src 10.0.0.{0}",
        number++));
  }
  job_.variables = {{"WIGWAG_INTERFACE", "cloud"}};
  EXPECT_EQ(connectionsAfter(kLarge / 2, /*awaited=*/4), 4);
}

TEST_F(Rails, AreNotUsedAgainstOneRanksSettingsOrLimit) {
  job_.ranks[0].variables = {{"WIGWAG_INTERFACE", "eth0"}};
  job_.ranks[1].variables = {{"WIGWAG_INTERFACE", "eth0,eth1"}};
  EXPECT_EQ(connectionsAfter(kLarge / 2), 1);
  EXPECT_LT(bytesSentOn("eth1"), kNextToNothing);

  job_.ranks[0].variables = job_.ranks[1].variables = {};
  for (const std::string poor : {"0", "1"}) {
    job_.wrapper = [&](const auto& rest) {
      limitDescriptors(256);
      for (int taken = 0; getenv("RANK") == poor && taken < 128; ++taken)
        require(dup(STDOUT_FILENO) >= 0, "dup");
      rest();
    };
    EXPECT_EQ(connectionsAfter(kLarge / 8), 1);
  }
}

TEST_F(Rails, AreDoneWithoutIfTheyLeadNowhere) {
  for (const Host& host : hosts_) host.run(firewall("add rule inet wall in iif eth0 accept"));
  EXPECT_EQ(connectionsAfter(kLarge / 2), 1);
}

// The wire is slow, so the end of the message stays in the sender's sockets for a while.
TEST_F(Rails, LoseNoSendOfARankThatExitsAtOnce) {
  job_.afterwards = [](Communicator& world) {
    checkAllreduce(world, kLarge / 4);
    std::vector<int> sent(kLarge / 4);
    std::iota(sent.begin(), sent.end(), 7);
    if (world.rank() == 1) {
      world.send(std::span(sent), 0);
      _exit(0);
    }
    std::vector<int> got(sent.size());
    world.receive(std::span(got), 1);
    require(got == sent, "a wrong message");
    std::fputs("received; ", stdout);
  };
  EXPECT_THAT(run(job_),
              testing::ElementsAre(testing::MatchesRegex("received; .*rank 1 .* died.*"), ""));
}

#ifdef WIGWAG_CERTIFICATES
TEST_F(Rails, CarryTlsIfAllRanksHaveIt) {
  const Variables tls{{"WIGWAG_TLS_CERTIFICATE", WIGWAG_CERTIFICATES "rank.pem"},
                      {"WIGWAG_TLS_AUTHORITY", WIGWAG_CERTIFICATES "authority.crt"}};
  job_.ranks[0].variables = tls;
  EXPECT_THAT(run(job_), Each(HasSubstr("rank 1 has no WIGWAG_TLS_CERTIFICATE")));
  job_.variables = tls;
  EXPECT_EQ(connectionsAfter(kLarge, /*awaited=*/2), 2);
}
#endif

}  // namespace
}  // namespace wigwag::test
