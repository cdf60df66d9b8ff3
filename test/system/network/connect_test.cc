// Whole jobs, started as a launcher would start them, on the networks that users have.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <wigwag/wigwag.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <thread>

#include "communicator/group.h"
#include "test/system/network/job.h"
#include "transport/connect/addresses.h"

namespace wigwag::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::Pair;

void makeTwentyGroups(Communicator& world) {
  std::vector<Communicator> groups;
  for (int index = 0; index < 20; ++index) {
    groups.push_back(world.split(world.rank() % (1 + index % 4), -world.rank()).value());
    checkAllreduce(groups.back());
  }
}

std::string listeners(const Host& host) { return host.run("ss -Hltn | awk '{print $4}'"); }

void keepMountsPrivate() {
  require(unshare(CLONE_NEWNS) == 0, "cannot unshare mounts");
  require(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0, "cannot hide mounts");
}

TEST_F(Lab, ConnectsWithNoDnsWhateverTheHostsAreCalled) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  for (const char* hostsFile : {"127.0.1.1 node\n", ""}) {
    Job job{{{&hosts[0]}, {&hosts[1]}, {&hosts[1]}}};
    job.wrapper = [&](const auto& rest) {
      require(unshare(CLONE_NEWUTS) == 0 && sethostname("node", 4) == 0, "cannot name the host");
      keepMountsPrivate();
      require(mount("none", "/etc", "tmpfs", 0, nullptr) == 0, "cannot cover /etc");
      std::ofstream("/etc/hosts") << hostsFile;
      std::ofstream("/etc/resolv.conf") << "nameserver 10.0.0.53\n";
      rest();
    };
    EXPECT_THAT(run(job), Each("ok"));
  }
  for (const Host& host : hosts) {
    EXPECT_EQ(host.run("awk '/^Udp: [0-9]/ {print $5}' /proc/net/snmp"), "0\n") << "datagrams sent";
  }
}

TEST_F(Lab, ConnectsPastAddressesThatLeadElsewhere) {
  // The second bridge is a network of each host's own, whose packets vanish.
  const auto traps = [](int host) {
    return fmt::format(
        "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0\n"
        "ip link add ens1 up type veth peer name void; ip link set void up\n"
        "ip address add 192.168.0.{}/24 dev ens1",
        host);
  };
  const std::array hosts{addHost({"10.0.0.1/24"}, traps(1)), addHost({"10.0.0.2/24"}, traps(2)),
                         addHost({"10.0.0.3/24"}, traps(3))};
  Job job{{{&hosts[0]}, {&hosts[1]}, {&hosts[2]}}};
  EXPECT_THAT(run(job), Each("ok"));
  // With equal ports, each rank finds itself behind the others' docker0 address.
  job.variables = {{"WIGWAG_PORTS", "50000"}, {"WIGWAG_INTERFACE", "docker0,eth0"}};
  EXPECT_THAT(run(job), Each("ok"));
}

constexpr const char* kNoIpv6 =
    "echo 1 | tee /proc/sys/net/ipv6/conf/all/disable_ipv6 "
    "/proc/sys/net/ipv6/conf/default/disable_ipv6";

TEST_F(Lab, ConnectsOverWhicheverFamiliesAreShared) {
  const Host dual = addHost({"10.0.0.1/24", "fd00::1/64"});
  const Host otherDual = addHost({"10.0.0.2/24", "fd00::2/64"});
  const std::array v4{addHost({"10.0.0.3/24"}, kNoIpv6), addHost({"10.0.0.4/24"}, kNoIpv6)};
  const std::string noIpv4 = "ip address del 127.0.0.1/8 dev lo";
  const std::array v6{addHost({"fd00::5/64"}, noIpv4), addHost({"fd00::6/64"}, noIpv4)};
  const Variables tcp{{"WIGWAG_TRANSPORT", "tcp"}};
  EXPECT_THAT(run({{{&v6[0]}, {&v6[1]}, {&v6[1]}}, "fd00::5", tcp}), Each("ok"));
  EXPECT_THAT(run({{{&v4[0]}, {&v4[1]}, {&v4[1]}}, "10.0.0.3", tcp}), Each("ok"));
  EXPECT_THAT(run({{{&dual}, {&otherDual}, {&v4[0]}}}), Each("ok"));
  EXPECT_THAT(run({{{&dual}, {&otherDual}, {&v6[0]}}, "fd00::1"}), Each("ok"));

  // Given a name, the store listens in both families.
  EXPECT_THAT(
      run({{{&dual, {{"MASTER_ADDR", "node"}}}, {&v4[0]}, {&v6[0], {{"MASTER_ADDR", "fd00::1"}}}}}),
      Each(HasSubstr("No address family in common")));
}

