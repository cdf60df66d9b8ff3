#include "transport/verbs/ports.h"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>
#include <sstream>
#include <tuple>
#include <utility>

namespace wigwag::detail::verbs {
namespace {

constexpr std::size_t kMaxGids = 8;
constexpr std::size_t kIpv4Offset = 12;

// Only addresses of one family reach each other. The better ones come later.
enum class Family : std::uint8_t {
  kRoceV1,  // no router passes these three
  kLinkLocalIpv4,
  kLinkLocalIpv6,
  kIpv6,
  kIpv4,
  kInfiniBand,
};

bool isIpv4(const Gid& gid) {
  constexpr std::array<std::uint8_t, kIpv4Offset> kMapped = {0, 0, 0, 0, 0,    0,
                                                             0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kMapped.begin(), kMapped.end(), gid.bytes.begin());
}

Family familyOf(const Gid& gid) {
  if (gid.kind == Gid::Kind::kInfiniBand) return Family::kInfiniBand;
  if (gid.kind == Gid::Kind::kRoceV1) return Family::kRoceV1;
  const auto& bytes = gid.bytes;
  if (isIpv4(gid)) {
    return bytes[12] == 169 && bytes[13] == 254 ? Family::kLinkLocalIpv4 : Family::kIpv4;
  }
  return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80 ? Family::kLinkLocalIpv6 : Family::kIpv6;
}

// The part that usually names the network: a /24 or a /64. Hosts' own numbers must not decide.
std::size_t networkBytesOf(const Gid& gid) { return isIpv4(gid) ? kIpv4Offset + 3 : 8; }

std::size_t nearness(const Gid& one, const Gid& other) {
  const auto shared = static_cast<std::size_t>(std::ranges::mismatch(one.bytes, other.bytes).in1 -
                                               one.bytes.begin());
  return shared == one.bytes.size() ? shared : std::min(shared, networkBytesOf(one));
}

// Where InfiniBand subnets are joined by routers, a port has a GID that begins with 10 fixed bits,
// 22 zeros, the floating LID (FLID) by which other subnets reach it, and 16 bits that name its
// subnet. 0 for any other address.
std::uint16_t flidOf(const Gid& gid) {
  const auto& bytes = gid.bytes;
  if (gid.kind != Gid::Kind::kInfiniBand || ((bytes[1] & 0x3f) | bytes[2] | bytes[3]) != 0)
    return 0;
  return static_cast<std::uint16_t>(bytes[4] << 8 | bytes[5]);
}

bool haveFlids(const Gid& one, const Gid& other) { return flidOf(one) != 0 && flidOf(other) != 0; }

bool areInOneSubnet(const Gid& one, const Gid& other) {
  if (!haveFlids(one, other)) return nearness(one, other) >= networkBytesOf(one);
  return one.bytes[6] == other.bytes[6] && one.bytes[7] == other.bytes[7];
}

// The best first, but one of each family ahead of any second, since a peer may have only that one.
void keepBestAddresses(std::vector<Gid>& gids) {
  std::erase_if(gids, [](const Gid& gid) { return gid.bytes == decltype(gid.bytes){}; });
  // A container with an address of its own must not send from its host's, or another container's.
  std::erase_if(gids, [all = gids](const Gid& gid) {
    return !gid.isInThisNamespace && std::ranges::any_of(all, [&](const Gid& other) {
      return other.isInThisNamespace && familyOf(other) == familyOf(gid);
    });
  });
  std::ranges::sort(gids, std::greater(),
                    [](const Gid& gid) { return std::pair(familyOf(gid), -gid.index); });
  for (std::size_t at = gids.size(); at-- > 1 && gids.size() > kMaxGids;) {
    if (familyOf(gids[at]) == familyOf(gids[at - 1])) {
      gids.erase(gids.begin() + static_cast<std::ptrdiff_t>(at));
    }
  }
}

void keepNamedPorts(std::vector<Port>& ports, std::string_view names) {
  std::string list(names);
  std::ranges::replace(list, ',', ' ');
  std::vector<std::string> wanted;
  std::istringstream words(list);
  for (std::string word; words >> word;) wanted.push_back(word);

  const auto matches = [](const Port& port, const std::string& name) {
    return name == port.device || name == port.name();
  };
  for (const std::string& name : wanted) {
    if (std::ranges::any_of(ports, [&](const Port& port) { return matches(port, name); })) continue;
    std::string known;
    for (const Port& port : ports) known += (known.empty() ? "" : ", ") + port.name();
    throw ArgumentError(fmt::format("WIGWAG_RDMA_DEVICES names {}, but this host has {}", name,
                                    known.empty() ? "no RDMA device" : "only " + known));
  }
  if (wanted.empty()) return;
  for (Port& port : ports) {
    port.isFar = false;  // the user has chosen
    if (std::ranges::any_of(wanted, std::bind_front(matches, port))) continue;
    port.problem = "it is not in WIGWAG_RDMA_DEVICES";
  }
}

PortPair pairOf(const Port& own, const Gid& source, const Port& other, const Gid& destination) {
  PortPair ports;
  ports.source = source;
  ports.destination = destination;
  const bool isRouted = !areInOneSubnet(source, destination);
  ports.sourceLid = own.lid;
  ports.lid = isRouted && haveFlids(source, destination) ? flidOf(destination) : other.lid;
  ports.isGlobal = source.kind != Gid::Kind::kInfiniBand || own.needsGlobalRoute ||
                   other.needsGlobalRoute || isRouted;
  ports.mtu = std::min(own.mtu, other.mtu);
  ports.largestMessage = std::min(own.largestMessage, other.largestMessage);
  ports.megabits = std::min(own.megabits, other.megabits);
  ports.farEnds = int{own.isFar} + int{other.isFar};
  return ports;
}

}  // namespace

std::string Port::name() const { return fmt::format("{}:{}", device, number); }

void Port::write(WireWriter& writer) const {
  writer.putString(device).put(number).put(lid).put(static_cast<std::uint8_t>(needsGlobalRoute));
  writer.put(static_cast<std::uint8_t>(isFar));
  writer.put(mtu).put(largestMessage).put(megabits).put(static_cast<std::uint8_t>(gids.size()));
  for (const Gid& gid : gids) writer.put(gid);
}

Port Port::read(WireReader& reader) {
  Port port;
  port.device = reader.getString();
  port.number = reader.get<std::uint8_t>();
  port.lid = reader.get<std::uint16_t>();
  port.needsGlobalRoute = reader.get<std::uint8_t>() != 0;
  port.isFar = reader.get<std::uint8_t>() != 0;
  port.mtu = reader.get<std::uint32_t>();
  port.largestMessage = reader.get<std::uint32_t>();
  port.megabits = reader.get<std::uint32_t>();
  const std::size_t count = reader.get<std::uint8_t>();
  if (count > kMaxGids || port.mtu < kLeastMtu || port.mtu > 4096 ||
      !std::has_single_bit(port.mtu) || port.largestMessage < port.mtu) {
    throw Error("another rank's RDMA address is malformed");
  }
  while (port.gids.size() < count) port.gids.push_back(reader.get<Gid>());
  return port;
}

std::vector<Port> selectPorts(std::vector<Port> ports, std::string_view names) {
  keepNamedPorts(ports, names);
  // The order of devices is the order of their discovery, which may differ between like hosts.
  std::ranges::sort(ports, {}, [](const Port& port) {
    return std::tuple(~port.megabits, port.device.size(), port.device, port.number);
  });
  std::size_t usable = 0;
  for (Port& port : ports) {
    keepBestAddresses(port.gids);
    if (port.problem.empty() && port.gids.empty()) port.problem = "it has no address";
    if (port.problem.empty() && ++usable > kMaxRails) {
      port.problem = fmt::format("{} ports are in use already", kMaxRails);
    }
  }
  return ports;
}

std::vector<PortPair> pairPorts(std::span<const Port> own, std::span<const Port> other,
                                bool isFirst) {
  std::vector<PortPair> candidates;
  for (std::size_t local = 0; local < own.size(); ++local) {
    for (std::size_t remote = 0; remote < other.size(); ++remote) {
      for (const Gid& source : own[local].gids) {
        for (const Gid& destination : other[remote].gids) {
          if (familyOf(source) != familyOf(destination)) continue;
          candidates.push_back(pairOf(own[local], source, other[remote], destination));
          candidates.back().local = local;
          candidates.back().remote = remote;
        }
      }
    }
  }
  std::ranges::sort(candidates, {}, [&](const PortPair& ports) {
    const std::pair here(ports.local, ports.source.index);
    const std::pair there(ports.remote, ports.destination.index);
    return std::tuple(
        -static_cast<int>(familyOf(ports.source)), !haveFlids(ports.source, ports.destination),
        ~nearness(ports.source, ports.destination), isFirst ? here : there, isFirst ? there : here);
  });

  std::vector<PortPair> pairs;
  for (const PortPair& candidate : candidates) {
    const auto sharesAPort = [&](const PortPair& ports) {
      return ports.local == candidate.local || ports.remote == candidate.remote;
    };
    if (std::ranges::none_of(pairs, sharesAPort)) pairs.push_back(candidate);
  }
  return pairs;
}

std::vector<PortPair> takeBestPairs(std::vector<PortPair>& pairs) {
  const auto merit = [](const PortPair& ports) {
    return std::pair(ports.megabits, -ports.farEnds);
  };
  const auto best = merit(std::ranges::max(pairs, {}, merit));
  const auto isBest = [&](const PortPair& ports) { return merit(ports) == best; };
  std::vector<PortPair> taken;
  std::ranges::copy_if(pairs, std::back_inserter(taken), isBest);
  std::erase_if(pairs, isBest);
  return taken;
}

std::string describe(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(isIpv4(gid) ? AF_INET : AF_INET6, &gid.bytes[isIpv4(gid) ? kIpv4Offset : 0],
            text.data(), text.size());
  const char* kind = gid.kind == Gid::Kind::kInfiniBand ? "InfiniBand"
                     : gid.kind == Gid::Kind::kRoceV1   ? "RoCE v1"
                                                        : "RoCE v2";
  return fmt::format("{} {} (GID {})", kind, text.data(), gid.index);
}

}  // namespace wigwag::detail::verbs
