#pragma once

#include "transport/provider.h"

namespace wigwag::detail::tcp {

// Links over TCP, with TLS if the mesh has it. Over loopback a link is one connection, a `TcpLink`.
// Between hosts it is a `StripedLink`, which gains connections once it carries large messages.
std::unique_ptr<transport::Provider> makeProvider();

}  // namespace wigwag::detail::tcp
