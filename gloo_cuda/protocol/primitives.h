#pragma once

// The primitives that every GPU algorithm is made of: put, get, reduce, signal and wait. All
// threads of a kernel call each one together, with the same arguments.
//
// They are built on a `Block`, which is a CUDA thread block or a host thread that stands for one:
//
//   thread(), threads(), index(), count()  this thread in its block, and the block in its kernel
//   sync(), syncAny(condition)     a barrier within the block; the second ORs the conditions
//   load(word), peek(word)         an atomic load, with acquire and without
//   store(word, value)             relaxed
//   add(word, value)               atomic, on device memory only; gives the old value
//   claim(word, value)             likewise; stores the value only over a 0
//   release()                      a fence for the stores that follow, as wide as flags are seen
//   releaseToDevice()              the same for this device only; it also acquires
//   fenceForDevice(), fenceForHost()       sequentially consistent fences
//   now(), pause()                 nanoseconds, and a hint between two polls
//   copy(to, from, bytes, skew)    all of the kernel's threads take part, from thread `skew` on
//   scale(to, from, bytes)         the same, but applies the factor of a premultiplied sum
//   sources(), targets(), combine(...)     reduces the sources, in order, into all of the targets
//   poison(to, bytes, withOnes)    this block alone writes zeros, or ones: a NaN of every type

#include <cstddef>
#include <cstdint>

#include "core/timing.h"
#include "gloo_cuda/protocol/barrier.h"

namespace wigwag::detail::gpu::protocol {

template <class Block, BarrierScope kScope>
class Primitives {
 public:
  static constexpr bool kIsPair = kScope == BarrierScope::kPairs;

  WIGWAG_PROTOCOL Primitives(Block& ownBlock, const KernelLaunch& launch)
      : block(ownBlock),
        plan(launch.plan),
        at(launch.at),
        counters(*launch.at.counters),
        round(ownBlock.peek(counters.round)) {}

  // Moving data. Nothing orders the moves of one launch, so none may read or overwrite what another
  // one writes. Moves with different numbers as `lane` start at different warps, so that the
  // latencies of small ones overlap.

  // Writes to a slot. A peer may read the bytes once its `wait` for this rank's next `signal` has
  // returned. The slot that is filled before barrier n is free again after barrier n + 1.
  WIGWAG_PROTOCOL void put(std::byte* to, const std::byte* from, std::size_t bytes, int lane = 0) {
    block.copy(to, from, bytes, skewOf(lane, bytes));
  }

  // The same, but multiplies by the factor of a premultiplied sum.
  WIGWAG_PROTOCOL void putScaled(std::byte* to, const std::byte* from, std::size_t bytes) {
    block.scale(to, from, bytes);
  }

  // Reads what a peer wrote before the barrier that this rank has last waited for, never from a
  // stale cache line. The read is over before this rank's next `signal` is seen.
  WIGWAG_PROTOCOL void get(std::byte* to, const std::byte* from, std::size_t bytes, int lane = 0) {
    block.copy(to, from, bytes, skewOf(lane, bytes));
  }

  // Reads `sourceAt(0)` to `sourceAt(sources - 1)` as `get` does, folds them in that order, rounds
  // once, and writes the result to each `targetAt(i)` as `put` does. A target may be a source, and
  // there are no more targets than sources. A user's reduction is only recorded, as a ReduceTask.
  // More than kMaxSources must lie at the plan's spacing.
  template <class SourceAt, class TargetAt>
  WIGWAG_PROTOCOL void reduce(int sources, SourceAt sourceAt, int targets, TargetAt targetAt,
                              std::size_t bytes) {
    WIGWAG_NO_UNROLL
    for (int i = block.thread(); i < sources && i < kMaxSources; i += block.threads()) {
      block.sources()[i] = sourceAt(i);
      if (i < targets) block.targets()[i] = targetAt(i);
    }
    block.combine(sources, targets, bytes);
  }

  // Synchronising. KernelLoop calls these two between the phases of every algorithm.

