#pragma once

// This folder carries tagged messages on GPU buffers, behind the public `CudaP2p`.
//
// An OutgoingMessage is first *packed*: its stream copies the elements aside, and raises a flag. It
// then leaves as messages of the host's communicator, which does all the matching. A small one
// leaves whole. A large one leaves as a Header, to which the receiver replies once it has matched
// it. Its bytes take one of two routes:
//
// - Between processes on one GPU they are packed into the sender's StagingMemory, where the
//   receiver's stream reads them. The receiver then replies again, and the memory is free again.
// - Otherwise they are packed into pinned memory, and follow in chunks through a small ring.
//
// The sender chooses, and never waits for the first route. So an IncomingMessage enqueues work that
// serves both, and the host later tells it which. `Peers` learns from headers and replies which
// ranks can take the first.
//
// Callers enqueue, allocate and free. One thread posts the host's messages, and moves the large
// ones on. Streams wait for that thread, so it never calls CUDA, not even by freeing a message.

#include <wigwag/cuda/p2p.h>

#include <memory>

#include "gloo_cuda/p2p/context.h"

namespace wigwag::detail::gpu::p2p {

std::unique_ptr<CudaP2p> makeP2p(Communicator& world, std::unique_ptr<devices::Device> device,
                                 const CudaFailureDomain& domain,
                                 CudaP2p::PinnedAllocator allocatePinned, Sizes sizes = {});

}  // namespace wigwag::detail::gpu::p2p
