#pragma once

#include <vector>

#include "algorithms/cost/selection.h"
#include "gloo_cuda/launch/kernel_launcher.h"
#include "gloo_cuda/launch/planner.h"
#include "gloo_cuda/nccl/nccl_group.h"

namespace wigwag::detail::gpu::nccl {

// Collectives with NCCL on the leg between the GPUs of a host.
//
// NCCL compares no calls, and ends as if all were well when it is aborted. So it runs between two
// barriers of ours: the first compares the calls, and a rank passes the second only if no rank has
// failed.
class NcclPath {
 public:
  NcclPath(NcclGroup& nccl, launch::KernelLauncher& launcher, const launch::Planner& planner,
           const group::Workspace& workspace, const cost::Topology& topology, int ordinal);

  // The same answer on all ranks. Other calls go through the host.
  bool serves(const KernelPlan& plan) const;

  // Throws ArgumentError for buffers on which NCCL's kernels would fault.
  void requireAligned(const KernelPlan& plan) const;

  // `layout` is that of a strided array, which the table holds already, or empty.
  void run(const call::Call& call, const KernelPlan& plan, std::span<const Word> layout);

 private:
  bool mayReduce(const KernelPlan& plan) const;
  void runInSlices(const call::Call& call, const KernelPlan& plan, std::span<const Word> layout);
  void runWhole(const call::Call& call, const KernelPlan& plan);
  void runAcrossHosts(const KernelPlan& plan);
  void runOnOneHost(const KernelPlan& plan);
  void moveParts(const KernelPlan& plan);
  void reduceWithOwnKernels(const KernelPlan& plan);

  // Slice `index` of what `sender` has for `receiver`.
  launch::Outgoing partFor(const KernelPlan& plan, int sender, int receiver, std::size_t index,
                           std::size_t sliceBytes) const;

  NcclGroup& nccl_;
  launch::KernelLauncher& launcher_;
  const launch::Planner& planner_;
  const std::span<std::byte> scratch_;
  const cost::Topology& topology_;
  const int rank_;
  const int size_;
  const bool usesProxy_;
  const int ordinal_;

  std::vector<Word> bounds_;
  std::vector<Word> sources_;
  std::vector<launch::Outgoing> sends_;
  std::vector<launch::Incoming> receives_;
};

}  // namespace wigwag::detail::gpu::nccl