  // Arrives at barrier `number` of the plan, and never waits. The rank's flag is raised only when
  // all of its blocks have called this, and publishes all that they did before. With `usesGates`,
  // the rank's gates stay closed until the barrier is complete.
  WIGWAG_PROTOCOL void signal(std::uint32_t number, bool usesGates) {
    block.sync();
    if (block.thread() != 0) return;
    if (block.count() > 1) {
      block.releaseToDevice();
      if (block.add(counters.arrivedBlocks, 1) + 1 != static_cast<Word>(block.count())) return;
      block.store(counters.arrivedBlocks, 0);
    }
    if (usesGates) closeGates(number);
    // Pairs with the acquiring load in awaitMember, or in Proxy::awaitKernel.
    block.release();
    WIGWAG_NO_UNROLL
    for (int end = 0; end < kOwnEnds; ++end) {
      if (!takesPlace(end, number)) continue;
      const Barrier<kIsPair> here = barrier(end, number);
      block.store(here.flagOf(here.self()), here.flag());
    }
    if (usesGates) openGatesIfComplete(number, /*opensForAll=*/kScope != BarrierScope::kProxy);
  }

  // True once every member has signalled barrier `number` of the same call; this block then sees
  // all that they did before. False, with the error reported, if a member is in another call, has
  // left or is late by the timeout, or if the host stops the wait. It never waits longer than that.
  WIGWAG_PROTOCOL bool wait(std::uint32_t number) {
    // Reads of one address cross the bus one at a time, so there the first block polls for all.
    const bool isShared = at.isOnHost && block.count() > 1;
    const Word token = isShared ? block.peek(counters.calls) << 32 | (number + 1) : 0;
    if (isShared && block.index() != 0) return awaitFirstBlock(token);
    const bool isOk = awaitMembers(number);
    if (isShared && isOk && block.thread() == 0) {
      block.releaseToDevice();  // pairs with the load in awaitFirstBlock
      block.store(counters.lastBarrier, token);
    }
    return isOk;
  }

  // For one thread. Of two members that arrive together, the fence lets at least one see the other.
  // It also pairs with Workspace::stop, so a gate that closes after a failure does not stay closed.
  WIGWAG_PROTOCOL void openGatesIfComplete(std::uint32_t number, bool opensForAll) {
    HostControl& control = at.control();
    block.fenceForHost();
    WIGWAG_NO_UNROLL
    for (int end = 0; end < kOwnEnds; ++end) {
      if (!takesPlace(end, number)) continue;
      const Barrier<kIsPair> here = barrier(end, number);
      const Word missing = peersToBlame(kTimedOut, here);
      const bool mustWait = missing != 0 && block.peek(counters.failed) == 0 &&
                            block.load(control.stop) == kNoError &&
                            (block.load(control.departed) & missing) == 0;
      block.store(control.holds[end], mustWait);
      if (!mustWait) block.store(control.gates[end], 0);
      WIGWAG_NO_UNROLL
      for (int member = 0; opensForAll && missing == 0 && member < here.members(); ++member) {
        block.store(here.gateOf(member), 0);
      }
    }
  }

  // For any one thread. It ends the rank's other waits, and all of its later calls. Only the first
  // error is reported.
  WIGWAG_PROTOCOL void fail(DeviceError error, Word peers, const PairCounts& counts = {}) {
    if (block.add(counters.failed, 1) != 0) return;
    DeviceReport& report = at.control().report;
    report.number = block.load(counters.collectives) + 1;
    report.peers = peers;
    report.counts = counts;
    report.plan = plan;
    // Pairs with the acquire in Workspace::errorOfPeer.
    block.fenceForHost();
    block.store(report.error, error);
  }

  // The times of the call, for the job's status. Any one thread may call these.

  static constexpr bool kIsTimed = kIsPair || kScope == BarrierScope::kAllRanks;

