#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/os/socket_address.h"

namespace wigwag::detail::connect {

// Who a rank's mesh is and how to reach it. Ranks exchange these at set-up.
struct Endpoint {
  static constexpr std::size_t kMaxAddresses = 24;

  // A new identity and secret, and no addresses.
  static Endpoint ofThisRank(const Options& options);

  std::uint64_t id = 0;  // random
  std::string hostName;  // for messages only
  int pid = 0;
  // Equal where ranks can share memory: same kernel, network namespace, user and Options::hostId.
  std::uint64_t hostKey = 0;
  // Equal for the threads of one process.
  std::uint64_t processKey = 0;
  // Equal where ranks have the same loopback: same kernel and network namespace.
  std::uint64_t networkKey = 0;
  // What a caller must prove that it knows. Only the job's ranks have been told it.
  std::string secret;
  // Options::secret, which both ends must know as well. Only a rank's own endpoint holds it.
  std::string password;
  // For TCP, best first.
  std::vector<os::SocketAddress> addresses;

  // False for a peer that is known only from its own request, in which it gives no secret.
  bool isDiallable() const { return !secret.empty(); }
  // Where ranks with the same hostKey reach it.
  os::SocketAddress unixAddress() const;
  // Where programs ask it for its job's status.
  os::SocketAddress statusAddress() const;
  // The meshes of all users that listen in this network namespace, with only `id` and `pid` set.
  static std::vector<Endpoint> ofThisHost();

  std::string serialise() const;
  // Throws Error if `bytes` are malformed.
  static Endpoint parse(std::string_view bytes);
};

}  // namespace wigwag::detail::connect
