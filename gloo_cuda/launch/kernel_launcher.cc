#include "gloo_cuda/launch/kernel_launcher.h"

#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "core/wait.h"
#include "gloo_cuda/launch/planner.h"
#include "gloo_cuda/protocol/algorithms.h"
#include "gloo_cuda/tracing.h"

namespace wigwag::detail::gpu::launch {
namespace {

using enum devices::WordOperation::Kind;
using Kind = KernelLaunch::Kind;
using Waiting = group::PathChoice::Waiting;

// Enough to fill PCIe. Blocks that spin must all be on the GPU at once, with those of other ranks
// and groups and the program's own, so they are few.
constexpr int kMostBusBlocks = 32;

// As many as fit, by the kernel's launch bounds.
constexpr int kBlocksPerMultiprocessor = 2;

// Up to here, one block is done before several have synchronised.
constexpr std::size_t kMostForOneBlock = 16 << 10;

// The least bytes for a block: small while latency counts, and then enough to pay for its start.
constexpr std::size_t kLeastBlockBytes = 8 << 10;
constexpr std::size_t kLeastWideBlockBytes = 16 << 10;

// From here on, all of the GPU for the work is worth two more launches for the barriers.
constexpr std::size_t kLeastWideCall = 2 << 20;

protocol::PhaseShape shapeOf(const KernelLaunch& launch) {
  protocol::PhaseShape shape;
  protocol::withAlgorithm(launch.plan.algorithm, [&](auto algorithm) {
    shape = algorithm.shape(launch.plan, launch.at.size, launch.phase);
  });
  return shape;
}

protocol::BarrierScope scopeOf(const KernelPlan& plan) {
  protocol::BarrierScope scope{};
  protocol::withAlgorithm(plan.algorithm, [&](auto algorithm) { scope = algorithm.kScope; });
  return scope;
}

}  // namespace

KernelLauncher::KernelLauncher(devices::Device& device, const group::Workspace& workspace,
                               const group::PathChoice& choice, LaunchSequencer sequencer,
                               std::function<void()> interruptCheck)
    : device_(device),
      workspace_(workspace),
      choice_(choice),
      sequencer_(std::move(sequencer)),
      interruptCheck_(std::move(interruptCheck)) {
  // A proxy may finish a call before the peer has reached it.
  if (!choice.usesProxy()) sequencer_.setIdleCheck([this] { return isIdle(); });
}

// On a stream that the ranks share, one's kernel would wait for another's that is behind it.
bool KernelLauncher::waitsOnHost(const devices::StreamState& state) const {
  return choice_.waiting == Waiting::kOnHost || (state.isShared && choice_.ranksInContext > 1);
}

devices::StreamState KernelLauncher::admit(devices::Stream stream) const {
  const devices::StreamState state = device_.inspect(stream);
  if (state.capture != 0 && waitsOnHost(state)) {
    throw ArgumentError(
        "the call cannot be captured, because the ranks of this process have too few hardware "
        "queues and must meet on the host. Unset CUDA_LAUNCH_BLOCKING, and set "
        "CUDA_DEVICE_MAX_CONNECTIONS to twice their number.");
  }
  return state;
}

bool KernelLauncher::isSequenced(const devices::StreamState& state) const {
  return choice_.ranksInContext > 1 && choice_.waiting != Waiting::kOnHost && state.capture == 0;
}

LaunchSequencer::Queue KernelLauncher::queueOf(const devices::StreamState& state) const {
  if (waitsOnHost(state)) return LaunchSequencer::Queue::kIrrelevant;
  const bool isKept = state.id == lastEagerStream_ &&
                      (Clock::now() - lastEagerCall_ < timing::kGpuQueueKept || !isIdle());
  return isKept ? LaunchSequencer::Queue::kKept : LaunchSequencer::Queue::kUnknown;
}

// A ticket orders two streams at no cost to the calls that stay on one, and the earlier stream
// may have been destroyed by now.
void KernelLauncher::begin(devices::Stream stream, const devices::StreamState& state,
                           bool claimsQueue) {
  stream_ = stream;
  state_ = state;
  if (claimsQueue) device_.claimQueue(stream);
  if (state.capture != 0) {
    if (std::exchange(capture_, state.capture) == state.capture) device_.awaitCaptureMark(stream);
  } else if (std::exchange(lastEagerStream_, state.id) != state.id && !isIdle()) {
    await(tickets_, stream);
  }
}

void KernelLauncher::end() {
  if (state_.capture != 0) device_.markCapture(stream_);
  if (isSequenced(state_)) lastEagerCall_ = Clock::now();
}

bool KernelLauncher::isIdle() const { return loadWord(workspace_.control().ticket) >= tickets_; }

void KernelLauncher::await(Word ticket, devices::Stream stream) const {
  if (loadWord(workspace_.control().ticket) >= ticket) return;
  const devices::WordOperation wait{kAwaitAtLeast, &workspace_.onDevice().control().ticket, ticket};
  device_.runOnWords({&wait, 1}, stream);
}

void KernelLauncher::setTable(std::span<const Word> words) {
  if (!words.empty()) device_.upload(workspace_.onDevice().table, words, stream_);
}

void KernelLauncher::setBounds(Counts counts, std::size_t elementSize) {
  boundsOf(counts, elementSize, bounds_);
  setTable(bounds_);
}

void KernelLauncher::copy(void* to, const void* from, std::size_t bytes) {
  device_.copy(to, from, bytes, stream_);
}

void KernelLauncher::runOnWords(std::initializer_list<devices::WordOperation> operations) {
  device_.runOnWords(operations, stream_);
}

void KernelLauncher::runOnWordsAndEnd(devices::WordOperation first, devices::WordOperation second) {
  runOnWords({first, second, {kWrite, &workspace_.onDevice().control().ticket, tickets_ + 1}});
  ++tickets_;
}

void KernelLauncher::run(const KernelPlan& plan, const protocol::Addresses& at) {
  KernelLaunch launch{.plan = plan, .at = at};
  submit(launch);
}

void KernelLauncher::runEarly(const KernelPlan& plan) {
  KernelLaunch launch{.plan = plan, .mayStartEarly = true, .at = workspace_.onDevice()};
  submit(launch);
}

void KernelLauncher::submit(KernelLaunch& launch) {
  launch.plan.serial = ++serials_;
  if (state_.capture == 0) launch.plan.ticket = tickets_ + 1;
  launch.plan.epoch = epoch_;
  if (choice_.waiting == Waiting::kInKernel && !waitsOnHost(state_)) {
    runSpinning(launch);
  } else {
    runGated(launch);
  }
  if (state_.capture == 0) tickets_.store(launch.plan.ticket, std::memory_order_release);
}

// On an H100, two streams whose hardware queues are both odd or both even take turns to start their
// kernels, which costs 3 us a call. An early start hides that. But behind a user's kernel, early
// blocks may wait for long, so they must leave room for other streams. A plan with barriers starts
// with blocks that spin, and so do that anyway. Graphs have no such cost, and would get a kind of
// edge that CUDA's older functions cannot list.
void KernelLauncher::runSpinning(KernelLaunch& launch) {
  const KernelPlan& plan = launch.plan;
  launch.mayStartEarly = (launch.mayStartEarly || plan.barriers > 0) && state_.capture == 0;
  const protocol::PhaseShape first = shapeOf(launch);
  const bool isWide = first.isLight && first.bytes >= kLeastWideCall;
  if (!isWide && !plan.hasReduceTasks()) {
    return device_.launch(launch, blocksFor(plan, first.bytes, plan.barriers > 0), stream_);
  }
  launch.endsInTask = plan.hasReduceTasks() && plan.barriers == 1 && plan.slices == 1 &&
                      first.bytes <= kMostForOneBlock;
  if (launch.endsInTask) {
    device_.launch(launch, 1, stream_);
    return device_.runReduceTask(launch.at.counters->reduceTasks, plan, 1, stream_);
  }
  // A narrow launch waits for the barrier, so that the wide one after it does not spin.
  for (; launch.phase <= plan.barriers; ++launch.phase) {
    const bool isNarrow = launch.phase == 0 || plan.hasReduceTasks();
    launch.kind = isNarrow && launch.phase < plan.barriers ? Kind::kPhaseAndWait : Kind::kPhase;
    launchPhase(launch, /*spins=*/launch.phase == 0);
  }
}

void KernelLauncher::runGated(KernelLaunch& launch) {
  const KernelPlan& plan = launch.plan;
  launch.kind = Kind::kGated;
  for (; launch.phase <= plan.barriers; ++launch.phase) {
    const TraceRange range("slice");
    launchPhase(launch, /*spins=*/false);
    for (int end = 0; end < protocol::kEnds && launch.phase < plan.barriers; ++end) {
      if (!protocol::hasBarrier(scopeOf(plan), plan, end, launch.phase)) continue;
      if (waitsOnHost(state_)) {
        waitOnHost(launch, end);
      } else {
        runOnWords({{kAwaitEqual, &launch.at.control().gates[end], 0}});
      }
    }
  }
}

void KernelLauncher::launchPhase(KernelLaunch launch, bool spins) {
  const KernelPlan& plan = launch.plan;
  const protocol::PhaseShape shape = shapeOf(launch);
  const int blocks = shape.isLight ? 1 : blocksFor(plan, shape.bytes, spins);
  const int tasks = plan.hasReduceTasks() ? shape.reduceTasks : 0;
  if (tasks == 0 && !shape.refills) return device_.launch(launch, blocks, stream_);
  launch.stage = KernelLaunch::Stage::kData;
  device_.launch(launch, blocks, stream_);
  for (protocol::ReduceTask& task : std::span(launch.at.counters->reduceTasks, tasks)) {
    device_.runReduceTask(&task, plan, blocksFor(plan, shape.bytes, /*spins=*/false), stream_);
  }
  launch.stage = KernelLaunch::Stage::kSignal;
  device_.launch(launch, shape.refills ? blocks : 1, stream_);
}

// The host cannot see flags that lie on the GPU, so it sends a kernel to look.
void KernelLauncher::waitOnHost(KernelLaunch launch, int end) {
  const protocol::HostControl& control = workspace_.control();
  launch.kind = Kind::kProbe;
  waitUntil([&] { return device_.isIdle(stream_); }, Deadline::max(), interruptCheck_);
  const Clock::time_point began = Clock::now();
  const auto isReleased = [&] {
    if (!device_.isIdle(stream_)) return false;
    if (loadWord(control.holds[end]) == 0) return true;
    const std::chrono::nanoseconds timeout(loadWord(control.timeoutNanoseconds));
    if (Clock::now() - began > timeout) workspace_.stop(protocol::kTimedOut);
    device_.launch(launch, 1, stream_);
    return false;
  };
  waitUntil(isReleased, Deadline::max(), interruptCheck_);
}

int KernelLauncher::blocksFor(const KernelPlan& plan, std::size_t bytes, bool spins) const {
  if (bytes <= kMostForOneBlock) return 1;
  const int multiprocessors = device_.info().multiprocessors;
  const bool crossesBus = choice_.path != group::PathChoice::Path::kDirect &&
                          scopeOf(plan) != protocol::BarrierScope::kNone;
  int most = kBlocksPerMultiprocessor * multiprocessors;
  if (crossesBus) most = std::min(most, kMostBusBlocks);
  if (spins) most = std::clamp(multiprocessors / choice_.ranksInContext, 1, kMostBusBlocks);
  const std::size_t wanted = schedule::divideRoundingUp(
      bytes, most > kMostBusBlocks ? kLeastWideBlockBytes : kLeastBlockBytes);
  return static_cast<int>(std::min<std::size_t>(wanted, most));
}

}  // namespace wigwag::detail::gpu::launch
