#pragma once

#include <wigwag/communicator.h>

#include <atomic>
#include <string_view>
#include <vector>

#include "communicator/call/signature.h"
#include "communicator/fault/group_health.h"
#include "gloo_cuda/gpu.h"
#include "gloo_cuda/protocol/plan.h"

namespace wigwag::detail::gpu::nccl {

// What the ranks compare of one call on the NCCL path, which has either collectives or messages.
struct PostedCall {
  struct Collective {
    call::Signature signature;
    std::vector<std::size_t> counts{};  // these two are for an alltoallv
    std::vector<std::size_t> outputCounts{};
  };

  struct Message {
    int peer;
    protocol::MessageSignature signature;
  };

  // Those whose part the call needs.
  std::vector<int> peers(const setup::Roster& roster) const;

  std::string_view name;
  Word epoch = 0;  // of the failure domain
  std::vector<Collective> collectives;
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::atomic<bool> isLaunched = false;  // NCCL has put all of it on the stream
};

// Returns once every rank that sends this one data has made the same call. Otherwise it fails the
// group and throws.
//
// Such a rank has also answered a message that this one sent after its own launch. So a rank that
// was frozen cannot succeed on the word of peers who have given the call up since.
void compareWithPeers(Communicator& ranks, const PostedCall& call);

// For a call that has not moved for `waited`, in NCCL or before it. Fails the group if a rank that
// it needs is gone, and opens a diagnosis at the timeout. `sequence` is that of its collective, or
// kNever. A rank that has left has done its part in a call that `isVerified`.
void watchStalledCall(fault::GroupHealth& health, const PostedCall& call, std::uint64_t sequence,
                      Clock::duration waited, bool isVerified = false);

}  // namespace wigwag::detail::gpu::nccl
