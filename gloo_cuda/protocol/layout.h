#pragma once

// The memory through which kernels, peers and host threads communicate. It all starts as zeros.
//
// The *peers* are those who take part in a kernel's barriers, this rank included. They are the
// ranks of the group, except on the proxy path, where they are one rank's kernel and its proxy.
// Each has an *area* that the others can read: an AreaHeader, and then its two slots. A call may
// use larger slots in their place, which the group has leased (group/slot_lease.h).

#include <cstddef>
#include <cstdint>

#include "gloo_cuda/protocol/plan.h"
#include "gloo_cuda/protocol/reduce_task.h"

namespace wigwag::detail::gpu::protocol {

// A larger group takes the proxy path.
inline constexpr int kMaxPeers = 32;

// The peers of the proxy path.
inline constexpr int kKernelPeer = 0;
inline constexpr int kProxyPeer = 1;

// The most ranks or buffers that one reduction reads.
inline constexpr int kMaxSources = kMaxPeers;
static_assert(kMaxSources <= ReduceTask::kMaxOperands);

// A peer's flags for a series of barriers, whose *rounds* count on from call to call. Only that
// peer writes them. No peer gets more than one round ahead of another, so two, used in turn,
// suffice.
using SyncFlags = Word[2];

// A flag holds the round, and a stamp of the call that its writer is in.
inline constexpr int kStampBits = 24;

constexpr Word flagFor(Word round, Word stamp) {
  return (round + 1) << kStampBits | stamp >> (64 - kStampBits);
}

constexpr bool isSameRound(Word flag, Word other) { return (flag ^ other) >> kStampBits == 0; }

// A plan for messages has barriers at two *ends*: with its destination, and with its source. A
// collective's barriers count as end 0.
inline constexpr int kSending = 0;
inline constexpr int kReceiving = 1;
inline constexpr int kEnds = 2;

struct AreaHeader {
  SyncFlags flags;
  Word input;  // these four are for ZeroCopyAlgorithm
  Word output;
  Word table;
  Word withdrawn;  // when, in nanoseconds
  alignas(128) SyncFlags messageFlags[kEnds][kMaxPeers];
};

inline constexpr std::size_t kHeaderBytes = 4096;
static_assert(2 * sizeof(AreaHeader) <= kHeaderBytes, "a proxy's header shares its kernel's page");

enum DeviceError : Word {
  kNoError,
  kStopped,  // because of a failure elsewhere
  kTimedOut,
  kMismatched,
  kPeerLeft,
  kOverlapped,   // two calls of one rank ran at once
  kEpochFailed,  // another call of the failure domain had failed before this one started
};

// The bytes that two ranks of an alltoallv have for one part.
struct PairCounts {
  int sender = 0;
  int receiver = 0;
  Word sent = 0;
  Word expected = 0;
};

// Why a rank's first failed call did so.
struct DeviceReport {
  Word error;         // a DeviceError; written last
  Word number;        // of the collective, from 1
  Word peers;         // one bit for each that was missing, or that disagreed
  PairCounts counts;  // they differ if that is why
  KernelPlan plan;
};

// When a call ran, for the job's status. A kernel writes it when the call ends, and when it begins
// to wait for long. The times are the device's.
struct CallTimes {
  Word number;  // from 1. For a message it counts plans.
  Word ended;   // the same number, once it has
  Word started;
  Word latest;  // when this was written
  Word what;    // the first word of a signature, or a destination above a source
  Word count;   // of a message, the bytes sent
  Word receiveBytes;
  Word waitingEnd;
};

// How far a rank's calls on the NCCL path have come, as counts of them. See nccl/nccl_path.h.
struct NcclProgress {
  Word begun;
  Word ended;
  Word doorbell;               // which call has begun last, if a kernel began it
  alignas(128) Word verified;  // only the host writes it
};

// A rank's part in a SlotLease. Only hosts use it.
struct LeaseWords {
  Word state;   // of the whole group; only the first rank's is used
  Word offset;  // in its pool, of the pair that this rank has offered last
  Word calls;   // that it has enqueued
  Word ticket;  // of the last of those
};

// What a rank's kernels and its host threads share, in pinned memory.
struct HostControl {
  // A stream that must not spin waits until these *gates* are 0. Only this rank closes one. Anyone
  // may open one at any time, since the kernel behind it looks at the flags again.
  alignas(128) Word gates[kEnds];

  // A blocked caller waits until these are 0. It must never launch a kernel that waits, so only
  // this rank's kernels write them.
  Word holds[kEnds];

  // From the host, to end a wait.
  alignas(128) Word stop;  // a DeviceError
  Word departed;           // one bit for each peer that has left
  Word timeoutNanoseconds;
  Word hasReleased;  // for the peers: this rank no longer uses their areas

  // For the host.
  alignas(128) Word ticket;  // of the last plan that has ended
  NcclProgress nccl;

  alignas(128) LeaseWords lease;

  // For the peers' error messages: the signature of the collective that was enqueued last.
  alignas(128) Word enqueued[std::tuple_size_v<call::Signature::Words>];

  // The latest ones, each at its number modulo the length.
  alignas(128) CallTimes collectiveTimes[64];
  CallTimes messageTimes[16];

  alignas(128) DeviceReport report;
  alignas(128) KernelPlan doorbell;  // for the proxy: the call that the device has reached
};

// What the groups of a CudaFailureDomain share, in pinned memory.
struct DomainPage {
  static constexpr int kEpochs = 511;

