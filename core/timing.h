#pragma once

// Every time constant of the library, with its reason, except the defaults in the public headers. A
// time here decides when to look again, when to give up or whom to suspect. None decides an order
// or a result.

#include <algorithm>
#include <chrono>

namespace wigwag::detail::timing {

using namespace std::chrono_literals;
using Duration = std::chrono::nanoseconds;

// Waiting (core/wait.h).

// A peer on another core answers within this time, so a wait begins by spinning.
inline constexpr Duration kSpin = 20us;
// After yielding for this long, the cost of being woken is small beside the wait, so it sleeps.
inline constexpr Duration kYield = 1ms;
// How long a thread sleeps instead of yielding, once its yields have lost whole time slices.
inline constexpr Duration kYieldPenalty = 100ms;
// How often a waiting thread calls Options::interruptCheck. Ctrl-C feels immediate at this rate.
inline constexpr Duration kInterruptInterval = 100ms;
// The longest single sleep. It keeps the timeouts of system calls from overflowing.
inline constexpr Duration kLongestSleep = 1h;
// The same while a test has replaced the clock, so that sleepers notice when it jumps.
inline constexpr Duration kLongestSleepInTests = 5ms;
// Stands for "no timeout", and is far from overflowing a deadline.
inline constexpr std::chrono::milliseconds kForever = 24h * 3650;

// How to poll for something that cannot wake a thread. Each sleep is the time waited so far over
// `divisor`, within the two bounds, so a short wait ends promptly and a long one costs little.
struct PollRate {
  Duration shortest;
  Duration longest;
  int divisor;