// A host behind a router that masquerades, at 10.0.0.N outside and 192.168.0.2 inside.
class Nat : public Lab {
 protected:
  Host hideBehind(const Host& router) {
    Host hidden;
    router.run(fmt::format(
        "ip link add inside up type veth peer name eth0 netns {}\n"
        "ip address add 192.168.0.1/24 dev inside; echo 1 > /proc/sys/net/ipv4/ip_forward\n"
        "nft 'add table ip nat; add chain ip nat out {{ type nat hook postrouting priority 100; }};"
        "add chain ip nat in {{ type nat hook prerouting priority -100; }};"
        "add rule ip nat out oif eth0 masquerade'",
        hidden.path()));
    hidden.run(
        "ip link set eth0 up; ip address add 192.168.0.2/24 dev eth0\n"
        "ip route add default via 192.168.0.1");
    return hidden;
  }
};

TEST_F(Nat, ARankThatCanOnlyDialOutConnects) {
  const Host open = addHost({"10.0.0.1/24"});
  const Host router = addHost({"10.0.0.2/24"});
  const Host hidden = hideBehind(router);
  EXPECT_THAT(run({{{&open}, {&hidden}}}), Each("ok"));

  // Rank 3 is no neighbour of the hidden rank 10, which waits for a request that is passed on by
  // others.
  Job job{std::vector<Rank>(17, {&open})};
  job.ranks[10].host = &hidden;
  job.afterwards = [](Communicator& world) {
    std::array token{0};
    if (world.rank() == 3) world.send(std::span(token), 10);
    if (world.rank() == 10) world.receive(std::span(token), kAnySource);
  };
  EXPECT_THAT(run(job), Each("ok"));
}

TEST_F(Nat, TwoHiddenRanksConnectThroughAForwardedPort) {
  const Host open = addHost({"10.0.0.1/24"});
  const std::array routers{addHost({"10.0.0.2/24"}), addHost({"10.0.0.3/24"})};
  const std::array hidden{hideBehind(routers[0]), hideBehind(routers[1])};
  routers[0].run(
      "nft 'add rule ip nat in iif eth0 tcp dport 7000 dnat to 192.168.0.2:50000;"
      "add rule ip nat in iif eth0 tcp dport 7001 dnat to 192.168.0.2'");
  for (const Variables& forwarded :
       {Variables{{"WIGWAG_ADVERTISE", "10.0.0.2:7000"}, {"WIGWAG_PORTS", "50000"}},
        Variables{{"WIGWAG_ADVERTISE", "10.0.0.2:7001"}},
        Variables{{"WIGWAG_ADVERTISE", "10.0.0.2"}, {"WIGWAG_PORTS", "7001"}}}) {
    EXPECT_THAT(run({{{&open}, {&hidden[0], forwarded}, {&hidden[1]}}}), Each("ok"));
  }
}

TEST_F(Lab, OnlyASpeedThatACardReportsCounts) {
  const Host host = addHost({"10.0.0.1/24"});
  const Host other;
  addSlowCable(host, other, "card", "10.1.0");
  host.run(
      "ip link add overlay up type bridge; ip address add 10.2.0.1/24 dev overlay\n"
      "ip link add name pod up master overlay type veth peer name inside; ip link set inside up");
  for (const char* name : {"eth0", "overlay"}) host.awaitCarrier(name);
  const std::jthread there([&] {
    host.enter();
    std::vector<std::pair<std::string, bool>> offered;
    for (const auto& address : detail::connect::interfaceAddresses(""))
      offered.emplace_back(address.host(), detail::connect::canOneConnectionFill(address));
    EXPECT_THAT(offered, testing::ElementsAre(Pair("10.1.0.1", true), Pair("10.0.0.1", false),
                                              Pair("10.2.0.1", false)));
  });
}

// On slow links, calls are cut into short slices.
TEST_F(Lab, RanksThatShareSlowLinksAgreeOnTheirSlices) {
  const std::array<Host, 2> hosts;
  addSlowCable(hosts[0], hosts[1], "eth0", "10.0.0");
  Job job{{{&hosts[0]}, {&hosts[0]}, {&hosts[1]}}};
  for (const bool isSlow : {true, false}) {
    // The speed of an address that is not its own is unknown to a rank.
    if (!isSlow) job.ranks[2].variables = {{"WIGWAG_ADVERTISE", "10.0.0.9"}};
    job.afterwards = [&](Communicator& world) {
      require(detail::communicator::Group::of(world).topology().sharesSlowLinks == isSlow,
              "another speed");
      checkAllreduce(world, 1'000'003);
    };
    EXPECT_THAT(run(job), Each("ok"));
  }
}

