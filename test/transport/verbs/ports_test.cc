// The choice of ports and addresses, from tables as real hosts have them.

#include "transport/verbs/ports.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>

namespace wigwag::detail::verbs {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Gid gid(int index, const std::string& address, Gid::Kind kind = Gid::Kind::kRoceV2) {
  Gid made{{}, kind, static_cast<std::uint8_t>(index)};
  const std::string text = address.find(':') == std::string::npos ? "::ffff:" + address : address;
  EXPECT_EQ(inet_pton(AF_INET6, text.c_str(), made.bytes.data()), 1);
  return made;
}

Port port(std::string device, std::vector<Gid> gids, std::uint32_t megabits = 100'000) {
  return {std::move(device), 1, {}, 0, false, 4096, 1U << 30, megabits, std::move(gids)};
}

// Also checks that the other side, which sees them through the wire, gets the same pairs.
std::vector<PortPair> routesBetween(std::vector<Port> own, std::vector<Port> other) {
  own = selectPorts(own, "");
  other = selectPorts(other, "");
  for (Port& sent : other) {
    WireWriter writer;
    sent.write(writer);
    WireReader reader(writer.bytes());
    sent = Port::read(reader);
  }
  const std::vector<PortPair> there = pairPorts(own, other, true);
  const std::vector<PortPair> back = pairPorts(other, own, false);
  EXPECT_EQ(there.size(), back.size());
  for (std::size_t at = 0; at < there.size(); ++at) {
    EXPECT_EQ(describe(there[at].source), describe(back.at(at).destination));
    EXPECT_EQ(describe(there[at].destination), describe(back.at(at).source));
  }
  return there;
}

std::vector<std::string> pairsBetween(std::vector<Port> own, std::vector<Port> other) {
  std::vector<std::string> pairs;
  for (const PortPair& route : routesBetween(std::move(own), std::move(other))) {
    pairs.push_back(describe(route.source) + " to " + describe(route.destination));
  }
  return pairs;
}

TEST(Ports, UseARoutableRoceV2AddressWhateverItsIndex) {
  const auto table = [](int index, const std::string& address) {
    return std::vector{gid(0, "fe80::1", Gid::Kind::kRoceV1),
                       gid(1, "fe80::1"),
                       gid(2, "169.254.0.1"),
                       gid(3, "::"),
                       gid(index - 1, address, Gid::Kind::kRoceV1),
                       gid(index, address)};
  };
  EXPECT_THAT(pairsBetween({port("a", table(5, "10.0.0.1"))}, {port("a", table(9, "10.9.0.2"))}),
              ElementsAre("RoCE v2 10.0.0.1 (GID 5) to RoCE v2 10.9.0.2 (GID 9)"));
}

TEST(Ports, UseAFamilyThatBothHaveHoweverManyAddressesComeBeforeIt) {
  std::vector<Gid> many;
  for (int index = 0; index < 30; ++index) many.push_back(gid(index, "10.0.0.1"));
  many.push_back(gid(30, "fd00::1"));
  EXPECT_THAT(pairsBetween({port("a", many)}, {port("a", {gid(0, "fe80::2"), gid(1, "fd00::2")})}),
              ElementsAre("RoCE v2 fd00::1 (GID 30) to RoCE v2 fd00::2 (GID 1)"));
  EXPECT_THAT(pairsBetween({port("a", many)}, {port("a", {gid(0, "fe80::2", Gid::Kind{})})}),
              testing::IsEmpty());
}

TEST(Ports, ArePairedByNetworkAndOtherwiseInTheOrderOfTheirNames) {
  const auto two = [](const char* first, const char* second) {
    return std::vector{port("mlx5_10", {gid(3, second)}), port("mlx5_2", {gid(3, first)})};
  };
  EXPECT_THAT(pairsBetween(two("10.0.0.1", "10.0.1.1"), two("10.0.1.2", "10.0.0.2")),
              ElementsAre(HasSubstr("10.0.0.1 (GID 3) to RoCE v2 10.0.0.2"),
                          HasSubstr("10.0.1.1 (GID 3) to RoCE v2 10.0.1.2")));
  EXPECT_THAT(pairsBetween(two("10.0.0.1", "10.0.0.2"), two("10.0.0.3", "10.0.0.4")),
              ElementsAre(HasSubstr("10.0.0.1 (GID 3) to RoCE v2 10.0.0.3"),
                          HasSubstr("10.0.0.2 (GID 3) to RoCE v2 10.0.0.4")));
}

TEST(Ports, AgreeOnTheLesserLimitsAndRouteInfiniBandOnlyWhereTheyMust) {
  const Port own = port("a", {gid(0, "fe80::1", Gid::Kind::kInfiniBand)});
  Port other = port("a", {gid(0, "fe80::2", Gid::Kind::kInfiniBand)}, 25'000);
  other.lid = 17;
  other.mtu = 1024;
  other.largestMessage = 8 << 20;
  const PortPair route = routesBetween({own}, {other}).at(0);
  EXPECT_EQ(std::tie(route.lid, route.mtu, route.largestMessage, route.megabits, route.isGlobal),
            std::tuple(17, 1024, 8 << 20, 25'000, false));
  other.needsGlobalRoute = true;
  EXPECT_TRUE(routesBetween({own}, {other}).at(0).isGlobal);
  EXPECT_TRUE(routesBetween({own}, {port("a", {gid(0, "fec0::2", Gid::Kind::kInfiniBand)})})
                  .at(0)
                  .isGlobal);
}

TEST(Ports, ReachAnotherInfiniBandSubnetByTheFloatingLid) {
  const auto pathTo = [](const std::string& prefix) {
    const auto routable = [](const std::string& prefix, const char* host) {
      Port made = port("a", {gid(0, std::string("fe80::") + host, Gid::Kind::kInfiniBand),
                             gid(1, prefix + "::" + host, Gid::Kind::kInfiniBand)});
      made.lid = 17;
      return made;
    };
    const PortPair route =
        routesBetween({routable("fec0:0:a01:1", "1")}, {routable(prefix, "2")}).at(0);
    return std::tuple<int, bool, int>(route.lid, route.isGlobal, route.source.index);
  };
  EXPECT_EQ(pathTo("fec0:0:b02:2"), std::tuple(0xb02, true, 1));
  EXPECT_EQ(pathTo("fec0:0:b02:1"), std::tuple(17, false, 1));
  EXPECT_EQ(pathTo("fd12:3456:b02:2"), std::tuple(17, false, 0));
}

TEST(Ports, AreLeftOutWithAReason) {
  std::vector<Port> ports = {port("slow", {gid(0, "10.0.0.1")}, 1000),
                             port("bare", {gid(0, "::")})};
  for (int at = 0; at < 8; ++at) ports.push_back(port("f" + std::to_string(at), ports[0].gids));
  const auto problems = [&](std::string_view names) {
    std::map<std::string, std::string> found;
    for (const Port& selected : selectPorts(ports, names))
      found[selected.device] = selected.problem;
    return found;
  };
  EXPECT_EQ(problems("")["bare"], "it has no address");
  EXPECT_EQ(problems("")["slow"], "8 ports are in use already");
  EXPECT_EQ(problems("f1, slow:1")["slow"], "");
  EXPECT_EQ(problems("f1, slow:1")["f0"], "it is not in WIGWAG_RDMA_DEVICES");
  EXPECT_THAT(
      [&] { problems("f1,slow:2"); },
      ThrowsMessage<ArgumentError>(HasSubstr("names slow:2, but this host has only slow:1")));
}

TEST(Ports, RefuseAMalformedAddress) {
  Port odd = port("a", {gid(0, "10.0.0.1")});
  odd.largestMessage = 0;
  WireWriter writer;
  odd.write(writer);
  WireReader reader(writer.bytes());
  EXPECT_THROW(Port::read(reader), Error);
}

}  // namespace
}  // namespace wigwag::detail::verbs
