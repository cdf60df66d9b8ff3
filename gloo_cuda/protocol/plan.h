#pragma once

// The headers of this folder are the GPU protocol. They are compiled into the kernel, and into the
// host's code and the test device, so they name nothing of CUDA's.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "communicator/layout.h"
#include "communicator/signature.h"

#if defined(__CUDACC__)
#define WIGWAG_PROTOCOL __device__ __forceinline__
#define WIGWAG_NO_UNROLL _Pragma("unroll 1")
#else
#define WIGWAG_PROTOCOL inline
#define WIGWAG_NO_UNROLL
#endif

#define WIGWAG_RARELY(condition) __builtin_expect(condition, false)

namespace wigwag::detail::gpu {

using Word = std::uint64_t;

// A call is a row of phases, in which a rank moves data, with a meeting between each two. The
// scheme says what moves in each phase, and who meets.
enum class Scheme : std::uint8_t {
  kOneShot,    // every rank reads what it needs from the others' slots
  kSwap,       // the same for two ranks, with two windows to a meeting
  kTwoShot,    // an allreduce in which each rank reduces one piece, and the others fetch that
  kZeroCopy,   // ranks of one CUDA context use each other's buffers
  kPair,       // one message out and one in, through the senders' slots
  kRelay,      // a host thread runs the collective on this rank's slots
  kRelayPair,  // the same for one message out and one in
  kLocal,      // no other rank takes part
};

// NCCL runs between two barriers, which compare the ranks' calls and tell that all went well.
enum class Handover : std::uint8_t { kNone, kBegins, kEnds };

inline constexpr int kNobody = -1;

// Data is cut at multiples of this, which holds whole elements of any built-in type.
inline constexpr std::size_t kPackBytes = 16;

// Everything about one call, by value, so that a graph can replay it with no help from the host.
struct Plan {
  Signature signature;
  Word stamp = 0;
  Word serial = 0;  // unique among a rank's plans, and never 0
  Word ticket = 0;  // counts a rank's plans, from 1; 0 in a graph

  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t partBytes = 0;   // of the largest part
  std::size_t spoilBytes = 0;  // how much of the output a failure fills with NaN

  // A phase handles `window` bytes of each part.
  std::size_t window = 0;
  std::uint32_t windows = 0;
  std::uint32_t meetings = 0;

  // Only for messages.
  std::size_t sendBytes = 0;
  std::size_t receiveBytes = 0;
  int destination = kNobody;
  int source = kNobody;

  // Only for a user's reduction: see order.h. The pointer is good while the call is being enqueued.
  const Reduction* custom = nullptr;
  std::uint32_t elementSize = 1;

  double factor = 1;         // of a premultiplied sum
  double contributions = 1;  // what an average divides by
  int replicas = 0;          // for Scheme::kLocal: how many inputs the table lists, if not `input`
  Scheme scheme = Scheme::kLocal;
  Handover handover = Handover::kNone;
  bool isUneven = false;        // the table holds the bounds of the parts
  bool isCounted = true;        // not if a later plan ends the same collective
  bool isAmongLeaders = false;  // relayed between the hosts' first ranks only

  constexpr bool isMessage() const {
    return scheme == Scheme::kPair || scheme == Scheme::kRelayPair;
  }
  constexpr bool isRelayed() const {
    return scheme == Scheme::kRelay || scheme == Scheme::kRelayPair;
  }
  constexpr bool isReduction() const { return reduces(signature.collective); }
  constexpr bool premultiplies() const {
    return isReduction() && signature.op == ReduceOp::kPremultipliedSum;
  }

  // The reciprocal is then exact, and multiplying is much faster than dividing.
  constexpr bool dividesByPowerOfTwo() const {
    return std::bit_cast<Word>(contributions) << 12 == 0;
  }

  constexpr bool leavesOrders() const { return custom != nullptr && partBytes > 0; }

  // The most of `bytes` that is whole elements and, if there is room, whole packs.
  constexpr std::size_t wholeElementsIn(std::size_t bytes) const {
    const std::size_t both = std::lcm<std::size_t>(elementSize, kPackBytes);
    return bytes - bytes % (bytes >= both ? both : elementSize);
  }

  Reduction reduction() const {
    return premultiplies() ? Reduction::premultipliedSum(factor) : Reduction(signature.op);
  }

  // Whether the input holds a part for each rank, and the output a part from each rank.
  constexpr bool scatters() const {
    return is(Collective::kReduceScatter) || is(Collective::kScatter) || is(Collective::kAlltoall);
  }
  constexpr bool gathers() const {
    return is(Collective::kAllgather) || is(Collective::kGather) || is(Collective::kAlltoall);
  }

  // Whether `rank` has an input, and an output.
  constexpr bool gives(int rank) const {
    return !(is(Collective::kBroadcast) || is(Collective::kScatter)) || rank == signature.root;
  }
  constexpr bool takes(int rank) const {
    return !(is(Collective::kReduce) || is(Collective::kGather)) || rank == signature.root;
  }

  constexpr bool is(Collective collective) const { return signature.collective == collective; }

  // How many windows a relayed call's output trails its input. With two, the GPU copies while the
  // host thread works.
  constexpr std::uint32_t relayLag() const { return windows > 1 ? 2 : 1; }
};

constexpr bool isFloating(DataType type) {
  return type >= DataType::kFloat8E4M3 && type <= DataType::kComplex128;
}

constexpr std::size_t roundUp(std::size_t value, std::size_t unit) {
  return divideRoundingUp(value, unit) * unit;
}

// How many of `total` bytes lie in the `length` bytes from `start` on.
constexpr std::size_t overlapOf(std::size_t total, std::size_t start, std::size_t length) {
  return start >= total ? 0 : std::min(total - start, length);
}

}  // namespace wigwag::detail::gpu
