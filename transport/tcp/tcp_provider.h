#pragma once

// tcp/ links two ranks over TCP. A `TcpLink` is one connection, and a `StripedLink` spreads the
// bytes over several, by the weights of its `StripeBalancer`. The mesh's thread dials, and no other
// runs here.

#include "transport/provider.h"

namespace wigwag::detail::tcp {

// Links over TCP, with TLS if the mesh has it. Over loopback a link is one connection, a `TcpLink`.
// Between hosts it is a `StripedLink`, which gains connections once it carries large messages.
std::unique_ptr<transport::Provider> makeProvider();

}  // namespace wigwag::detail::tcp