  // 0, or the number of a group whose call has failed in that epoch. Kernels of several groups may
  // write one at once, and any of their numbers will do. The host clears one just before its epoch.
  constexpr Word& causeOf(Word ofEpoch) { return causes[ofEpoch % kEpochs]; }

  // Not 0 while the epoch's calls on the NCCL path must not begin. It is set before the cause.
  constexpr Word& holdOf(Word ofEpoch) { return holds[ofEpoch % kEpochs]; }

  Word epoch;  // only the host writes it
  Word causes[kEpochs];
  alignas(4096) Word holds[kEpochs];
};

inline constexpr int kFinishCounters = 64;

// A phase leaves a reduce task for each slice that it reads.
inline constexpr int kMaxReduceTasks = 2;

// A rank's own counters, in device memory, where a graph's replay finds them up to date.
struct Counters {
  Word failed;
  Word round;
  Word collectives;
  Word calls;
  Word collectiveStarted;  // a time, from the first plan of a collective to its last, or else 0
  Word messageStarted;
  alignas(128) Word running;
  Word owner;  // the serial of the plan that is running
  alignas(128) Word arrivedBlocks;
  Word finishedBlocks[kFinishCounters];  // by serial, so that plans that overlap count apart
  alignas(128) Word lastBarrier;         // that the first block has seen complete, for the others
  Word messageRounds[kEnds][kMaxPeers];
  alignas(128) ReduceTask reduceTasks[kMaxReduceTasks];  // all empty between two phases
};

// Where a rank's kernels find all that. Fixed at set-up.
struct Addresses {
  int rank = 0;
  int size = 1;
  int self = 0;  // among the peers: the rank, or kKernelPeer
  int peers = 1;
  bool isOneContext = false;  // no flag or slot is seen outside this CUDA context
  bool isOnHost = false;      // the areas lie across the bus
  std::size_t slotBytes = 0;
  Counters* counters = nullptr;
  // What does not fit a KernelPlan: the bounds of an uneven call's parts, the addresses of
  // replicas, or a StridedLayout.
  Word* table = nullptr;
  Word* proxyTable = nullptr;       // the proxy's copy
  HostControl* controls = nullptr;  // by peer
  DomainPage* domain = nullptr;     // null outside a failure domain
  Word numberInDomain = 0;
  std::byte* areas[kMaxPeers] = {};
  std::byte* slots[kMaxPeers] = {};  // the first of each peer's two

  constexpr void setArea(int peer, std::byte* area) {
    areas[peer] = area;
    slots[peer] = area + kHeaderBytes;
  }

  constexpr HostControl& control() const { return controls[self]; }
  WIGWAG_PROTOCOL AreaHeader& header(int peer) const {
    return *reinterpret_cast<AreaHeader*>(areas[peer]);
  }
  constexpr std::byte* slot(int peer, Word round) const {
    return slots[peer] + (round & 1) * slotBytes;
  }

  // Only under ZeroCopyAlgorithm can it be another peer's strided array.
  WIGWAG_PROTOCOL Operand operandAt(const std::byte* address) const {
    if (!isStrided(address)) return {reinterpret_cast<Word>(address), nullptr};
    const int owner = ownerOfStrided(address);
    const Word layout = owner == self ? reinterpret_cast<Word>(table) : header(owner).table;
    return {offsetOfStrided(address), reinterpret_cast<const StridedLayout*>(layout)};
  }

  // For one thread of a launch.
  WIGWAG_PROTOCOL ReduceTask& emptyTask() const {
    return counters->reduceTasks[counters->reduceTasks[0].bytes == 0 ? 0 : 1];
  }

  // Of more than kMaxSources, which are evenly spaced, only that many are listed.
  WIGWAG_PROTOCOL void describe(ReduceTask& task, const std::byte* const* sources, int sourceCount,
                                std::byte* const* targets, int targetCount,
                                std::size_t bytes) const {
    task.bytes = bytes;
    task.spacing = sourceCount > kMaxSources ? sources[1] - sources[0] : 0;
    task.sourceCount = sourceCount;
    task.targetCount = targetCount;
    WIGWAG_NO_UNROLL
    for (int i = 0; i < sourceCount && i < kMaxSources; ++i)
      task.sources[i] = operandAt(sources[i]);
    WIGWAG_NO_UNROLL
    for (int i = 0; i < targetCount; ++i) task.targets[i] = operandAt(targets[i]);
  }
};

// The kernel's argument: a plan, and how much of it this launch runs.
struct KernelLaunch {
  enum class Kind : std::uint8_t {
    kWhole,         // all phases, spinning in between
    kPhase,         // one phase
    kPhaseAndWait,  // one phase and the barrier after it, so that the next launch need not spin
    kGated,         // one phase, after which the gates are closed until the next one can start
    kProbe,         // nothing but another look at the barrier after `phase`
  };

  // A phase takes two launches if a user's reduction must run after its data has been read and
  // before its signal, or if it refills the slots that it has read.
  enum class Stage : std::uint8_t { kBoth, kData, kSignal };

  KernelPlan plan;
  Kind kind = Kind::kWhole;
  Stage stage = Stage::kBoth;
  bool mayStartEarly = false;  // and wait on the GPU for the kernel before it to end
  bool endsInTask = false;     // the first reduce task runs next, and tells the host of the end
  std::uint32_t phase = 0;
  Addresses at;
};

}  // namespace wigwag::detail::gpu::protocol
