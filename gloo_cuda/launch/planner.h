#pragma once

#include <wigwag/buffer.h>

#include <span>
#include <vector>

#include "communicator/call/call.h"
#include "gloo_cuda/group/path_choice.h"
#include "gloo_cuda/protocol/algorithm.h"

namespace wigwag::detail::gpu::launch {

// One direction of a message. Its peer may be kNoPeer.
template <class Byte>
struct MessageSide {
  Byte* data = nullptr;
  std::size_t bytes = 0;
  int peer = protocol::kNoPeer;
  std::uint32_t typeLabel = 0;
};
using Outgoing = MessageSide<const std::byte>;
using Incoming = MessageSide<std::byte>;

// Turns calls into plans. It uses only what the ranks agree on, so their plans fit together.
class Planner {
 public:
  Planner(const group::PathChoice& choice, const protocol::Addresses& at);

  // An average divides by `contributions`. On the NCCL path the plan only describes the call. For
  // an alltoallv it moves the first `sliceBytes` of each part, and on the proxy path nothing.
  KernelPlan collective(const call::Call& call, double contributions) const;

  // Makes the plan of a collective fit this planner's slots. `collective` has done so.
  void chooseAlgorithm(KernelPlan& plan) const;

  KernelPlan message(Outgoing out, Incoming in) const;

  // Copies, or multiplies by the factor of a premultiplied sum.
  static KernelPlan local(const KernelPlan& call, const std::byte* input, std::byte* output,
                          std::size_t bytes);

  // Reduces the `sources` addresses that the table lists. An average divides by `contributions`.
  static KernelPlan fold(const KernelPlan& call, int sources, double contributions,
                         std::byte* output, std::size_t bytes);

 private:
  KernelPlan describe(const call::Call& call) const;
  bool prefersZeroCopy(const KernelPlan& plan) const;
  bool prefersTwoShot(const KernelPlan& plan) const;

  group::PathChoice choice_;
  int rank_;
  protocol::PlanLimits limits_;
};

// Where each part starts, in bytes, and where the last one ends.
void boundsOf(Counts counts, std::size_t elementSize, std::vector<Word>& bounds);

}  // namespace wigwag::detail::gpu::launch
