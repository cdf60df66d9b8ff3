#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/os/socket_address.h"
#include "transport/connect/endpoint.h"

namespace wigwag::detail::connect {

// This host's addresses that another host might reach, fastest first, with no look-up of names.
// Those of unknown speed follow, and container bridges come last. `names` is
// Options::networkInterface, whose order comes before all that; throws SetupError if it leaves
// none.
std::vector<os::SocketAddress> interfaceAddresses(std::string_view names);

// The first address of the first interface that looks real, as text. Empty if there is none.
std::string mainAddress();

// What Options::advertise names, with port 0 if it gives none. Throws SetupError.
std::vector<os::SocketAddress> advertisedAddresses(const std::string& advertise);

// Whether the interface that has this host's address `other` is worth using beside that of `first`.
// Bytes are delivered in order, so a much slower one would hold the faster back.
bool canShareTheLoad(const os::SocketAddress& first, const os::SocketAddress& other);

// Whether the interface that has this host's address `own` is known to be slow enough for that.
bool canOneConnectionFill(const os::SocketAddress& own);

// Where `self` should dial `target`, in the order of the race.
std::vector<os::SocketAddress> tcpRoutes(const Endpoint& self, const Endpoint& target);
// `first`, and one of `tcpRoutes` through each other interface that can share the load with it.
std::vector<os::SocketAddress> parallelRoutes(const Endpoint& self, const Endpoint& target,
                                              const os::SocketAddress& first);
// Like `tcpRoutes`, but a Unix socket within a host.
std::vector<os::SocketAddress> controlRoutes(const Endpoint& self, const Endpoint& target);

}  // namespace wigwag::detail::connect
