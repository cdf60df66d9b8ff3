// The network breaks under ranks that stay alive.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <utility>

#include "communicator/group.h"
#include "core/wait.h"
#include "test/support/processes.h"
#include "test/support/ranks.h"
#include "test/support/test_clock.h"
#include "test/system/network/job.h"
#include "transport/resume/resumable_link.h"

namespace {
bool isLikeGvisor = false;
}  // namespace

// Takes the place of the C library's, in order to hide what gVisor does not report.
extern "C" int getsockopt(int socket, int level, int name, void* value, socklen_t* size) noexcept {
  const long result = syscall(SYS_getsockopt, socket, level, name, value, size);
  if (isLikeGvisor && level == IPPROTO_TCP && name == TCP_INFO && *size == sizeof(tcp_info)) {
    const tcp_info all = std::exchange(*static_cast<tcp_info*>(value), {});
    tcp_info& shown = *static_cast<tcp_info*>(value);
    shown.tcpi_state = all.tcpi_state;
    shown.tcpi_ca_state = all.tcpi_ca_state;
    shown.tcpi_rto = all.tcpi_rto;
  }
  return static_cast<int>(result);
}

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::deadlineAfter;
using detail::waitUntil;
using testing::AllOf;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

detail::mesh::Peer& peerOf(const Communicator& world) {
  return detail::communicator::Group::of(world).roster().peer(1 - world.rank());
}

// Two hosts with two networks between them. The parameter says whether the ranks use TLS.
class Outages : public Lab, public testing::WithParamInterface<bool> {
 protected:
  static constexpr std::size_t kLarge = 500'000;
  static constexpr const char* kReset = "tcp flags & rst == 0 reject with tcp reset";

  void SetUp() override {
    Lab::SetUp();
    if (IsSkipped()) return;
    hosts_.resize(2);
    job_.ranks = {{&hosts_[0]}, {&hosts_[1]}};
    addCable(hosts_[0], hosts_[1], "eth0", "10.0.0");
    addCable(hosts_[0], hosts_[1], "eth1", "10.1.0");
#ifdef WIGWAG_CERTIFICATES
    if (GetParam()) {
      job_.variables = {{"WIGWAG_TLS_CERTIFICATE", WIGWAG_CERTIFICATES "rank.pem"},
                        {"WIGWAG_TLS_AUTHORITY", WIGWAG_CERTIFICATES "authority.crt"}};
    }
#endif
  }

  // Has both hosts treat what arrives by an nftables rule.
  void filter(const std::string& rule, const char* table = "cut") const {
    for (const Host& host : hosts_) host.filter(rule, table);
  }

  void unfilter() const {
    for (const Host& host : hosts_) host.unfilter();
  }

  // The same, for the connections that are there now.
  void filterOpenConnections(const std::string& action) const {
    const std::string ports = hosts_[0].run(
        "ss -Htn state established | awk '{ n = split($3, a, \":\"); m = split($4, b, \":\"); "
        "printf \"%s . %s, %s . %s, \", a[n], b[m], b[m], a[n] }'");
    filter(fmt::format("tcp sport . tcp dport {{ {} }} {}", ports, action));
  }

  // Returns once rank 0 has given its connections up.
  void awaitRedial() const {
    waitUntil([&] { return !hosts_[0].run("ss -Htn state syn-sent").empty(); });
  }

  long bytesSentOn(const char* name) const {
    return std::stol(hosts_[0].run(fmt::format("awk '/{}:/ {{print $10}}' /proc/net/dev", name)));
  }

  // Rank 0 runs `fault` between checked calls. Returns what the two ranks printed.
  std::string runThrough(const std::function<void()>& fault) {
    job_.afterwards = [&](Communicator& world) {
      for (int call = 0; call < 8; ++call) checkAllreduce(world, kLarge);
      if (world.rank() == 0) fault();
      for (int call = 0; call < 8; ++call) checkAllreduce(world, kLarge);
    };
    const std::vector<std::string> outputs = run(job_);
    EXPECT_THAT(outputs, Each(AllOf(HasSubstr("ok"), Not(HasSubstr("died")))));
    return outputs[0] + outputs[1];
  }

  std::vector<Host> hosts_;
  Job job_;
};

INSTANTIATE_TEST_SUITE_P(Tcp, Outages, testing::Values(false));
#ifdef WIGWAG_CERTIFICATES
INSTANTIATE_TEST_SUITE_P(Tls, Outages, testing::Values(true));
#endif

TEST_P(Outages, ResetConnectionsAreMadeAgain) {
  EXPECT_THAT(
      runThrough([&] { filterOpenConnections(kReset); }),
      ContainsRegex("broke, and was made again in .* on eth. .10\\...0\\.. to 10\\...0\\..."));
}

