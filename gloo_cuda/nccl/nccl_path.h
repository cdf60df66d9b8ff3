#pragma once

#include <vector>

#include "algorithms/selection.h"
#include "gloo_cuda/launcher.h"
#include "gloo_cuda/nccl/nccl_group.h"
#include "gloo_cuda/planner.h"

namespace wigwag::detail::gpu {

// Collectives with NCCL on the leg between the GPUs of a host.
//
// NCCL compares no calls, and ends as if all were well when it is aborted. So it runs between two
// barriers of ours: the first compares the calls, and a rank passes the second only if all came
// through unharmed.
class NcclPath {
 public:
  NcclPath(NcclGroup& nccl, Launcher& launcher, const Planner& planner, const Workspace& workspace,
           const Topology& topology, bool isRelayed, int ordinal);

  // The same answer on all ranks. Other calls go through the host.
  bool serves(const Plan& plan) const;

  // Throws ArgumentError for buffers on which NCCL's kernels would fault.
  void requireAligned(const Plan& plan) const;

  // `layout` is that of a strided array, which the table holds already, or empty.
  void run(const Call& call, const Plan& plan, std::span<const Word> layout);

 private:
  bool mayReduce(const Plan& plan) const;
  void runInPieces(const Call& call, const Plan& plan, std::span<const Word> layout);
  void runWhole(const Call& call, const Plan& plan);
  void runAcrossHosts(const Plan& plan);
  void runOnOneHost(const Plan& plan);
  void moveParts(const Plan& plan);
  void reduceWithOwnKernels(const Plan& plan);

  // A window of what `giver` has for `taker`.
  Outgoing partFor(const Plan& plan, int giver, int taker, std::size_t start,
                   std::size_t window) const;

  NcclGroup& nccl_;
  Launcher& launcher_;
  const Planner& planner_;
  const std::span<std::byte> scratch_;
  const Topology& topology_;
  const int rank_;
  const int size_;
  const bool isRelayed_;
  const int ordinal_;

  std::vector<Word> bounds_;
  std::vector<Word> sources_;
  std::vector<Outgoing> sends_;
  std::vector<Incoming> receives_;
};

}  // namespace wigwag::detail::gpu
