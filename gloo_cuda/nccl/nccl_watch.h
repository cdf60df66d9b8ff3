#pragma once

#include <functional>

#include "gloo_cuda/nccl/call_verifier.h"
#include "gloo_cuda/nccl/nccl_communicator.h"

namespace wigwag::detail::gpu::nccl {

// The watchdog's work on the NCCL path. It follows the GPU's progress, gives NCCL's kernels a
// deadline, and ends them once the group has failed. One thread at a time.
class NcclWatch {
 public:
  NcclWatch(fault::GroupHealth& health, const group::Workspace& workspace, CallVerifier& verifier,
            NcclCommunicator& nccl);

  void poll();

  // The group has failed. `sleep` waits a moment, and gives false if no call is left to wait for.
  void stop(const std::function<bool()>& sleep);

 private:
  void noteProgress(const CallVerifier::Run& run, bool hasEnded, Clock::time_point now);
  void watchError(Clock::time_point now);

  fault::GroupHealth& health_;
  const protocol::NcclProgress& progress_;
  CallVerifier& verifier_;
  NcclCommunicator& nccl_;

  Word running_ = 0;  // the number of a run, or 0
  Clock::time_point runningSince_;
  std::shared_ptr<const PostedCall> capture_;
  Clock::time_point captureSince_;
  std::size_t deaths_ = 0;
  Clock::time_point lastDeath_;
  Deadline errorDue_ = Deadline::max();
  fault::GroupHealth::Subscription onFailure_;
};

}  // namespace wigwag::detail::gpu::nccl