  WIGWAG_PROTOCOL void noteStart() {
    if (kIsPair || block.peek(counters.collectiveStarted) == 0)
      block.store(startTime(), block.now());
  }
  WIGWAG_PROTOCOL Word& startTime() const {
    return kIsPair ? counters.messageStarted : counters.collectiveStarted;
  }
  WIGWAG_PROTOCOL Word callNumber() const {
    return block.peek(kIsPair ? counters.calls : counters.collectives) + 1;
  }

  WIGWAG_PROTOCOL void reportTimes(Word number, Word started, bool hasEnded,
                                   int waitingEnd = kEnds) {
    HostControl& control = at.control();
    constexpr Word kLength =
        (kIsPair ? sizeof control.messageTimes : sizeof control.collectiveTimes) /
        sizeof(CallTimes);
    CallTimes& times = kIsPair ? control.messageTimes[number % kLength]
                               : control.collectiveTimes[number % kLength];
    block.store(times.started, started);
    block.store(times.latest, block.now());
    if constexpr (kIsPair) {
      block.store(times.what, static_cast<Word>(plan.destination) << 32 |
                                  static_cast<std::uint32_t>(plan.source));
      block.store(times.count, plan.sendBytes);
      block.store(times.receiveBytes, plan.receiveBytes);
      block.store(times.waitingEnd, waitingEnd);
    } else {
      block.store(times.what, plan.signature.words()[0]);
      block.store(times.count, plan.signature.count);
    }
    block.store(times.number, number);
    if (hasEnded) block.store(times.ended, number);
  }

  // Addresses.

  // The slot that `peer` fills before barrier `number`.
  WIGWAG_PROTOCOL std::byte* slot(int peer, std::size_t number) const {
    return at.slot(peer, round + number);
  }

  // Where a rank's part lies, in a buffer that has one for each rank.
  WIGWAG_PROTOCOL std::size_t startOf(int part) const {
    return plan.isUneven ? at.table[part] : part * plan.partBytes;
  }
  WIGWAG_PROTOCOL std::size_t bytesOf(int part) const {
    return plan.isUneven ? at.table[part + 1] - at.table[part] : plan.partBytes;
  }

  // An address that a peer or an earlier kernel has written to `word`.
  WIGWAG_PROTOCOL std::byte* addressIn(const Word& word) const {
    return reinterpret_cast<std::byte*>(block.peek(word));
  }

  WIGWAG_PROTOCOL Barrier<kIsPair> barrier(int end, std::uint32_t number) const {
    return {plan, at, end, (kIsPair ? block.peek(messageRound(end)) : round) + number};
  }

  WIGWAG_PROTOCOL Word& messageRound(int end) const {
    return counters.messageRounds[end][end == kSending ? plan.destination : plan.source];
  }

  Block& block;
  const KernelPlan& plan;
  const Addresses& at;
  Counters& counters;
  const Word round;  // of the plan's first barrier

 private:
  static constexpr int kOwnEnds = kIsPair ? kEnds : 1;
  static constexpr Word kHostPollNanoseconds = timing::kGpuHostPoll.count();

  WIGWAG_PROTOCOL static unsigned skewOf(int lane, std::size_t bytes) {
    constexpr unsigned kWarpThreads = 32;
    const std::size_t warps = schedule::divideRoundingUp(bytes, kWarpThreads * kPackBytes);
    return lane * kWarpThreads * static_cast<unsigned>(warps);
  }

  WIGWAG_PROTOCOL bool takesPlace(int end, std::uint32_t number) const {
    return !kIsPair || hasBarrier(kScope, plan, end, number);
  }

  WIGWAG_PROTOCOL void reportWait(int end) {
    if constexpr (kIsTimed)
      reportTimes(callNumber(), block.peek(startTime()), /*hasEnded=*/false, end);
  }

  // Closed before the flag is raised, so whoever sees the flag opens them afterwards. The value
  // differs from one barrier to the next, which shows the watchdog that there is progress.
  WIGWAG_PROTOCOL void closeGates(std::uint32_t number) {
    const Word closed = mix(block.load(counters.calls), Word{number} << 32) | 1;
    WIGWAG_NO_UNROLL
    for (int end = 0; end < kOwnEnds; ++end) {
      if (takesPlace(end, number)) block.store(at.control().gates[end], closed);
    }
    reportWait(kEnds);
    block.fenceForHost();
  }