// The link is back before the control connection, which carries each side's report of the break.
TEST_P(Outages, ABreakThatBothSidesFindIsOneWarning) {
  const Shared<std::atomic<int>> step;
  job_.afterwards = [&](Communicator& world) {
    if (world.rank() == 0) {
      filter("tcp flags syn drop", "dials");  // so that both suspend the same link
      filterOpenConnections("drop");
      ++*step;
    }
    waitUntil([&] { return *step > 0; });
    dynamic_cast<detail::resume::ResumableLink&>(*peerOf(world).link()).suspend("the test says so");
    if (++*step == 3) {
      for (const Host& host : hosts_) host.run("nft delete table ip dials");
    }
    checkAllreduce(world);
    world = world.shrink();  // its votes arrive behind those reports
  };
  const std::vector<std::string> outputs = run(job_);
  EXPECT_THAT(outputs, Each(EndsWith("ok")));
  const std::string both = outputs[0] + outputs[1];
  for (const char* warning : {"the link between", "the control connection between"}) {
    EXPECT_THAT(both, HasSubstr(warning));
    EXPECT_EQ(both.find(warning), both.rfind(warning)) << both;
  }
}

TEST_P(Outages, ConnectionsThatDropEverythingAreMadeAgain) {
  EXPECT_THAT(runThrough([&] { filterOpenConnections("drop"); }),
              HasSubstr("nothing is acknowledged on eth"));
}

TEST_P(Outages, ConnectionsThatDropEverythingAreMadeAgainUnderGvisor) {
  job_.wrapper = [](const auto& rest) {
    isLikeGvisor = true;
    rest();
  };
  EXPECT_THAT(runThrough([&] { filterOpenConnections("drop"); }),
              HasSubstr("nothing is acknowledged on eth"));
}

// In packets of every kind, with TCP's own checksum mended, as a faulty switch does.
TEST_P(Outages, FlippedBitsReachNoResult) {
  EXPECT_THAT(runThrough([&] {
                filter(
                    "ip protocol tcp ip length > 70 numgen inc mod 40 == 3 "
                    "@th,368,16 set @th,368,16 ^ 0x1000");
              }),
              HasSubstr(GetParam() ? "TLS" : "checksum"));
}

TEST_P(Outages, ACallWaitsForTheNetworkToComeBack) {
  job_.afterwards = [&](Communicator& world) {
    if (world.rank() == 1) return checkAllreduce(world, kLarge);
    filter("drop");
    const std::jthread repair([&] {
      awaitRedial();
      unfilter();
    });
    checkAllreduce(world, kLarge);
  };
  EXPECT_THAT(run(job_), Each(AllOf(EndsWith("ok"), Not(HasSubstr("died")))));
}

TEST_P(Outages, TrafficLeavesADeadCableAndComesBack) {
  job_.wrapper = [](const auto& rest) {
    useTestClock();
    rest();
  };
  job_.afterwards = [&](Communicator& world) {
    // Rank 0 decides for both.
    const auto callUntil = [&](const std::function<bool()>& isSo) {
      for (std::array isDone{false}; !isDone[0]; world.broadcast(std::span(isDone), 0)) {
        checkAllreduce(world, kLarge);
        isDone[0] = world.rank() == 0 && isSo();
      }
    };
    callUntil([&] { return std::min(bytesSentOn("eth0"), bytesSentOn("eth1")) > 1'000'000; });
    if (world.rank() == 0) hosts_[1].run("ip link set eth0 down");
    for (int call = 0; call < 4; ++call) checkAllreduce(world, kLarge);

    // The stripe that is being dialled there would come back by itself.
    for (int second = 0; second < 25; ++second) {
      advanceClock(1s);
      checkAllreduce(world);
    }
    if (world.rank() == 0) hosts_[1].run("ip link set eth0 up");
    const long before = bytesSentOn("eth0");
    advanceClock(detail::timing::kFailBackInterval);
    callUntil([&] { return bytesSentOn("eth0") > before + 1'000'000; });
  };
  EXPECT_THAT(run(job_), Each(EndsWith("ok")));
}

