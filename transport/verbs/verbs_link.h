#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/verbs/connect_threads.h"
#include "transport/verbs/memory_registry.h"
#include "transport/verbs/rdma_ring.h"

namespace wigwag::detail::verbs {

// A link over a ring whose rails are connected. `threads` must outlive it.
std::unique_ptr<transport::Link> makeVerbsLink(std::unique_ptr<RdmaRing> ring,
                                               const std::shared_ptr<MemoryRegistry>& registry,
                                               ConnectThreads& threads);

}  // namespace wigwag::detail::verbs
