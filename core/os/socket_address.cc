#include "core/os/socket_address.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <strings.h>
#include <sys/un.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <memory>

namespace wigwag::detail::os {
namespace {

constexpr std::size_t kAbstractNameOffset = offsetof(sockaddr_un, sun_path) + 1;

template <class T>
T copyAs(const void* address) {
  T typed;
  std::memcpy(&typed, address, sizeof typed);
  return typed;
}

template <class T>
SocketAddress wrap(const T& address) {
  return SocketAddress(reinterpret_cast<const sockaddr&>(address));
}

}  // namespace

SocketAddress::SocketAddress(const sockaddr& address) {
  const auto family = copyAs<sa_family_t>(&address);
  if (family == AF_INET) size_ = sizeof(sockaddr_in);
  if (family == AF_INET6) size_ = sizeof(sockaddr_in6);
  std::memcpy(&storage_, &address, size_);
}

std::optional<SocketAddress> SocketAddress::parse(std::string_view host, std::uint16_t port) {
  if (host.find('\0') != std::string_view::npos) return std::nullopt;
  sockaddr_in v4{};
  v4.sin_family = AF_INET;
  v4.sin_port = htons(port);
  if (inet_pton(AF_INET, std::string(host).c_str(), &v4.sin_addr) == 1) return wrap(v4);

  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  sockaddr_in6 v6{};
  v6.sin6_family = AF_INET6;
  v6.sin6_port = htons(port);
  const std::size_t percent = host.find('%');
  if (inet_pton(AF_INET6, std::string(host.substr(0, percent)).c_str(), &v6.sin6_addr) != 1) {
    return std::nullopt;
  }
  if (percent != std::string_view::npos) {
    v6.sin6_scope_id = if_nametoindex(std::string(host.substr(percent + 1)).c_str());
    if (v6.sin6_scope_id == 0) return std::nullopt;
  }
  return wrap(v6);
}

SocketAddress SocketAddress::loopback(int family, std::uint16_t port) {
  return parse(family == AF_INET ? "127.0.0.1" : "::1", port).value_or(SocketAddress());
}

SocketAddress SocketAddress::any(int family, std::uint16_t port) {
  return parse(family == AF_INET ? "0.0.0.0" : "::", port).value_or(SocketAddress());
}

SocketAddress SocketAddress::abstractUnix(std::string_view name) {
  if (kAbstractNameOffset + name.size() > sizeof(sockaddr_un)) {
    throw ArgumentError(fmt::format("the socket name {} is too long", name));
  }
  SocketAddress address;
  address.storage_.ss_family = AF_UNIX;
  name.copy(reinterpret_cast<char*>(&address.storage_) + kAbstractNameOffset, name.size());
  address.size_ = static_cast<socklen_t>(kAbstractNameOffset + name.size());
  return address;
}

std::uint16_t SocketAddress::port() const {
  if (family() == AF_INET) return ntohs(copyAs<sockaddr_in>(&storage_).sin_port);
  if (family() == AF_INET6) return ntohs(copyAs<sockaddr_in6>(&storage_).sin6_port);
  return 0;
}

SocketAddress SocketAddress::withPort(std::uint16_t port) const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  SocketAddress changed = *this;
  if (family() == AF_INET || family() == AF_INET6) {
    const std::uint16_t onWire = htons(port);
    std::memcpy(reinterpret_cast<char*>(&changed.storage_) + offsetof(sockaddr_in, sin_port),
                &onWire, sizeof onWire);
  }
  return changed;
}

bool SocketAddress::isLoopback() const {
  if (family() == AF_INET) {
    return ntohl(copyAs<sockaddr_in>(&storage_).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  if (family() != AF_INET6) return false;
  const in6_addr address = copyAs<sockaddr_in6>(&storage_).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&address) ||
         (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
}

std::string SocketAddress::host() const {
  char text[NI_MAXHOST] = "";
  if (family() == AF_INET || family() == AF_INET6) {
    getnameinfo(data(), size_, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  }
  return text;
}

std::string SocketAddress::toString() const {
  if (family() == AF_INET) return fmt::format("{}:{}", host(), port());
  if (family() == AF_INET6) return fmt::format("[{}]:{}", host(), port());
  if (family() != AF_UNIX) return "no address";
  const char* name = reinterpret_cast<const char*>(&storage_) + kAbstractNameOffset;
  return fmt::format("@{}", std::string_view(name, size_ - kAbstractNameOffset));
}

bool operator==(const SocketAddress& left, const SocketAddress& right) {
  return left.size_ == right.size_ && std::memcmp(left.data(), right.data(), left.size_) == 0;
}

bool isLocalhost(std::string_view host) {
  return strcasecmp(std::string(host.substr(host.rfind('.') + 1)).c_str(), "localhost") == 0;
}

std::vector<SocketAddress> resolve(const std::string& host, std::uint16_t port) {
  if (const auto number = SocketAddress::parse(host, port)) return {*number};
  if (isLocalhost(host)) {
    return {SocketAddress::loopback(AF_INET, port), SocketAddress::loopback(AF_INET6, port)};
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);

  std::vector<SocketAddress> addresses;
  for (const addrinfo* found = first; found != nullptr; found = found->ai_next) {
    const SocketAddress address = SocketAddress(*found->ai_addr).withPort(port);
    if (std::find(addresses.begin(), addresses.end(), address) == addresses.end()) {
      addresses.push_back(address);
    }
  }
  return addresses;
}

std::string hostName() {
  char name[HOST_NAME_MAX + 1] = "";
  gethostname(name, HOST_NAME_MAX);
  return name;
}

}  // namespace wigwag::detail::os
