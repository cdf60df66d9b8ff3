#pragma once

#include <cstdint>

#include "gloo_cuda/protocol/algorithms.h"
#include "gloo_cuda/protocol/primitives.h"

namespace wigwag::detail::gpu::protocol {

// The body of the kernel: it starts a call, runs the algorithm's phases with a barrier between each
// two, and finishes the call, well or not.
template <class Block, class Algorithm>
class KernelLoop {
 public:
  WIGWAG_PROTOCOL KernelLoop(Block& block, const KernelLaunch& launch)
      : io_(block, launch),
        block_(block),
        launch_(launch),
        plan_(launch.plan),
        at_(launch.at),
        counters_(io_.counters) {}

  WIGWAG_PROTOCOL void run() {
    using Kind = KernelLaunch::Kind;
    if (launch_.kind == Kind::kProbe) {
      if (isFirstThread()) io_.openGatesIfComplete(launch_.phase, /*opensForAll=*/false);
      return;
    }
    const std::uint32_t last = launch_.kind == Kind::kWhole ? plan_.barriers : launch_.phase;
    // Even after a failure: no later call may run this one's tasks.
    if (!movesData() && isFirstThread()) {
      for (ReduceTask& task : counters_.reduceTasks) task.bytes = 0;
    }
    bool isOk = start();
    WIGWAG_NO_UNROLL
    for (std::uint32_t phase = launch_.phase; isOk && phase <= last; ++phase) {
      isOk = phase == 0 || !movesData() || wait(phase - 1);
      if (!isOk) break;
      if (movesData()) putAndGet(phase);
      if (launch_.stage == KernelLaunch::Stage::kData) break;
      Algorithm::refill(io_, phase);
      if (phase < plan_.barriers) io_.signal(phase, launch_.kind == Kind::kGated);
    }
    if (launch_.stage == KernelLaunch::Stage::kData) return;
    if (isOk && launch_.kind == Kind::kPhaseAndWait) wait(last);
    if (last == plan_.barriers) finish(isOk);
  }

  // The same in a straight line, for a whole plan with one barrier.
  WIGWAG_PROTOCOL void runInOneStep() {
    bool isOk = start();
    if (isOk) {
      Algorithm::put(io_, 0);
      io_.signal(0, /*usesGates=*/false);
      isOk = wait(0);
    }
    if (isOk) Algorithm::get(io_, 0);
    finish(isOk);
  }

 private:
  static constexpr bool kIsTimed = Primitives<Block, Algorithm::kScope>::kIsTimed;

  WIGWAG_PROTOCOL bool isFirstThread() const { return block_.index() == 0 && block_.thread() == 0; }

  WIGWAG_PROTOCOL bool movesData() const { return launch_.stage != KernelLaunch::Stage::kSignal; }

  WIGWAG_PROTOCOL bool wait(std::uint32_t barrier) {
    return io_.wait(barrier) && Algorithm::mayProceed(io_);
  }

  // Half of the blocks start by writing and the others by reading.
  WIGWAG_PROTOCOL void putAndGet(std::uint32_t phase) {
    WIGWAG_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      if (((turn ^ block_.index()) & 1) == 0) {
        if (phase < plan_.slices) Algorithm::put(io_, phase);
      } else if (phase > 0) {
        Algorithm::get(io_, phase - 1);
      }
    }
  }

  WIGWAG_PROTOCOL bool start() {
    const bool opensCall = launch_.phase == 0 && movesData() && isFirstThread();
    const Word failures = block_.peek(counters_.failed);
    // Every block asks, since any could overwrite a slot that a peer is about to read. Two graphs
    // made from one capture have the same serial, and only the count tells them apart.
    const Word owner = block_.thread() == 0 ? block_.claim(counters_.owner, plan_.serial) : 0;
    const Word others = opensCall ? block_.add(counters_.running, 1) : 0;
    const bool overlaps = others != 0 || (owner != 0 && owner != plan_.serial);
    if (kIsTimed && opensCall) io_.noteStart();
    // The input may be a failed call's output. This block then never signals, so the rank's flag
    // stays down and no peer can succeed.
    const bool followsFailure = opensCall && plan_.checksEpoch && at_.domain != nullptr &&
                                block_.peek(at_.domain->causeOf(plan_.epoch)) != 0;
    const DeviceError error = overlaps                     ? kOverlapped
                              : followsFailure             ? kEpochFailed
                              : opensCall && failures == 0 ? Algorithm::admit(io_)
                                                           : kNoError;
    if (WIGWAG_RARELY(error != kNoError)) io_.fail(error, 0);
    if (block_.syncAny(failures != 0 || error != kNoError)) return false;
    if (launch_.phase == 0 && block_.index() == 0) Algorithm::begin(io_);
    return true;
  }

  // The block that ends last advances the counters, or poisons what the others have written.
  WIGWAG_PROTOCOL void finish(bool isOk) {
    block_.sync();
    const bool isLast = block_.thread() == 0 && isLastToFinish(isOk);
    const bool reportsTimes = kIsTimed && isLast && isOk;
    const Word number = reportsTimes ? io_.callNumber() : 0;
    const Word started = reportsTimes ? block_.peek(io_.startTime()) : 0;
    if (isLast && isOk) advanceCounters();
    if (isLast && !isOk) Algorithm::abandon(io_);
    if (WIGWAG_RARELY(block_.syncAny(isLast && !isOk))) {
      poisonOutput();
      if (isLast && at_.domain != nullptr) failEpoch();
      block_.sync();
    }
    if (isLast) tellHost(number, started);
  }

