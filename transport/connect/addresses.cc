#include "transport/connect/addresses.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "core/os/file_descriptor.h"
#include "core/os/socket.h"
#include "core/text.h"

namespace wigwag::detail::connect {
namespace {

constexpr std::size_t kMaxInterfaceAddresses = 16;
constexpr std::size_t kMaxAdvertisedAddresses = 4;
constexpr long kMostMegabitsOfOneConnection = 10'000;
constexpr long kMegabitsOfVirtualPorts = 10'000;

// A name, or the start of one with a * after it. Case does not count.
bool matches(std::string_view pattern, const std::string& name) {
  const bool isPrefix = pattern.ends_with('*');
  if (isPrefix) pattern.remove_suffix(1);
  return (isPrefix || name.size() == pattern.size()) &&
         strncasecmp(name.c_str(), pattern.data(), pattern.size()) == 0;
}

// A link-local IPv6 address needs an interface, whose name the other host does not know.
bool isOfNoUseOutside(const os::SocketAddress& address) {
  if (address.family() == AF_UNSPEC || address.isLoopback()) return true;
  if (address.family() != AF_INET6) return false;
  sockaddr_in6 v6{};
  std::memcpy(&v6, address.data(), sizeof v6);
  return IN6_IS_ADDR_LINKLOCAL(&v6.sin6_addr);
}

// A wrong guess costs only speed.
bool looksInternal(std::string_view name) {
  constexpr std::array<std::string_view, 9> kPrefixes{"docker", "br-", "virbr", "cni",    "podman",
                                                      "lxc",    "lxd", "kube-", "flannel"};
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

// False if the driver does not answer.
template <class Query>
bool askDriver(const os::FileDescriptor& anySocket, std::string_view name, Query& query) {
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&query);
  return ioctl(anySocket.get(), SIOCETHTOOL, &request) == 0;
}

// 0 if it is unknown. The drivers veth, tun and netkit have no wire, and report a constant whatever
// carries their packets. A bridge reports the speed of its fastest port, which may be that
// constant.
long megabitsOf(const os::FileDescriptor& anySocket, std::string_view name) {
  ethtool_cmd settings{};
  settings.cmd = ETHTOOL_GSET;
  if (!askDriver(anySocket, name, settings)) return 0;
  const long megabits = std::max(static_cast<int>(ethtool_cmd_speed(&settings)), 0);

  ethtool_drvinfo info{};
  info.cmd = ETHTOOL_GDRVINFO;
  const std::string_view driver = askDriver(anySocket, name, info) ? info.driver : "";
  const bool isInvented = driver == "veth" || driver == "tun" || driver == "netkit" ||
                          (driver == "bridge" && megabits == kMegabitsOfVirtualPorts);
  return isInvented ? 0 : megabits;
}

// One address of an interface that is up.
struct Interface {
  std::string name;
  os::SocketAddress address;
  bool isUnlikely = false;  // to lead to another host
  long megabits = 0;
};

std::vector<Interface> listInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) os::throwSystemError("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);

  const auto anySocket =
      os::FileDescriptor::tryOpen([] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const os::SocketAddress address(*entry->ifa_addr);
    if (isOfNoUseOutside(address)) continue;
    const bool isUnlikely = looksInternal(entry->ifa_name) ||
                            (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING;
    interfaces.push_back(
        {entry->ifa_name, address, isUnlikely, megabitsOf(anySocket, entry->ifa_name)});
  }
  return interfaces;
}

// One with no name if none has the address.
Interface interfaceWith(const std::vector<Interface>& interfaces,
                        const os::SocketAddress& address) {
  const auto found = std::ranges::find(interfaces, address.withPort(0), &Interface::address);
  return found != interfaces.end() ? *found : Interface{};
}

bool canShareTheLoad(const Interface& first, const Interface& other) {
  return other.name == first.name || (!other.isUnlikely && 2 * other.megabits >= first.megabits);
}

// The address of this host from which it would dial `target`. Nothing is sent.
os::SocketAddress sourceFor(const os::SocketAddress& target) {
  const os::FileDescriptor socket = os::startConnect(target, SOCK_DGRAM);
  return socket ? os::localAddress(socket) : os::SocketAddress();
}

bool isOwn(const Endpoint& self, const os::SocketAddress& address) {
  return std::ranges::any_of(self.addresses, [&](const os::SocketAddress& own) {
    return own.withPort(0) == address.withPort(0);
  });
}

}  // namespace

std::string mainAddress() try {
  const std::vector<Interface> interfaces = listInterfaces();
  const auto real = std::ranges::find(interfaces, false, &Interface::isUnlikely);
  return real != interfaces.end() ? real->address.host() : std::string();
} catch (const ResourceError&) {
  throw;
} catch (const Error&) {
  return {};  // a sandbox that hides its interfaces can still hold a job
}

std::vector<os::SocketAddress> interfaceAddresses(std::string_view names) {
  const bool excludes = trimSpaces(names).starts_with('^');
  const std::vector<std::string_view> patterns =
      splitAtCommas(trimSpaces(names).substr(excludes ? 1 : 0));
  // By the place in the list, and then by speed.
  std::multimap<std::pair<long, long>, os::SocketAddress> ranked;
  std::string seen;
  for (const Interface& interface : listInterfaces()) {
    seen += fmt::format("{}{} ({})", seen.empty() ? "" : ", ", interface.name,
                        interface.address.host());
    const auto named = std::ranges::find_if(
        patterns, [&](std::string_view pattern) { return matches(pattern, interface.name); });
    if (!patterns.empty() && (named != patterns.end()) == excludes) continue;
    ranked.emplace(
        std::pair(named - patterns.begin(), interface.isUnlikely ? 1 : -interface.megabits),
        interface.address);
  }
  if (ranked.empty() && !patterns.empty()) {
    throw SetupError(fmt::format(
        "WIGWAG_INTERFACE (or else GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME) asks for '{}', but no "
        "such interface on {} is up with an address that other hosts can dial. It has {}.",
        names, os::hostName(), seen.empty() ? "none" : seen));
  }
  std::vector<os::SocketAddress> addresses;
  for (const auto& [rank, address] : ranked) {
    const bool isNew = std::ranges::find(addresses, address) == addresses.end();
    if (isNew && addresses.size() < kMaxInterfaceAddresses) addresses.push_back(address);
  }
  return addresses;
}

std::vector<os::SocketAddress> advertisedAddresses(const std::string& advertise) {
  if (advertise.empty()) return {};
  std::string host = advertise;
  std::uint16_t port = 0;
  const std::size_t colon = advertise.rfind(':');
  if (colon != std::string::npos && !os::SocketAddress::parse(advertise, 0)) {
    host.resize(colon);
    std::from_chars(&advertise[colon + 1], advertise.data() + advertise.size(), port);
  }
  std::vector<os::SocketAddress> addresses = os::resolve(host, port);
  std::erase_if(addresses, isOfNoUseOutside);
  if (addresses.empty()) {
    throw SetupError(fmt::format(
        "WIGWAG_ADVERTISE is '{}', which has no address that other hosts can dial.", advertise));
  }
  addresses.resize(std::min(addresses.size(), kMaxAdvertisedAddresses));
  return addresses;
}

bool canShareTheLoad(const os::SocketAddress& first, const os::SocketAddress& other) {
  const std::vector<Interface> interfaces = listInterfaces();
  return canShareTheLoad(interfaceWith(interfaces, first), interfaceWith(interfaces, other));
}

bool canOneConnectionFill(const os::SocketAddress& own) {
  const long megabits = interfaceWith(listInterfaces(), own).megabits;
  return megabits > 0 && megabits <= kMostMegabitsOfOneConnection;
}

std::vector<os::SocketAddress> tcpRoutes(const Endpoint& self, const Endpoint& target) {
  const bool isSameNetwork = self.networkKey == target.networkKey;
  std::vector<os::SocketAddress> routes;
  // An address that this host has too, such as docker0's, leads back here unless it is forwarded.
  for (const bool takesOwn : {false, true}) {
    for (const os::SocketAddress& address : target.addresses) {
      if (address.isLoopback() == isSameNetwork && isOwn(self, address) == takesOwn)
        routes.push_back(address);
    }
  }
  return routes;
}

std::vector<os::SocketAddress> parallelRoutes(const Endpoint& self, const Endpoint& target,
                                              const os::SocketAddress& first) {
  const std::vector<Interface> interfaces = listInterfaces();
  std::vector<Interface> used{interfaceWith(interfaces, sourceFor(first))};
  std::vector<os::SocketAddress> routes{first};
  for (const os::SocketAddress& route : tcpRoutes(self, target)) {
    const Interface way = interfaceWith(interfaces, sourceFor(route));
    // This rank's own addresses are those that WIGWAG_INTERFACE lets it use.
    if (isOwn(self, route) || !isOwn(self, way.address) || !canShareTheLoad(used[0], way)) continue;
    if (std::ranges::find(used, way.name, &Interface::name) != used.end()) continue;
    used.push_back(way);
    routes.push_back(route);
  }
  return routes;
}

std::vector<os::SocketAddress> controlRoutes(const Endpoint& self, const Endpoint& target) {
  if (self.hostKey == target.hostKey) return {target.unixAddress()};
  return tcpRoutes(self, target);
}

}  // namespace wigwag::detail::connect
