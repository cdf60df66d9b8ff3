#pragma once

// The GPU protocol: what a kernel does for one call. These headers are compiled into the kernel,
// and also for ranks with host buffers and the tests' simulated device, so they use nothing of
// CUDA.
//
// A call is a series of *phases*, in which a rank moves data, with a barrier between each two. Data
// passes through *slots*, two blocks of staging memory for each rank, one *slice* at a time.
// KernelLoop runs the phases. The call's algorithm (algorithm.h) says what moves in each, in terms
// of the Primitives.

#include <bit>
#include <cstddef>
#include <cstdint>

#include "algorithms/schedule/geometry.h"
#include "communicator/call/signature.h"

#if defined(__CUDACC__)
#define WIGWAG_PROTOCOL __device__ __forceinline__
#define WIGWAG_NO_UNROLL _Pragma("unroll 1")
#else
#define WIGWAG_PROTOCOL inline
#define WIGWAG_NO_UNROLL
#endif

#define WIGWAG_RARELY(condition) __builtin_expect(condition, false)

namespace wigwag::detail::gpu::protocol {

using Word = std::uint64_t;

// algorithms.h maps each of these to its struct.
enum class KernelAlgorithm : std::uint8_t {
  kOneShot,
  kSwap,
  kTwoShot,
  kZeroCopy,
  kAlltoallv,
  kMessage,
  kProxyCollective,
  kProxyMessage,
  kLocal,
  kNcclBegin,
  kNcclEnd,
};

inline constexpr int kNoPeer = -1;

inline constexpr std::size_t kPackBytes = schedule::DeviceSlicing::kPackBytes;

// What the two sides of a message must agree on.
struct MessageSignature {
  Word bytes = 0;
  Word typeLabel = 0;

  friend constexpr bool operator==(MessageSignature, MessageSignature) = default;
};

// Everything about one call, by value, so that a graph can replay it with no help from the host.
struct KernelPlan {
  call::Signature signature;  // set through setSignature
  Word stamp = 0;
  Word serial = 0;  // unique among a rank's plans, and never 0
  Word ticket = 0;  // counts a rank's plans, from 1; 0 in a graph
  Word epoch = 0;   // of the failure domain, when the plan was enqueued

  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t partBytes = 0;  // of the largest part

  // A failure poisons this much of the output, but leaves `keptBytes` at `input` alone: the rank's
  // own part of a gather in place, which may be its only copy.
  std::size_t poisonBytes = 0;
  std::size_t keptBytes = 0;

  // Each part is cut into `slices` of `sliceBytes`.
  std::size_t sliceBytes = 0;
  std::uint32_t slices = 0;
  std::uint32_t barriers = 0;

  // Only for messages.
  std::size_t sendBytes = 0;
  std::size_t receiveBytes = 0;
  std::uint32_t sendTypeLabel = 0;
  std::uint32_t receiveTypeLabel = 0;
  int destination = kNoPeer;
  int source = kNoPeer;

  // Only for a user's reduction: see reduce_task.h. The pointer is valid while the call is being
  // enqueued.
  const Reduction* custom = nullptr;
  std::uint32_t elementSize = 1;

  double factor = 1;         // of a premultiplied sum
  double contributions = 1;  // what an average divides by
  // For LocalAlgorithm: how many inputs it reduces. They lie `spacing` apart from `input` on, or
  // with no spacing the table lists them.
  std::size_t spacing = 0;
  int replicas = 0;
  KernelAlgorithm algorithm = KernelAlgorithm::kLocal;
  bool poisonsWithNan = false;  // or else with zeros, which are safe to use as indices
  bool isUneven = false;        // the table holds the bounds of the parts
  bool isCounted = true;        // it advances the count of collectives
  bool checksEpoch = true;      // false for a later step of a call that has begun

  // The collective's traits, copied so that a kernel need not look them up.
  bool reduces = false;
  bool inputHasParts = false;   // one for each rank
  bool outputHasParts = false;  // one from each rank
  bool onlyRootHasInput = false;
  bool onlyRootHasOutput = false;

  void setSignature(const call::Signature& ofCall) {
    const CollectiveTraits traits = traitsOf(ofCall.collective);
    // Parts whose counts the other ranks do not know have an algorithm of their own.
    const bool exchangesParts = traits.exchanges() && !traits.hasOwnCounts;
    signature = ofCall;
    reduces = traits.reduces;
    inputHasParts = traits.scatters() || exchangesParts;
    outputHasParts = traits.gathers() || exchangesParts;
    onlyRootHasInput = traits.input == BufferShape::kWholeAtRoot;
    onlyRootHasOutput = traits.output == BufferShape::kWholeAtRoot;
  }

  constexpr MessageSignature sent() const { return {sendBytes, sendTypeLabel}; }
  constexpr MessageSignature expected() const { return {receiveBytes, receiveTypeLabel}; }
  constexpr bool hasParts() const { return inputHasParts || outputHasParts; }
  constexpr bool hasInput(int rank) const { return !onlyRootHasInput || rank == signature.root; }
  constexpr bool hasOutput(int rank) const { return !onlyRootHasOutput || rank == signature.root; }

  // Several algorithms exist only for this collective.
  constexpr bool isAllreduce() const { return signature.collective == Collective::kAllreduce; }
  constexpr bool isMessage() const { return destination != kNoPeer || source != kNoPeer; }
  constexpr bool hasReduceTasks() const { return custom != nullptr && partBytes > 0; }
  constexpr bool premultiplies() const {
    return reduces && signature.op == ReduceOp::kPremultipliedSum;
  }

  // The reciprocal is then exact, and multiplying is much faster than dividing.
  constexpr bool dividesByPowerOfTwo() const {
    return std::bit_cast<Word>(contributions) << 12 == 0;
  }

  // Slice number `index` of a part or a message of `bytes`. Empty past its end.
  constexpr schedule::Extent sliceOf(std::size_t bytes, std::size_t index) const {
    return schedule::Extent{0, bytes}.slice(index, sliceBytes);
  }

  Reduction reduction() const {
    return premultiplies() ? Reduction::premultipliedSum(factor) : Reduction(signature.op);
  }
};

}  // namespace wigwag::detail::gpu::protocol
