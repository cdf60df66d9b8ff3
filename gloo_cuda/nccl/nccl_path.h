#pragma once

// The NCCL path: NCCL spans the whole group, and a call is one group of NCCL's calls.
//
// NCCL compares no calls, has no deadline, and ends as if all were well when it is aborted. Wigwag
// adds those things off the stream.
//
// The caller *posts* the call to the CallVerifier, whose thread compares it with the other ranks'.
// Hosts run ahead of their GPUs, so as a rule that is over before the GPU comes to the call. Behind
// NCCL's kernel, the stream waits for the pinned word that says how many calls are verified. It
// also writes which call has begun, and which has ended.
//
// A kernel does that wait (protocol/nccl_boundary.h), and poisons the output if the call fails. In
// a failure domain the stream itself waits, unless the process has one hardware queue. There the
// host fails the call and its epoch before it lets the stream go, so the program knows of the
// failure before it sees the output.
//
// NCCL is aborted only once all ranks have failed their unfinished calls (NcclWatch).
//
// The host does not see a graph's replays. So while a graph holds calls, kernels both post and end
// them, and the rank's other calls too.

#include <functional>
#include <memory>
#include <span>

#include "gloo_cuda/nccl/call_verifier.h"
#include "gloo_cuda/nccl/nccl_calls.h"
#include "gloo_cuda/nccl/nccl_watch.h"

namespace wigwag::detail::gpu::nccl {

class NcclPath {
 public:
  // `domain` may be null. `hasOwnProcess` says that no other rank is a thread of this one.
  NcclPath(Communicator& ranks, std::unique_ptr<NcclCommunicator> nccl, devices::Device& device,
           launch::KernelLauncher& launcher, const group::Workspace& workspace,
           group::FailureDomain* domain, bool hasOwnProcess);

  // Each is all of one call of the launcher's.
  void runCollectives(std::span<const PlannedCall> calls);
  void runMessages(std::string_view name, std::span<const KernelPlan> plans,
                   std::span<const Word> layout);

  CallVerifier& verifier() { return verifier_; }
  NcclWatch& watch() { return watch_; }

 private:
  template <class Work, class ForEachOutput>
  void run(const std::shared_ptr<PostedCall>& call, const Work& work,
           const ForEachOutput& forEachOutput);
  template <class ForEachOutput>
  void endWithKernels(const ForEachOutput& forEachOutput);
  std::exception_ptr launch(PostedCall& call, const std::function<void(NcclCalls&)>& work) noexcept;

  fault::GroupHealth& health_;
  const bool isReproducible_;
  const std::unique_ptr<NcclCommunicator> nccl_;
  devices::Device& device_;
  launch::KernelLauncher& launcher_;
  const group::Workspace& workspace_;
  const bool hasOwnProcess_;
  CallVerifier verifier_;
  NcclWatch watch_;
};

}  // namespace wigwag::detail::gpu::nccl
