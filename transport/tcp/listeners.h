#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <span>
#include <vector>

#include "core/file_descriptor.h"
#include "core/socket_address.h"

namespace wigwag::detail {

// Listens on those of `hosts` that this host can use, all on one port: the first of `ports` that is
// free on every one of them. Throws SetupError if there is no such port.
std::vector<FileDescriptor> listenOnOnePort(std::span<const SocketAddress> hosts, PortRange ports);

}  // namespace wigwag::detail