  // That block has the deadline, and cannot get a barrier ahead of this one.
  WIGWAG_PROTOCOL bool awaitFirstBlock(Word token) {
    bool hasFailed = false;
    while (block.thread() == 0 && !hasFailed && block.load(counters.lastBarrier) != token) {
      hasFailed = block.peek(counters.failed) != 0;
      block.pause();
    }
    return !block.syncAny(hasFailed);
  }

  // A rank also waits for its own flag, which says that its other blocks have ended the phase.
  WIGWAG_PROTOCOL bool awaitMembers(std::uint32_t number) {
    bool hasFailed = false;
    WIGWAG_NO_UNROLL
    for (int end = 0; end < kOwnEnds; ++end) {
      if (!takesPlace(end, number)) continue;
      const Barrier<kIsPair> here = barrier(end, number);
      WIGWAG_NO_UNROLL
      for (int member = block.thread(); member < here.members(); member += block.threads()) {
        if (hasFailed || (member == here.self() && block.count() == 1)) continue;
        const DeviceError error = awaitMember(here, member);
        hasFailed = error != kNoError;
        // The peer sees the disagreement only by this rank's flag, and a block that starts after a
        // failure would not raise it.
        if (WIGWAG_RARELY(error == kMismatched)) awaitMember(here, here.self());
        if (WIGWAG_RARELY(hasFailed)) fail(error, peersToBlame(error, here));
      }
    }
    return !block.syncAny(hasFailed);
  }

  WIGWAG_PROTOCOL DeviceError awaitMember(const Barrier<kIsPair>& here, int member) {
    const Word& flag = here.flagOf(member);
    Word began = 0;
    Word polled = 0;
    DeviceError error = kNoError;
    // The flag is read once more after an error, so that a call that can still finish does.
    while (true) {
      const Word seen = block.load(flag);
      if (isSameRound(seen, here.flag())) return seen == here.flag() ? kNoError : kMismatched;
      if (error != kNoError) return error;
      block.pause();
      const Word now = block.now();
      if (began == 0 || now < began) began = polled = now;
      if (!WIGWAG_RARELY(now - polled >= kHostPollNanoseconds)) continue;
      if (polled == began && block.index() == 0) reportWait(here.end());
      polled = now;
      error = reasonToGiveUp(here.peerOf(member), now - began);
      // A block on the host has one thread, which must also look at the members after this one.
      if (block.threads() == 1 && error == kNoError) {
        const Word departed = block.load(at.control().departed);
        if ((departed & peersToBlame(kPeerLeft, here)) != 0) error = kPeerLeft;
      }
    }
  }

  WIGWAG_PROTOCOL DeviceError reasonToGiveUp(int peer, Word waited) {
    const HostControl& control = at.control();
    if (block.load(counters.failed) != 0) return kStopped;
    if (const Word stop = block.load(control.stop); stop != kNoError) return DeviceError{stop};
    if ((block.load(control.departed) >> peer & 1) != 0) return kPeerLeft;
    return waited > block.load(control.timeoutNanoseconds) ? kTimedOut : kNoError;
  }

  // One bit for each peer that disagrees, if that is the error, or else that has not arrived.
  WIGWAG_PROTOCOL Word peersToBlame(DeviceError error, const Barrier<kIsPair>& here) {
    Word peers = 0;
    WIGWAG_NO_UNROLL
    for (int member = 0; member < here.members(); ++member) {
      const Word seen = block.load(here.flagOf(member));
      const bool hasArrived = isSameRound(seen, here.flag());
      const bool counts = error == kMismatched ? hasArrived && seen != here.flag() : !hasArrived;
      peers |= Word{counts} << here.peerOf(member);
    }
    return peers;
  }
};

}  // namespace wigwag::detail::gpu::protocol