TEST_F(Lab, TwentyGroupsFitThroughAFirewallWithEightPorts) {
  const std::string wall =
      firewall("add rule inet wall in tcp dport { 29500, 50000-50007 } accept");
  const std::array hosts{addHost({"10.0.0.1/24"}, wall), addHost({"10.0.0.2/24"}, wall)};
  Job job{{{&hosts[0]}, {&hosts[0]}, {&hosts[1]}, {&hosts[1]}}};
  job.variables = {{"WIGWAG_PORTS", "50000-50007"}};
  job.afterwards = makeTwentyGroups;
  EXPECT_THAT(run(job), Each("ok"));
}

TEST_F(Lab, AnUnreachableRankIsNamedWithEachAddressAndWhy) {
  const std::string wall = firewall("add rule inet wall in tcp dport 29500 accept");
  const std::array hosts{addHost({"10.0.0.1/24"}, wall),
                         addHost({"10.0.0.2/24", "10.9.0.2/24"}, wall)};
  Job job{{{&hosts[0], {{"WIGWAG_TIMEOUT", "6"}}}, {&hosts[1]}}};
  job.variables = {{"WIGWAG_PORTS", "50000"}};
  job.wrapper = [](const auto& rest) {
    if (std::string(getenv("RANK")) == "1") alarm(8);  // it would go on trying for longer
    rest();
  };
  EXPECT_THAT(run(job)[0], AllOf(HasSubstr("rank 1"), HasSubstr("10.0.0.2:50000 (timed out)"),
                                 HasSubstr("10.9.0.2:50000 (Network is unreachable)"),
                                 HasSubstr("WIGWAG_PORTS")));
}

TEST_F(Lab, ListensOnlyWhereItMust) {
  const std::array hosts{addHost({"10.0.0.1/24", "fd00::1/64"}),
                         addHost({"10.0.0.2/24"},
                                 "ip link add other up type bridge\n"
                                 "ip address add 10.1.0.2/24 dev other")};
  const auto listenersDuring = [](Job job, const Host& host) {
    job.afterwards = [&](Communicator& world) {
      if (world.rank() == 1) std::fputs(listeners(host).c_str(), stdout);
    };
    return run(job)[1];
  };
  Job oneHost{{{&hosts[0]}, {&hosts[0]}}, "127.0.0.1"};
  const auto onLoopbackOnly = testing::MatchesRegex("((127\\.0\\.0\\.1|\\[::1\\]):[0-9]+\n)*ok");
  EXPECT_THAT(listenersDuring(oneHost, hosts[0]), onLoopbackOnly);
  oneHost.ranks[1].variables = {{"WIGWAG_HOST_ID", "another"}};
  EXPECT_THAT(listenersDuring(oneHost, hosts[0]), AllOf(onLoopbackOnly, HasSubstr("127.0.0.1")));

  Job twoHosts{{{&hosts[0]}, {&hosts[1]}}};
  twoHosts.variables = {{"WIGWAG_INTERFACE", " ib0, ETH0"}, {"WIGWAG_PORTS", "50000-50007"}};
  EXPECT_EQ(listenersDuring(twoHosts, hosts[1]), "10.0.0.2:50000\nok");
  twoHosts.variables = {{"WIGWAG_INTERFACE", "ib0"}};
  EXPECT_THAT(run(twoHosts), Each(AllOf(HasSubstr("WIGWAG_INTERFACE"), HasSubstr("eth0"))));
}

TEST_F(Lab, StaysOffTheNetworksThatGlooOrNcclWasKeptOff) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  addCable(hosts[0], hosts[1], "eth01", "10.1.0");
  addCable(hosts[0], hosts[1], "ib0", "10.2.0");
  Job job{{{&hosts[0]}, {&hosts[1]}, {&hosts[1]}}};
  job.afterwards = [&](Communicator& world) {
    makeTwentyGroups(world);
    if (world.rank() != 1) return;
    const char* const networks =
        "ss -Hltn | awk '{print $4}' | cut -d. -f2 | sort -u | tr -d '\\n'";
    std::fputs(hosts[1].run(networks).c_str(), stdout);
  };
  const auto with = [&](const char* variable, const char* value) {
    job.variables = {{variable, value}};
    return run(job);
  };
  using testing::ElementsAre;
  EXPECT_THAT(with("GLOO_SOCKET_IFNAME", "eth0"), ElementsAre("ok", "0ok", "ok"));
  EXPECT_THAT(with("NCCL_SOCKET_IFNAME", "eth0"), ElementsAre("ok", "01ok", "ok"));
  EXPECT_THAT(with("NCCL_SOCKET_IFNAME", "^eth"), ElementsAre("ok", "2ok", "ok"));
  EXPECT_THAT(with("NCCL_SOCKET_IFNAME", "^=eth0"), ElementsAre("ok", "12ok", "ok"));
  EXPECT_THAT(with("NCCL_SOCKET_IFNAME", "=eth"), Each(HasSubstr("NCCL_SOCKET_IFNAME")));

  // Each host says once that loopback is not enough, and a job on one host says nothing.
  const std::string warning = "wigwag: GLOO_SOCKET_IFNAME names only the loopback[^\n]*\n";
  EXPECT_THAT(with("GLOO_SOCKET_IFNAME", "lo"),
              ElementsAre(testing::MatchesRegex(warning + "ok"),
                          testing::MatchesRegex(warning + "012ok"), "ok"));
  EXPECT_THAT(with("WIGWAG_INTERFACE", "lo"), Each(HasSubstr("no such interface")));
  EXPECT_THAT(run({{{&hosts[0]}, {&hosts[0]}}, "10.0.0.1", {{"GLOO_SOCKET_IFNAME", "lo"}}}),
              Each("ok"));
}

