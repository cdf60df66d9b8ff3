#pragma once

#include <wigwag/buffer.h>

#include <span>
#include <vector>

#include "communicator/call.h"
#include "gloo_cuda/protocol/layout.h"
#include "gloo_cuda/route.h"

namespace wigwag::detail::gpu {

// One direction of a message. Its peer may be kNobody.
template <class Byte>
struct Transfer {
  Byte* data = nullptr;
  std::size_t bytes = 0;
  int peer = kNobody;
};
using Outgoing = Transfer<const std::byte>;
using Incoming = Transfer<std::byte>;

// Turns calls into plans. It goes only by what the ranks agree on, so their plans fit together.
class Planner {
 public:
  Planner(const Route& route, const Addresses& at)
      : route_(route), rank_(at.rank), size_(at.size), slotBytes_(at.slotBytes) {}

  // Any collective but alltoallv. An average divides by `contributions`.
  Plan collective(const Call& call, double contributions) const;

  // A barrier at which the ranks compare `call`, for one whose data moves in other plans.
  Plan barrierFor(const Call& call) const;

  Plan message(Outgoing out, Incoming in) const;

  // Copies, or multiplies by the factor of a premultiplied sum.
  static Plan local(const Plan& call, const std::byte* input, std::byte* output, std::size_t bytes);

  // Reduces the `sources` addresses that the table lists. An average divides by `contributions`.
  static Plan fold(const Plan& call, int sources, double contributions, std::byte* output,
                   std::size_t bytes);

 private:
  Plan describe(const Call& call) const;
  void cutForRelay(Plan& plan) const;
  void cutForKernels(Plan& plan) const;
  static void swapSlots(Plan& plan);
  bool prefersTwoShot(const Plan& plan) const;

  Route route_;
  int rank_;
  int size_;
  std::size_t slotBytes_;
};

// Where each part starts, in bytes, and where the last one ends.
void boundsOf(Counts counts, std::size_t elementSize, std::vector<Word>& bounds);

}  // namespace wigwag::detail::gpu
