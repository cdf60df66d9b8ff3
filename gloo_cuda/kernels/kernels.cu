#include "gloo_cuda/kernels/combine.cuh"
#include "gloo_cuda/kernels/kernels.h"
#include "gloo_cuda/kernels/packs.cuh"
#include "gloo_cuda/kernels/words.cuh"
#include "gloo_cuda/protocol/kernel_loop.h"
#include "gloo_cuda/protocol/message_copy.h"

namespace wigwag::detail::gpu::kernels {
namespace {

using protocol::KernelLaunch;
using protocol::KernelPlan;
using protocol::Word;

constexpr int kShortSumPacks = 2;

// Negates the exponent.
__device__ float reciprocalOf(double powerOfTwo) {
  return __int_as_float(0x7f000000 - __float_as_int(static_cast<float>(powerOfTwo)));
}

// A kernel that may start early touches no global memory before this. It must never read through
// `__restrict__` or `__ldg` either, since the compiler may move such loads in front of it.
__device__ void awaitEarlierKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The part of a `Block` that needs no launch.
struct BasicBlock {
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kBlockThreads; }
  __device__ static int index() { return blockIdx.x; }
  __device__ static int count() { return gridDim.x; }

  __device__ static void sync() { __syncthreads(); }
  __device__ static bool syncAny(bool condition) { return __syncthreads_or(condition) != 0; }

  __device__ static Word load(const Word& word) { return loadAcquire(word); }
  __device__ static Word peek(const Word& word) { return loadRelaxed(word); }
  __device__ static void store(Word& word, Word value) { storeRelaxed(word, value); }
  __device__ static Word claim(Word& word, Word value) {
    return atomicCAS(reinterpret_cast<unsigned long long*>(&word), 0, value);
  }
  __device__ static Word add(Word& word, Word value) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(&word), value);
  }

  __device__ static void releaseToDevice() { kernels::releaseToDevice(); }
  __device__ static void fenceForDevice() { __threadfence(); }
  __device__ static void fenceForHost() { __threadfence_system(); }

  __device__ static Word now() { return nanosecondsNow(); }
  __device__ static void pause() {}
};

// The `Block` of protocol/primitives.h.
class CudaBlock : public BasicBlock {
 public:
  __device__ CudaBlock(const KernelLaunch& launch, Operands& buffers)
      : launch_(launch), buffers_(buffers) {}

  __device__ void release() const {
    launch_.at.isOneContext ? releaseToDevice() : releaseToSystem();
  }

  __device__ const std::byte** sources() const { return buffers_.sources; }
  __device__ std::byte** targets() const { return buffers_.targets; }

  __device__ static void copy(std::byte* to, const std::byte* from, std::size_t bytes,
                              unsigned skew) {
    if (bytes == 0 || to == from) return;
    const unsigned all = threadsInGrid();
    copyPacks(to, from, bytes,
              skew == 0 ? threadInGrid() : (threadInGrid() + all - skew % all) % all);
  }

  __device__ void scale(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (thread() == 0) {
      buffers_.sources[0] = from;
      buffers_.targets[0] = to;
    }
    apply({1, 1, launch_.plan.signature.type, ReduceOp::kSum, 1, launch_.plan.factor}, bytes);
  }

  __device__ void combine(int sources, int targets, std::size_t bytes) const {
    if (WIGWAG_RARELY(launch_.plan.custom != nullptr)) return leaveTask(sources, targets, bytes);
    const call::Signature& signature = launch_.plan.signature;
    Arithmetic how{sources, targets, signature.type, signature.op, 1, 1};
    if (how.op == ReduceOp::kAverage) {
      const double divisor = launch_.plan.contributions;
      if (isFloating(how.type) && launch_.plan.dividesByPowerOfTwo()) {
        how.factor = reciprocalOf(divisor);
      } else {
        how.divisor = divisor;
      }
    }
    if (how.op == ReduceOp::kAverage || how.op == ReduceOp::kPremultipliedSum) {
      how.op = ReduceOp::kSum;
    }
    if (how.type == DataType::kBool && how.op == ReduceOp::kSum) how.op = ReduceOp::kBitOr;
    apply(how, bytes);
  }

  __device__ static void poison(std::byte* to, std::size_t bytes, bool withOnes) {
    const unsigned bits = withOnes ? ~0U : 0U;
#pragma unroll 1
    for (std::size_t offset = thread() * kPackBytes; offset < bytes;
         offset += threads() * kPackBytes) {
      storePack(to, offset, bytes, {bits, bits, bits, bits});
    }
  }

 private:
  __device__ void leaveTask(int sources, int targets, std::size_t bytes) const {
    const protocol::Addresses& at = launch_.at;
    sync();
    if (index() == 0 && thread() == 0) {
      at.describe(at.emptyTask(), buffers_.sources, sources, buffers_.targets, targets, bytes);
    }
    sync();
  }

  __device__ void apply(Arithmetic how, std::size_t bytes) const {
    sync();
    combinePacks(buffers_, how, bytes);
    sync();
  }

