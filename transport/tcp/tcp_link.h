#pragma once

#include <memory>

#include "core/file_descriptor.h"
#include "transport/link.h"

namespace wigwag::detail {

// A link over a connected TCP socket.
std::unique_ptr<Link> makeTcpLink(FileDescriptor socket);

}  // namespace wigwag::detail
