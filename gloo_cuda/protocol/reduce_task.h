#pragma once

// A user's reduction is not part of the protocol's kernel. That kernel only records what it would
// have reduced, as a ReduceTask. The user's kernel runs the task, and a third launch ends the
// phase. In a short call the task itself ends the plan, which saves that launch.
//
// NVRTC compiles this file too, so it includes nothing else.

#include "gloo_cuda/protocol/strided.h"

namespace wigwag::detail::gpu::protocol {

struct Operand {
  // The byte at `offset`. A whole element lies behind one that starts there.
  WIGWAG_ANYWHERE char* at(Address offset) const {
    if (layout != nullptr) return layout->locate(address + offset);
    return reinterpret_cast<char*>(address + offset);
  }

  Address address;  // with a layout, the offset in its packed bytes
  const StridedLayout* layout;
};

// Reduce the sources, in order, into all of the targets.
struct ReduceTask {
  static constexpr int kMaxOperands = 32;

  WIGWAG_ANYWHERE Operand source(int index) const {
    return spacing == 0 ? sources[index] : Operand{sources[0].address + index * spacing, nullptr};
  }

  // For a task that ends its plan. It runs in one block, and may have no bytes. Afterwards it
  // empties itself, clears two words, and last writes the ticket, with release.
  struct PlanEnd {
    Address* running;  // null if the task ends no plan
    Address* owner;
    Address* ticketWord;
    Address ticket;  // 0 for none
  };

  PlanEnd end;
  Address bytes;    // 0 if there is nothing to do
  Address spacing;  // if not 0, only the first source is listed, and any number follow it
  int sourceCount;
  int targetCount;
  Operand sources[kMaxOperands];
  Operand targets[kMaxOperands];
};

}  // namespace wigwag::detail::gpu::protocol
