#include "gloo_cuda/devices/host_block.h"

#include <array>
#include <cstring>

#include "core/clock.h"
#include "core/reduce/reducer.h"
#include "gloo_cuda/devices/host_operands.h"
#include "gloo_cuda/protocol/kernel_loop.h"

namespace wigwag::detail::gpu::devices {
namespace {

// The `Block` of protocol/primitives.h, with one thread. Its atomics are sequentially consistent,
// so it needs no fences.
class HostBlock {
 public:
  HostBlock(const KernelLaunch& launch, int index, int blocks,
            const std::function<void()>& beforeAccess)
      : plan_(launch.plan),
        at_(launch.at),
        index_(index),
        blocks_(blocks),
        beforeAccess_(beforeAccess) {}

  static int thread() { return 0; }
  static int threads() { return 1; }
  int index() const { return index_; }
  int count() const { return blocks_; }

  static void sync() {}
  static bool syncAny(bool condition) { return condition; }
  static void release() {}
  static void releaseToDevice() {}
  static void fenceForDevice() {}
  static void fenceForHost() {}

  Word load(const Word& word) const { return access(word).load(); }
  Word peek(const Word& word) const { return load(word); }
  void store(Word& word, Word value) const { access(word).store(value); }
  Word claim(Word& word, Word value) const {
    Word old = 0;
    access(word).compare_exchange_strong(old, value);
    return old;
  }
  Word add(Word& word, Word value) const { return access(word).fetch_add(value); }

  static Word now() { return Clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }
  static void pause() { Clock::sleepFor(timing::kMemoryPoll.shortest); }

  const std::byte** sources() { return sources_.data(); }
  std::byte** targets() { return targets_.data(); }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, unsigned /*skew*/) const {
    const schedule::Extent own = ownRangeOf(bytes);
    if (own.bytes > 0 && to != from) copyOnHost(at_.operandAt(to), at_.operandAt(from), own);
  }

  void scale(std::byte* to, const std::byte* from, std::size_t bytes) const {
    const schedule::Extent own = ownRangeOf(bytes);
    if (own.bytes == 0) return;
    reducer().prepare(to + own.offset, from + own.offset, own.bytes / elementSize());
  }

  void combine(int sources, int targets, std::size_t bytes) const {
    protocol::ReduceTask own;
    protocol::ReduceTask& task = plan_.custom != nullptr && index_ == 0 ? at_.emptyTask() : own;
    at_.describe(task, sources_.data(), sources, targets_.data(), targets, bytes);
    if (plan_.custom == nullptr) reduceOnHost(task, reducer(), ownRangeOf(bytes));
  }

  void poison(std::byte* to, std::size_t bytes, bool withOnes) const {
    const protocol::Operand output = at_.operandAt(to);
    const std::size_t run = output.layout != nullptr ? output.layout->runBytes : bytes;
    for (std::size_t done = 0; done < bytes; done += run) {
      std::memset(output.at(done), withOnes ? 0xff : 0, run);
    }
  }

 private:
  std::atomic_ref<Word> access(const Word& word) const {
    if (beforeAccess_) beforeAccess_();
    return std::atomic_ref(const_cast<Word&>(word));
  }

  schedule::Extent ownRangeOf(std::size_t bytes) const {
    if (beforeAccess_) beforeAccess_();
    return schedule::Extent{0, bytes}.slice(
        index_,
        schedule::roundUp(schedule::divideRoundingUp(bytes, blocks_), protocol::kPackBytes));
  }

  std::size_t elementSize() const { return sizeOf(plan_.signature.type); }

  reduce::Reducer reducer() const {
    return {plan_.signature.type, elementSize(), plan_.reduction(), plan_.contributions};
  }

  const KernelPlan& plan_;
  const protocol::Addresses& at_;
  int index_;
  int blocks_;
  const std::function<void()>& beforeAccess_;
  std::array<const std::byte*, protocol::kMaxSources> sources_{};
  std::array<std::byte*, protocol::kMaxSources> targets_{};
};

}  // namespace

void runBlockOnHost(const KernelLaunch& launch, int index, int blocks,
                    const std::function<void()>& beforeAccess) {
  HostBlock block(launch, index, blocks, beforeAccess);
  if (!protocol::ShortAllreduce::serves(launch)) return protocol::runLaunch(block, launch);
  protocol::KernelLoop<HostBlock, protocol::ShortAllreduce>(block, launch).runInOneStep();
}

}  // namespace wigwag::detail::gpu::devices