// The new connection's window is too small for what the old one had taken.
TEST_P(Outages, LoseNoSendOfARankThatExitsOnceItsLinkIsBack) {
  job_.afterwards = [&](Communicator& world) {
    for (int call = 0; call < 8; ++call) checkAllreduce(world, kLarge);
    // Behind unread bytes the sends would stall, and rank 1 would be asked to take them in.
    world.barrier();
    const std::vector<int> sent = patternOf<int>(0, 4000);
    if (world.rank() == 0) {
      for (int message = 0; message < 16; ++message) world.send(std::span(sent), 1);
      filterOpenConnections(kReset);
      waitUntil([&] { return peerOf(world).faultCounts().resentBytes > 200'000; });
      // The socket's queue may run empty in mid-resend. This send completes only behind all of it.
      world.send(std::span(sent).first(1), 1);
      waitUntil(
          [&] { return hosts_[0].run("ss -Htn state established | awk '$2 > 1000'").empty(); });
      _exit(0);
    }
    waitUntil([&] { return peerOf(world).loss().has_value(); });
    for (int message = 0; message < 16; ++message) {
      std::vector<int> got(sent.size());
      world.receive(std::span(got), 0);
      require(got == sent, "a wrong message");
    }
    std::fputs("received; ", stdout);
  };
  EXPECT_THAT(run(job_)[1], ContainsRegex("received; .* died"));
}

TEST_P(Outages, ALinkThatIsBackAndIdleIsNotGivenUp) {
  job_.variables["WIGWAG_LINK_TIMEOUT"] = "0.5";
  job_.afterwards = [&](Communicator& world) {
    if (world.rank() == 0) filterOpenConnections(kReset);
    require(!waitUntil([&] { return peerOf(world).loss().has_value(); }, deadlineAfter(4s)),
            "it was given up");
  };
  EXPECT_THAT(run(job_), Each(EndsWith("ok")));
}

TEST_P(Outages, ARankThatLeavesMeanwhileStillSaysGoodbye) {
  job_.afterwards = [&](Communicator& world) {
    if (world.rank() == 0) {
      filter("drop");
      {
        const Communicator ended = std::move(world);
      }
      _exit(0);
    }
    // This host is the last to get its rule, which would stay if it came after the repair.
    waitUntil([&] { return hosts_[1].run("nft list ruleset").find("drop") != std::string::npos; });
    // The goodbye's usual time has passed by then.
    awaitRedial();
    unfilter();
    waitUntil([&] { return peerOf(world).loss().has_value(); });
    require(peerOf(world).loss().value().kind == detail::mesh::Loss::Kind::kClosed, "no goodbye");
    _exit(0);
  };
  job_.variables["WIGWAG_LINK_TIMEOUT"] = "20";
  EXPECT_THAT(run(job_), Each(AllOf(Not(HasSubstr("goodbye")), Not(HasSubstr("status")))));
}

// Every connection is reset and every dial refused, which proves no death.
TEST_P(Outages, APartitionLeavesOneJob) {
  job_.variables["WIGWAG_LINK_TIMEOUT"] = "0.5";
  job_.afterwards = [&](Communicator& world) {
    if (world.rank() == 0) filter(fmt::format("ip protocol tcp {}", kReset));
    try {
      for (;;) checkAllreduce(world);
    } catch (const PeerError& error) {
      std::printf("%s\n", error.what());
    }
    world = world.shrink();
    std::printf("size %d ", world.size());
  };
  const auto namesTheLink =
      AllOf(HasSubstr("WIGWAG_LINK_TIMEOUT"), HasSubstr("tried 10."), Not(HasSubstr("died")));
  EXPECT_THAT(run(job_), ElementsAre(AllOf(namesTheLink, EndsWith("size 1 ok")),
                                     AllOf(namesTheLink, HasSubstr("minority"))));
}

// The end of the idle connection gets through where the vote does not.
TEST_P(Outages, ADeathIsWitnessedOnlyWithAllVotesOfTheDeadRank) {
  for (const bool isVoteLost : {false, true}) {
    job_.afterwards = [&](Communicator& world) {
      if (world.rank() == 1) {
        const auto loss = [&] { return peerOf(world).loss(); };
        waitUntil([&] { return loss().has_value(); });
        std::printf("died %d witnessed %d\n", provesGone(loss().value()),
                    loss().value().isWitnessed);
        std::fflush(stdout);
        _exit(0);
      }
      if (isVoteLost) filter("ip length > 1000 drop");
      peerOf(world).sendVote(std::string(1000, 'x'));
      raise(SIGKILL);
    };
    EXPECT_THAT(run(job_)[1], HasSubstr(fmt::format("died 1 witnessed {:d}", !isVoteLost)));
  }
}

// Its control connection has unread bytes, and so ends with a reset.
TEST_P(Outages, AKilledRankIsProvedDeadSoThatTheHigherOneCanGoOn) {
  for (const bool isBehindFirewall : {false, true}) {
    job_.afterwards = [&](Communicator& world) {
      std::array pid{getpid()};
      world.broadcast(std::span(pid), 0);
      if (world.rank() == 0) raise(SIGSTOP);
      while (hosts_[0].run(fmt::format("grep -c stopped /proc/{}/status || :", pid[0])) != "1\n" ||
             hosts_[0].run("ss -Htn state established | awk '$1 > 0'").empty()) {
      }
      if (isBehindFirewall) filter("tcp flags syn drop");
      kill(pid[0], SIGKILL);
      try {
        world.barrier();
      } catch (const PeerError& error) {
        std::printf("%s\n", error.what());
      }
      world = world.shrink();
    };
    EXPECT_THAT(run(job_)[1], testing::MatchesRegex(".*rank 0 .* died\nok"));
  }
}

}  // namespace
}  // namespace wigwag::test
