#pragma once

#include <cstdint>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu::protocol {

// Who takes part in the barriers of a plan.
enum class BarrierScope : std::uint8_t {
  kAllRanks,
  kPairs,  // this rank and its destination, and also this rank and its source
  kProxy,  // this rank's kernel and its proxy
  kNone,   // the plan has none
};

// Whether barrier `number` of a plan takes place at `end`. A message has one for each slice, and
// one more to tell the sender that its slot is free.
constexpr bool hasBarrier(BarrierScope scope, const KernelPlan& plan, int end,
                          std::uint32_t number) {
  if (scope != BarrierScope::kPairs) return end == 0;
  const bool sends = end == kSending;
  return (sends ? plan.destination : plan.source) != kNoPeer &&
         (number == 0 ||
          (number - 1) * plan.sliceBytes < (sends ? plan.sendBytes : plan.receiveBytes));
}

// The addresses of one barrier. Its members, all peers or the two of a message, count from 0.
template <bool kIsPair>
class Barrier {
 public:
  WIGWAG_PROTOCOL Barrier(const KernelPlan& plan, const Addresses& at, int end, Word round)
      : at_(at),
        end_(end),
        peer_(end == kSending ? plan.destination : plan.source),
        parity_(static_cast<int>(round & 1)),
        flag_(flagFor(round, !kIsPair ? plan.stamp
                             : end == kSending
                                 ? mix(mix(0, plan.sendTypeLabel), plan.sendBytes)
                                 : mix(mix(0, plan.receiveTypeLabel), plan.receiveBytes))) {}

  WIGWAG_PROTOCOL int end() const { return end_; }
  WIGWAG_PROTOCOL int members() const { return kIsPair ? 2 : at_.peers; }
  WIGWAG_PROTOCOL int self() const { return kIsPair ? 0 : at_.self; }

  WIGWAG_PROTOCOL int peerOf(int member) const {
    return !kIsPair ? member : member == 0 ? at_.self : peer_;
  }

  // What every member writes on arriving, if they agree on the call.
  WIGWAG_PROTOCOL Word flag() const { return flag_; }

  WIGWAG_PROTOCOL Word& flagOf(int member) const {
    AreaHeader& header = at_.header(peerOf(member));
    if (!kIsPair) return header.flags[parity_];
    return header.messageFlags[endOf(member)][peerOf(1 - member)][parity_];
  }

  WIGWAG_PROTOCOL Word& gateOf(int member) const {
    return at_.controls[peerOf(member)].gates[endOf(member)];
  }

 private:
  WIGWAG_PROTOCOL int endOf(int member) const { return !kIsPair || member == 0 ? end_ : 1 - end_; }

  const Addresses& at_;
  int end_;
  int peer_;
  int parity_;
  Word flag_;
};

}  // namespace wigwag::detail::gpu::protocol
