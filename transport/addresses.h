#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/socket_address.h"
#include "transport/endpoint.h"

namespace wigwag::detail {

// This host's addresses that another host might reach, fastest first, with no look-up of names.
// `names` is Options::networkInterface; throws SetupError if it leaves none.
std::vector<SocketAddress> interfaceAddresses(std::string_view names);

// What Options::advertise names, with port 0 if it gives none. Throws SetupError.
std::vector<SocketAddress> advertisedAddresses(const std::string& advertise);

// Where `self` should dial `target`, in the order of the race.
std::vector<SocketAddress> tcpRoutes(const Endpoint& self, const Endpoint& target);
// The same, but a Unix socket within a host.
std::vector<SocketAddress> controlRoutes(const Endpoint& self, const Endpoint& target);

}  // namespace wigwag::detail
