#include "transport/tcp/listeners.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <cerrno>
#include <optional>
#include <system_error>
#include <utility>

#include "core/socket.h"

namespace wigwag::detail {
namespace {

// The port that the system picks for the first address may be taken on another.
constexpr int kTriesWithAnyPort = 32;

// Nothing, with the reason in `error`, if the port cannot be had.
std::optional<std::vector<FileDescriptor>> listenOn(std::span<const SocketAddress> hosts,
                                                    std::uint16_t port, int& error) {
  std::vector<FileDescriptor> listeners;
  for (const SocketAddress& host : hosts) {
    if (FileDescriptor listener = tryListen(host.withPort(port))) {
      port = localAddress(listener).port();
      listeners.push_back(std::move(listener));
    } else if (errno == EADDRINUSE || errno == EACCES) {
      error = errno;
      return std::nullopt;
    }
  }
  return listeners;
}

}  // namespace

std::vector<FileDescriptor> listenOnOnePort(std::span<const SocketAddress> hosts, PortRange ports) {
  const bool isAny = ports.first == 0;
  const int tries = isAny ? kTriesWithAnyPort : ports.last - ports.first + 1;
  int error = 0;
  for (int index = 0; index < tries; ++index) {
    const auto port = static_cast<std::uint16_t>(isAny ? 0 : ports.first + index);
    if (auto listeners = listenOn(hosts, port, error)) return std::move(*listeners);
  }
  const std::string reason = std::generic_category().message(error);
  if (isAny)
    throw SetupError(fmt::format("cannot listen on any port of {}: {}", hostName(), reason));
  throw SetupError(fmt::format(
      "cannot listen on any port from {} to {} on {}: {}. Each rank of a host needs one "
      "port of WIGWAG_PORTS.",
      ports.first, ports.last, hostName(), reason));
}

}  // namespace wigwag::detail