  constexpr Duration after(Duration waited) const {
    return std::min(std::max(waited / divisor, shortest), longest);
  }
};
// A word in memory, such as one that a GPU writes. A long wait costs about 1% of a core.
inline constexpr PollRate kMemoryPoll{20us, 1ms, 16};
// A store, which all ranks of a job poll at once.
inline constexpr PollRate kStorePoll{200us, 50ms, 4};

// Options (core/options.cc).

// A longer WIGWAG_TIMEOUT is cut to this, which can still be counted in nanoseconds.
inline constexpr std::chrono::milliseconds kLongestTimeoutOption = 3 * kForever;

// Stores (rendezvous/stores/, rendezvous/launch/).

// A live store answers within this time. It limits a probe, and a client's first try of an address.
inline constexpr std::chrono::milliseconds kStoreAnswerTime = 1s;
// Later tries get as long as the client has waited, up to this, so that a slow server gets through.
inline constexpr Duration kStoreLongestDial = 15 * kStoreAnswerTime;
// How long a client waits for the server to confirm that an on-disconnect key is cancelled.
inline constexpr Duration kStoreCancelTimeout = kStoreAnswerTime / 2;
// How often a store's name is resolved again: a scheduler may publish or move it late.
inline constexpr Duration kStoreResolveInterval = 1s;
// The server drops a connection that has not proved the secret by then.
inline constexpr Duration kStoreAuthTimeout = 10 * kStoreAnswerTime;
// A waiting rank polls many times a second, so a closing server drops a client that is this quiet.
inline constexpr std::chrono::milliseconds kStoreIdleTimeout = 3 * kStoreAnswerTime;
// The longest that a closing server waits for its clients. <wigwag/store.h> states it.
inline constexpr std::chrono::milliseconds kStoreLinger = 10s;
// Added to those two for each client, since many ranks poll less often, and may share few cores.
inline constexpr std::chrono::milliseconds kStoreExtraTimePerClient = 50ms;
// If ranks are missing and none has arrived for this long, they may be on other hosts: the port
// opens.
inline constexpr Duration kStoreLateListenDelay = 1s;
// How often the server checks its timeouts and that delay, while one of them is running.
inline constexpr std::chrono::milliseconds kStoreServerTick = 50ms;
// The server's pause after an error, since a listener stays ready while descriptors are short.
inline constexpr Duration kStoreErrorBackoff = kStoreServerTick / 5;
static_assert(kStorePoll.longest < kStoreIdleTimeout && kStoreIdleTimeout < kStoreLinger);

// The bootstrap (communicator/control/bootstrap.h).

// The more ranks poll one store, the less often each may. A rank pauses at least this long for each
// rank of the group.
inline constexpr Duration kBootstrapPausePerRank = 25us;
// The same for the time between two scans, which read more keys.
inline constexpr Duration kBootstrapScanPerRank = 16 * kBootstrapPausePerRank;
// Within that limit, how often a rank scans. A small group that is healthy is formed before the
// first scan.
inline constexpr PollRate kBootstrapScan{20ms, 100ms, 1};
// A rank that has had to stop listening writes its reason to the store. This is the time for that.
inline constexpr Duration kBootstrapSuspicionDelay = kInterruptInterval * 3 / 2;
// A running rank answers a query within this time, beside kBootstrapScanPerRank for each rank.
inline constexpr Duration kBootstrapAnswerTime = 700ms;
// A wrong rank or size is reported this long after the last answer, so that late ranks hear of it.
inline constexpr Duration kBootstrapStragglerWait = 2s;

// Connections (transport/connect/, transport/mesh/).

// Dials count their time in these ticks. It is also the head start of one address over the next.
inline constexpr Duration kDialTick = 100ms;
// A connection that has not authenticated itself by then is dropped. A real rank dials again.
inline constexpr Duration kHandshakeTimeout = 10s;
// The longest that a dial leaves an address alone, and so how soon it finds that an outage is over.
// Round trips must be shorter than this.
inline constexpr Duration kDialRetryInterval = 1s;
// The bounds of the time for a first dial, which is otherwise half of Options::timeout.
inline constexpr Duration kShortestDialTimeout = kDialRetryInterval;
inline constexpr Duration kLongestDialTimeout = 20s;
// A dial's timeout once it has met a failure that waiting will not mend, such as a wrong secret.
inline constexpr Duration kRefusedDialTimeout = 2s;
// A peer that answers no dial may be behind a NAT, so it is asked to dial back: first after this
// delay, and then at this interval.
inline constexpr Duration kReverseConnectDelay = 3 * kDialTick;
inline constexpr Duration kReverseConnectInterval = 3s;
// Keeps data in flight on a control connection, so that a cut path shows as a missing TCP ACK. The
// paths of links are checked at the same rate.
inline constexpr Duration kHeartbeatInterval = 500ms;
// Connections that nothing holds are closed once they have carried nothing for this long. Few
// training steps take as long, so few have to dial again.
inline constexpr Duration kUnusedTimeout = 5min;
// Longer than a kernel may delay an ACK. Past it, a silent peer is unreachable rather than frozen.
inline constexpr Duration kAckOverdue = 250ms;
// A path with no ACK for this long counts as cut. If that is wrong, it costs only a new connection.
inline constexpr Duration kPathTimeout = 1250ms;
static_assert(2 * kHeartbeatInterval + kPathTimeout + 5 * kDialTick < 3s,
              "traffic is promised to leave a dead path within 3 s");
// When and how often the kernel probes an idle connection. That keeps it in the tables of a NAT. It
// gives the connection up after as long again.
inline constexpr std::chrono::seconds kKeepAliveIdle = 5s;
inline constexpr std::chrono::seconds kKeepAliveInterval = 1s;
// How long a dial has to contradict an end of file, before that counts as the peer's death.
inline constexpr Duration kDeathConfirmation = 5 * kDialTick;
// An end of file on the idle connection is forgotten if the control connection lasts this long.
inline constexpr Duration kEndOfFileExpiry = 2 * (kHeartbeatInterval + kPathTimeout);
// An outage that lasts this long is worth a warning before it is over.
inline constexpr Duration kOutageWarning = 10s;
// A new link that has moved nothing must last this long before its outage counts as over.
inline constexpr Duration kLinkStableTime = 2 * (kHeartbeatInterval + kPathTimeout);
// How often a link that has lost a path is made anew, to see whether that path is back.
inline constexpr Duration kFailBackInterval = 30s;
// How long the report of a death waits for a link that the dead rank may have accepted and filled.
inline constexpr Duration kLinkAnswerAfterDeath = 3 * kDialTick;
// A goodbye is small, so a peer that cannot take it in this time is not listening.
inline constexpr std::chrono::milliseconds kGoodbyeTimeout = 1s;
static_assert(kAckOverdue < kHeartbeatInterval && kPathTimeout < kKeepAliveIdle);

// Striping (transport/tcp/).

// The kernel counts a socket's busy time in its own ticks, which may be this far apart.
inline constexpr std::chrono::microseconds kKernelTick = 4ms;
// A shorter sample of a stripe's rate would show mostly that rounding.
inline constexpr std::chrono::microseconds kStripeSample = 25 * kKernelTick;

// RDMA (transport/verbs/).

// A device repeats a write that is not acknowledged after 4.096 us * 2^20, NCCL's default. With 6
// retries that rides out 30 s of a flap or of pause frames. 7 would mean "for ever" to Soft-RoCE.
inline constexpr int kRdmaAckTimeoutExponent = 20;
inline constexpr int kRdmaRetries = 6;
// A device repeats a send that found no receive after 0.64 ms, which it knows by this code.
inline constexpr int kRdmaNotReadyDelayCode = 12;
// A new rail that has not acknowledged a probe by then is not used, or not with packets that large.
inline constexpr Duration kRdmaProbeTimeout = 2s;
// The kernel waits 1 s in each try for the peer's Ethernet address. ARP itself asks three times.
inline constexpr int kRdmaConnectTries = 3;
// How long a thread blocks for writes to be acknowledged, as when a failed call takes its buffer
// back. Then it breaks the link, which ends them, and the mesh makes another.
inline constexpr Duration kRdmaDrainTimeout = kPathTimeout;

// Flushing and closing links (communicator/mux/, communicator/context.cc).

// No event tells that the peer has acknowledged what was sent, so that is polled for.
inline constexpr PollRate kFlushPoll{1ms, 100ms, 8};
// How long a closing link waits for a peer that has been sent everything, and does not answer. A
// cut path is found sooner, so the peer is frozen.
inline constexpr Duration kLastAcknowledgementTimeout = 2 * kPathTimeout + kHeartbeatInterval;
// Links are closed in turns of this length, since a peer may first need a third rank's bytes.
inline constexpr Duration kCloseTurn = 5ms;
// The time for closing a link whose last bytes nobody is going to read.
inline constexpr std::chrono::milliseconds kCloseAfterFailure = 100ms;

// Groups and their set-up (communicator/context.cc, communicator/setup/).

// How often each group checks its own timers, on the mesh's thread.
inline constexpr Duration kGroupTick = 50ms;
// A wait for a connection also depends on things that cannot wake it, such as the store.
inline constexpr Duration kPeerEventPoll = 5ms;
// How often the leader of a grow writes its invitation again.
inline constexpr Duration kInvitationInterval = 100ms;
// Only the leader of a subgroup or of a grow can tell who is missing, so the others time out this
// much later.
inline constexpr std::chrono::milliseconds kSubgroupLeaderGrace = 2s;

// wigwag-doctor.

// How long it times each message size: enough round trips for a median.
inline constexpr Duration kDoctorSampleTime = 50ms;
// Its default timeout. A person is waiting for the answer.
inline constexpr std::chrono::milliseconds kDoctorTimeout = 60s;

// The control plane (communicator/control/, communicator/fault/).

// A rank's mesh thread answers within this time, unless the rank is stopped or starved. It decides
// whom to ask next and when to stop waiting for news. It never gets a rank left out by itself.
inline constexpr Duration kAnswerTime = 500ms;
// A diagnosis has had all the news that it will get soon, once there has been none for this long.
// It leaves time for the report that a rank has not answered.
inline constexpr Duration kDiagnosisQuiet = kAnswerTime + 4 * kGroupTick;
// A longer gap between two ticks counts only this much towards a rank's waits for others.
inline constexpr Duration kLongestRunningGap = 4 * kGroupTick;
// The steady rate of a rank's gossip. It is far more than a hop, so that news is merged on the way.
inline constexpr Duration kGossipInterval = 2ms;
// How often a rank shows its latest call to its neighbours.
inline constexpr Duration kCallProbeInterval = 150ms;
static_assert(kCallProbeInterval + kAnswerTime < 1s, "a mismatch is promised within 1 s");
// The answers of a diagnosis that has had no news for this long are too old for a new suspicion.
inline constexpr Duration kDiagnosisExpiry = 4 * kAnswerTime;
// How often survivors that wait for a busy rank check that the others still answer.
inline constexpr Duration kLivenessRoundInterval = 2s;
// A rank that has already made the others wait out a timeout has only so long to join them.
inline constexpr Duration kShrinkOverdueLimit = 1s;
// How often ranks that form their group look for its failure, which does not wake them.
inline constexpr PollRate kExchangePoll{10ms, kInterruptInterval, 4};

// Growing (communicator/admission.cc).

// How newcomers and rank 0 poll the store for each other. They are few, and a group waits for them.
inline constexpr PollRate kAdmissionPoll{200us, 5ms, 8};

// Pending calls (communicator/progress/, communicator/p2p/).

// While small receives keep being posted, the progress thread looks for them at this rate, and is
// not woken for each. That costs it under 1% of a core, and is the shortest sleep of poll(2).
inline constexpr Duration kLazyHandOverDelay = 1ms;
// How often stalled calls are compared with their timeouts, and how often one that is overdue is
// reported again, since a diagnosis holds only one suspicion.
inline constexpr Duration kStallCheckInterval = kAnswerTime / 5;

// A job's status (communicator/status/).

// "Lately" covers the last six of these: long enough for several training steps.
inline constexpr Duration kRecentPeriod = 10s;
// A rank tells its neighbours of a call that took this long. That bounds how many there are.
inline constexpr Duration kLongCall = 250us;
// How long a rank waits for all of its neighbours to tell of one call.
inline constexpr Duration kLatenessSettleTime = 3 * kCallProbeInterval;
// A neighbour that has not answered a query by then is reported as frozen or unreachable.
inline constexpr Duration kStatusAnswerTimeout = 2 * kAnswerTime;
// A query with no new report for this long has had all that it will get.
inline constexpr Duration kStatusQuiet = kStatusAnswerTimeout + kAnswerTime / 2;
static_assert(kStatusQuiet < 2s, "a frozen rank is promised to delay an answer by 2 s at most");
// How long a rank passes the reports of a query on. Thousands of ranks send theirs within it.
inline constexpr Duration kStatusQueryLifetime = 30s;
// How often a program that waits for the status makes sure that the rank it has asked still runs.
inline constexpr Duration kStatusPingInterval = kStatusAnswerTimeout / 5;
// A shorter wait is no stall. The ranks report at different moments, and must agree on a stall.
inline constexpr Duration kShortestStall = 1s;
// One delay of this length makes the status call a rank late.
inline constexpr std::chrono::duration<double> kStatusLongDelay = 5s;
// How often a rank compares its waits with WIGWAG_STALL_WARNING. Few ranks do so at one moment.
inline constexpr Duration kStallWarningTick = 500ms;
// Queries for a stall warning that come within this time compete, and one of them goes on.
inline constexpr Duration kStallWarningElection = 2 * kStatusAnswerTimeout;

// Collectives in shared memory (communicator/engines/shm_buffer.cc).

// A rank that has asked to be woken looks at the flags again after this long, by when a store that
// raced with its request is visible. It is the shortest sleep that poll(2) can time.
inline constexpr Duration kShmFirstRecheck = 1ms;
// It goes on looking at this rate, since nothing promises how soon a store becomes visible.
inline constexpr Duration kShmLastRecheck = 100ms;
static_assert(kShmFirstRecheck <= kShmLastRecheck);

// GPU calls (gloo_cuda/).

// How often a waiting kernel reads the host's words, each of which is a trip across the bus.
inline constexpr Duration kGpuHostPoll = 100us;
// How often the watchdog looks at a rank's kernels. It adds this much to the time to an error.
inline constexpr Duration kGpuWatchdogInterval = 10ms;
// How long a stream may stay blocked after a rank has gone before it is suspected of waiting for
// that rank. A call that does not need the rank moves on well within this time.
inline constexpr Duration kGpuDepartureGrace = 300ms;
// How long a failed kernel waits for the peers that may be using its buffers. Where kernels run one
// at a time those never come, and the stream must still be released within a second.
inline constexpr Duration kGpuWithdrawalTimeout = 500ms;
// How long the end of an NCCL communicator is waited for. It then goes on in the background, since
// it may need ranks that end theirs later.
inline constexpr Duration kGpuNcclEndTimeout = 1s;
// How often the ranks ask each other whether NCCL has set up. One whose NCCL has failed says so
// then.
inline constexpr Duration kGpuNcclSetUpInterval = 20ms;
static_assert(kGpuDepartureGrace + kGpuWithdrawalTimeout < 1s);

// Ranks that are threads (gloo_cuda/launch/launch_sequencer.h).

// A stream that was used this recently still has its hardware queue: the other streams cannot have
// gone through all of the queues since.
inline constexpr Duration kGpuQueueKept = 20us;
// How long a rank waits for its peers to reach a call. It covers a thread's wake-up, and keeps a
// call from blocking noticeably.
inline constexpr Duration kGpuSequencerTimeout = 2ms;
// How long a launch that another thread has begun takes to reach its hardware queue.
inline constexpr Duration kGpuLaunchLatency = 30us;

// The torch backend (python/backend/).

// A Ctrl-C that Python has not handled after this long aborts the groups that torch may wait for.
// Wigwag's own waits must get to handle it first.
inline constexpr Duration kTorchUnhandledCtrlC = 5 * kInterruptInterval;
// The timeout of CPU calls at the end of a program. sys.exit(1) looks like any other end, and the
// launcher must get to see its status.
inline constexpr std::chrono::milliseconds kPythonExitTimeout = 10s;
// How soon the calls that wait behind a blocked callback learn of a failure or of their timeout.
inline constexpr Duration kTorchOrderWatchInterval = 50ms;
// How often a CUDA call's own timeout is checked, and so how late it may take effect.
inline constexpr Duration kTorchCudaTimeoutInterval = 5ms;
// How long a CUDA message waits for the memory of earlier ones to come back before it takes more.
// The peer may be waiting for this very message.
inline constexpr Duration kTorchMessageMemoryWait = 1s;

}  // namespace wigwag::detail::timing