 protected:
  const KernelLaunch& launch_;
  Operands& buffers_;
};

// For the calls of shortSumKernel. It has no code for anything else.
template <class Format>
class SumBlock : public CudaBlock {
 public:
  using CudaBlock::CudaBlock;

  __device__ static void copy(std::byte* to, const std::byte* from, std::size_t bytes, unsigned) {
    copyAligned<kShortSumPacks>(to, from, bytes, threadInGrid());
  }

  __device__ void combine(int sources, int targets, std::size_t bytes) const {
    const KernelPlan& plan = launch_.plan;
    const float factor =
        plan.signature.op == ReduceOp::kAverage ? reciprocalOf(plan.contributions) : 1;
    sync();
    sumAligned<Format, kShortSumPacks>(buffers_, {sources, targets, {}, {}, 1, factor}, bytes);
  }
};

template <class Format>
__global__ void __launch_bounds__(kBlockThreads, 2)
    wigwagShortSum(const __grid_constant__ KernelLaunch launch) {
  __shared__ Operands buffers;
  awaitEarlierKernel();
  SumBlock<Format> block(launch, buffers);
  protocol::KernelLoop<SumBlock<Format>, protocol::ShortAllreduce>(block, launch).runInOneStep();
}

__global__ void __launch_bounds__(kBlockThreads, 2)
    wigwagCall(const __grid_constant__ KernelLaunch launch) {
  __shared__ Operands buffers;
  if (threadIdx.x == 0) addressesOfBlock() = &launch.at;
  awaitEarlierKernel();
  CudaBlock block(launch, buffers);
  protocol::runLaunch(block, launch);
}

// The `Block` of protocol/message_copy.h. Its addresses only say how to copy a strided array.
struct MessageBlock : BasicBlock {
  __device__ static Word share(const Word& word) {
    __shared__ Word value;
    if (thread() == 0) value = load(word);
    sync();
    return value;
  }

  __device__ void copy(std::byte* to, const std::byte* from, std::size_t bytes,
                       bool crossesBus) const {
    if (thread() == 0) at.isOnHost = crossesBus;
    sync();
    if (bytes > 0) copyPacks(to, from, bytes, threadInGrid());
  }

  protocol::Addresses& at;
};

__global__ void __launch_bounds__(kBlockThreads, 2)
    wigwagMessage(const __grid_constant__ protocol::MessageCopy copy) {
  __shared__ Word storage[sizeof(protocol::Addresses) / sizeof(Word)];
  MessageBlock block{{}, *reinterpret_cast<protocol::Addresses*>(storage)};
  if (threadIdx.x == 0) {
    block.at.self = 0;
    block.at.table = reinterpret_cast<Word*>(const_cast<protocol::StridedLayout*>(&copy.layout));
    addressesOfBlock() = &block.at;
  }
  protocol::runMessageCopy(block, copy);
}

__global__ void wigwagUpload(const __grid_constant__ Upload upload) {
  if (upload.to != nullptr) upload.to[threadIdx.x] = upload.words[threadIdx.x];
}

__device__ void awaitFlag(const FlagStep& step, Word value) {
  const Word began = nanosecondsNow();
  bool givesUp = false;
  for (unsigned polls = 1; loadAcquire(*step.flag) < value; ++polls) {
    if (givesUp) {
      if (step.failed != nullptr) storeRelaxed(*step.failed, 1);
      return;
    }
    if (polls % 16 != 0) continue;
    const Word now = nanosecondsNow();
    givesUp = (now > began && now - began > step.timeoutNanoseconds) ||
              (step.abort != nullptr && loadAcquire(*step.abort) != 0);
  }
}

__global__ void wigwagFlag(const FlagStep step) {
  const Word value = step.sequence != nullptr ? *step.sequence : step.value;
  if (step.kind == FlagStep::Kind::kWait) return awaitFlag(step, value);
  // Pairs with an acquiring load by the host, or in awaitFlag.
  if (step.kind == FlagStep::Kind::kWrite) releaseToSystem();
  storeRelaxed(*step.flag, step.kind == FlagStep::Kind::kWrite ? value : value + 1);
}

}  // namespace

const void* callKernel() { return reinterpret_cast<const void*>(&wigwagCall); }

const void* shortSumKernel(DataType type) {
  const auto kernel = type == DataType::kFloat32    ? &wigwagShortSum<Native<float>>
                      : type == DataType::kBFloat16 ? &wigwagShortSum<BrainFloat>
                      : type == DataType::kFloat16  ? &wigwagShortSum<Half>
                                                    : nullptr;
  return reinterpret_cast<const void*>(kernel);
}

const void* messageKernel() { return reinterpret_cast<const void*>(&wigwagMessage); }
const void* uploadKernel() { return reinterpret_cast<const void*>(&wigwagUpload); }
const void* flagKernel() { return reinterpret_cast<const void*>(&wigwagFlag); }

}  // namespace wigwag::detail::gpu::kernels