void forbidReadingOtherProcesses() {
  std::array<sock_filter, 5> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  require(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0, "cannot filter system calls");
}

// Every rank is process 1 of its own container.
void inContainer(const std::function<void()>& rest) {
  keepMountsPrivate();
  require(mount("none", "/dev/shm", "tmpfs", 0, "size=1m") == 0, "cannot shrink /dev/shm");
  forbidReadingOtherProcesses();
  require(unshare(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS) == 0, "cannot make a container");
  std::fputs(Process(rest).finish().c_str(), stdout);
}

TEST_F(Lab, ContainersShareMemoryIfTheyShareANetwork) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  Job job{{{&hosts[0]}, {&hosts[1]}, {&hosts[1]}}};
  job.wrapper = inContainer;
  job.afterwards = [](Communicator& world) {
    std::vector<int> large(4 << 20, world.rank());
    world.allreduce(std::span(large));
    require(large == std::vector<int>(large.size(), 3), "a wrong sum");
  };
  EXPECT_THAT(run(job), Each("ok"));
  job.variables = {{"WIGWAG_TRANSPORT", "shm"}};
  EXPECT_THAT(run(job), Each(HasSubstr("shares no memory")));
  job.ranks[1].host = job.ranks[2].host = &hosts[0];
  EXPECT_THAT(run(job), Each("ok"));
}

TEST_F(Lab, AfterAPartitionOnlyTheMajorityGoesOn) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"}),
                         addHost({"10.0.0.3/24"})};
  Job job{{{&hosts[0]}, {&hosts[0]}, {&hosts[1]}, {&hosts[1]}, {&hosts[2]}}};
  job.variables = {{"WIGWAG_TIMEOUT", "1800"}, {"WIGWAG_LINK_TIMEOUT", "1"}};
  job.afterwards = [this](Communicator& world) {
    const auto start = std::chrono::steady_clock::now();
    try {
      world.barrier();
      if (world.rank() == 4) theSwitch().run("ip link set port0 nomaster");
      for (;;) checkAllreduce(world, 100'000);
    } catch (const PeerError&) {
      require(std::chrono::steady_clock::now() - start < std::chrono::seconds(30), "noticed late");
    }
    world = world.shrink();
    require(world.size() == 3, "the wrong survivors");
    checkAllreduce(world);
  };
  const auto inMinority = HasSubstr("minority");
  EXPECT_THAT(run(job), testing::ElementsAre(inMinority, inMinority, "ok", "ok", "ok"));
}

TEST_F(Lab, ATimeoutTellsACutLinkFromAFrozenRank) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  Job job{{{&hosts[0]}, {&hosts[0]}, {&hosts[1]}}};
  job.afterwards = [this](Communicator& world) {
    // Rank 2 cuts its cable only when it has all that the others send.
    std::array token{0};
    if (world.rank() != 2) world.send(std::span(token), 2);
    if (world.rank() == 2) {
      for (const int other : {0, 1}) world.receive(std::span(token), other);
      theSwitch().run("ip link set port1 nomaster");
      _exit(0);
    }
    // So that the timeout begins after the cut.
    while (theSwitch().run("ip link show port1").find("master") != std::string::npos) {
    }
    world.setTimeout(std::chrono::seconds(1));
    checkAllreduce(world);
  };
  const auto blamesTheLink =
      AllOf(HasSubstr("Options::timeout"), HasSubstr("rank 2 ("), HasSubstr("is unreachable"));
  EXPECT_THAT(run(job), testing::ElementsAre(blamesTheLink, blamesTheLink, ""));
}

TEST_F(Lab, ManyRanksAndGroupsFitTheUsualLimitOnDescriptors) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "128 processes are too many under a sanitizer";
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  Job job;
  for (std::size_t rank = 0; rank < 128; ++rank) job.ranks.push_back({&hosts[rank / 64]});
  job.wrapper = [](const auto& rest) {
    limitDescriptors(1024);
    rest();
  };
  job.afterwards = makeTwentyGroups;
  EXPECT_THAT(run(job), Each("ok"));
}

}  // namespace
}  // namespace wigwag::test
