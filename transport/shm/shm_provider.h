#pragma once

#include "transport/provider.h"

namespace wigwag::detail::shm {

// Links between the ranks of one host. Each is a ring in shared memory for either direction, and a
// Unix socket, which wakes a sleeper and ends when the peer dies.
std::unique_ptr<transport::Provider> makeProvider(const Options& options);

}  // namespace wigwag::detail::shm
