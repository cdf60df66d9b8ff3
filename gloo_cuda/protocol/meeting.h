#pragma once

#include <cstdint>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu {

// One round at which some parties wait for each other: all of them, or the two ends of a message.
// Its members are numbered from 0.
template <bool kIsPair>
class Meeting {
 public:
  // Meeting number `number` of `plan`, at `end`. `round` is that of the call's first one there.
  WIGWAG_PROTOCOL Meeting(const Plan& plan, const Addresses& at, int end, Word round,
                          std::uint32_t number)
      : at_(at),
        end_(end),
        peer_(end == kSending ? plan.destination : plan.source),
        turn_(static_cast<int>((round + number) & 1)),
        flag_(flagFor(round + number, !kIsPair          ? plan.stamp
                                      : end == kSending ? mix(0, plan.sendBytes)
                                                        : mix(0, plan.receiveBytes))) {}

  WIGWAG_PROTOCOL int members() const { return kIsPair ? 2 : at_.parties; }
  WIGWAG_PROTOCOL int self() const { return kIsPair ? 0 : at_.party; }

  WIGWAG_PROTOCOL int partyOf(int member) const {
    return !kIsPair ? member : member == 0 ? at_.party : peer_;
  }

  // What every member writes on arriving, if they agree on the call.
  WIGWAG_PROTOCOL Word flag() const { return flag_; }

  WIGWAG_PROTOCOL Word& flagOf(int member) const {
    Board& board = at_.board(partyOf(member));
    if (!kIsPair) return board.seat.flags[turn_];
    return board.links[endOf(member)][partyOf(1 - member)].flags[turn_];
  }

  WIGWAG_PROTOCOL Word& gateOf(int member) const {
    return at_.controls[partyOf(member)].gates[endOf(member)];
  }

 private:
  WIGWAG_PROTOCOL int endOf(int member) const { return !kIsPair || member == 0 ? end_ : 1 - end_; }

  const Addresses& at_;
  int end_;
  int peer_;
  int turn_;
  Word flag_;
};

}  // namespace wigwag::detail::gpu
