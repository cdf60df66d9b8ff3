#pragma once

// shm/ links two ranks of one host through a ring in shared memory for each direction. No thread
// runs here.

#include "transport/provider.h"

namespace wigwag::detail::shm {

// Links between the ranks of one host. Each is a ring in shared memory for either direction, and a
// Unix socket, which wakes a sleeper and ends when the peer dies.
//
// A rank pays for the rings that it writes. It sets their memory aside when a group with new peers
// is formed, so making a link never fails on the limit. With many peers the rings are smaller.
std::unique_ptr<transport::Provider> makeProvider(const Options& options);

}  // namespace wigwag::detail::shm