  // If so, `isOk` then holds for all blocks.
  WIGWAG_PROTOCOL bool isLastToFinish(bool& isOk) {
    if (block_.count() == 1) return true;
    constexpr Word kFailedBlock = Word{1} << 32;
    const Word own = isOk ? 1 : 1 + kFailedBlock;
    block_.releaseToDevice();
    Word& finished = counters_.finishedBlocks[plan_.serial % kFinishCounters];
    const Word all = block_.add(finished, own) + own;
    if (all % kFailedBlock != static_cast<Word>(block_.count())) return false;
    block_.store(finished, 0);
    isOk = all < kFailedBlock;
    if (!isOk) block_.releaseToDevice();
    return true;
  }

  WIGWAG_PROTOCOL void advanceCounters() {
    block_.add(counters_.calls, 1);
    if constexpr (Algorithm::kScope == BarrierScope::kPairs) {
      if (plan_.destination != kNoPeer) advanceMessageRound(kSending, plan_.sendBytes);
      if (plan_.source != kNoPeer) advanceMessageRound(kReceiving, plan_.receiveBytes);
    } else if constexpr (Algorithm::kScope != BarrierScope::kNone) {
      block_.store(counters_.round, io_.round + plan_.barriers);
      if (!plan_.isCounted) return;
      block_.add(counters_.collectives, 1);
      block_.store(counters_.collectiveStarted, 0);
    }
  }

  WIGWAG_PROTOCOL void advanceMessageRound(int end, std::size_t bytes) {
    block_.add(io_.messageRound(end), schedule::divideRoundingUp(bytes, plan_.sliceBytes) + 1);
  }

  WIGWAG_PROTOCOL void poisonOutput() {
    const std::size_t before =
        plan_.keptBytes == 0 ? plan_.poisonBytes : plan_.input - plan_.output;
    const std::size_t after = before + plan_.keptBytes;
    WIGWAG_NO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const std::size_t bytes = side == 0 ? before : plan_.poisonBytes - after;
      if (bytes > 0) block_.poison(plan_.output + side * after, bytes, plan_.poisonsWithNan);
    }
  }

  // A graph may be launched in any later epoch, whose calls could then read its output. The fences
  // pair with the load in FailureDomain::failedEpochs: a host that sees the call end sees the
  // cause.
  WIGWAG_PROTOCOL void failEpoch() {
    DomainPage& domain = *at_.domain;
    const Word epoch = plan_.ticket != 0 ? plan_.epoch : block_.load(domain.epoch);
    Word& cause = domain.causeOf(epoch);
    block_.fenceForHost();
    if (block_.load(cause) != 0) return;  // its hold may have been cleared by now
    block_.store(domain.holdOf(epoch), 1);
    block_.fenceForHost();
    block_.store(cause, at_.numberInDomain);
    block_.fenceForHost();
  }

  // `number` is 0 unless there are times to report.
  WIGWAG_PROTOCOL void tellHost(Word number, Word started) {
    HostControl& control = at_.control();
    if (WIGWAG_RARELY(launch_.endsInTask)) return leaveEndToTask(number, started);
    block_.store(counters_.running, 0);
    block_.store(counters_.owner, 0);
    // A call on another stream may start as soon as it sees the ticket.
    if (plan_.ticket != 0) block_.releaseToDevice();
    // After the fence, which would wait for these stores to cross the bus. Before the ticket, after
    // which the simulated device may free the workspace. CUDA frees it only once the kernel has
    // ended.
    if (kIsTimed && number != 0)
      io_.reportTimes(number, started, plan_.isMessage() || plan_.isCounted);
    if (plan_.ticket != 0) block_.store(control.ticket, plan_.ticket);
  }

  WIGWAG_PROTOCOL void leaveEndToTask(Word number, Word started) {
    if (kIsTimed && number != 0) io_.reportTimes(number, started, plan_.isCounted);
    const auto addressOf = [](Word& word) { return reinterpret_cast<Address*>(&word); };
    counters_.reduceTasks[0].end = {addressOf(counters_.running), addressOf(counters_.owner),
                                    addressOf(at_.control().ticket), plan_.ticket};
  }

  Primitives<Block, Algorithm::kScope> io_;
  Block& block_;
  const KernelLaunch& launch_;
  const KernelPlan& plan_;
  const Addresses& at_;
  Counters& counters_;
};

// Each algorithm gets code of its own, so that a small call runs few instructions.
template <class Block>
WIGWAG_PROTOCOL void runLaunch(Block& block, const KernelLaunch& launch) {
  withAlgorithm(launch.plan.algorithm, [&](auto algorithm) __attribute__((always_inline)) {
    KernelLoop<Block, decltype(algorithm)>(block, launch).run();
  });
}

}  // namespace wigwag::detail::gpu::protocol
