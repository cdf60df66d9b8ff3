#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace wigwag::detail::os {

// An IPv4, IPv6 or Unix address.
class SocketAddress {
 public:
  SocketAddress() = default;
  // Copies an IPv4 or IPv6 address, as getifaddrs gives it. Any other family gives AF_UNSPEC.
  explicit SocketAddress(const sockaddr& address);

  // From "10.0.0.2", "fd00::2", "[fd00::2]" or "fe80::2%eth0". Never asks DNS.
  static std::optional<SocketAddress> parse(std::string_view host, std::uint16_t port);

  // `family` is AF_INET or AF_INET6.
  static SocketAddress loopback(int family, std::uint16_t port);
  static SocketAddress any(int family, std::uint16_t port);

  // A Unix socket with no file, so none is left behind. It is seen in one network namespace, by all
  // its users: check `isSameUser`. Throws ArgumentError if `name` is over 107 bytes.
  static SocketAddress abstractUnix(std::string_view name);

  int family() const { return storage_.ss_family; }
  std::uint16_t port() const;
  SocketAddress withPort(std::uint16_t port) const;
  bool isLoopback() const;

  // "10.0.0.2" or "fd00::2", which `parse` takes.
  std::string host() const;
  // "10.0.0.2:50001", "[fd00::2]:50001" or "@name".
  std::string toString() const;

  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }

  friend bool operator==(const SocketAddress& left, const SocketAddress& right);

 private:
  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

// Whether `host` is "localhost", in any case, or a name under it.
bool isLocalhost(std::string_view host);

// The addresses of `host`; none if it has none now. A number or "localhost" is answered at once.
// Any other name goes to the system's resolver, which may block.
std::vector<SocketAddress> resolve(const std::string& host, std::uint16_t port);

// This host's name, with no look-up.
std::string hostName();

}  // namespace wigwag::detail::os
