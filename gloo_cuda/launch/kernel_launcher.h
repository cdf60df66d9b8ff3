#pragma once

// launch/ turns checked calls into launches. The `Planner` chooses an algorithm and its slices, and
// the `KernelLauncher` enqueues the plan's kernels and waits. A `LaunchSequencer` keeps ranks that
// are threads out of each other's hardware queues. All of it runs on the caller's thread.

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/group/path_choice.h"
#include "gloo_cuda/group/workspace.h"
#include "gloo_cuda/launch/launch_sequencer.h"

namespace wigwag::detail::gpu::launch {

// Puts one rank's plans on streams, so that they run one after the other. One thread at a time.
class KernelLauncher {
 public:
  KernelLauncher(devices::Device& device, const group::Workspace& workspace,
                 const group::PathChoice& choice, LaunchSequencer sequencer,
                 std::function<void()> interruptCheck);
  KernelLauncher(const KernelLauncher&) = delete;
  KernelLauncher& operator=(const KernelLauncher&) = delete;
  ~KernelLauncher() { sequencer_.setIdleCheck(nullptr); }

  // Throws ArgumentError if a call cannot go on `stream`. Enqueues nothing.
  devices::StreamState admit(devices::Stream stream) const;

  // What `work` enqueues through the functions below is one call with `peers`, in that `epoch`
  // of the failure domain. It follows the call before it. The last of it that touches the workspace
  // must be a plan, or `runOnWordsAndEnd`.
  template <class Work>
  void call(devices::Stream stream, const devices::StreamState& state, LaunchSequencer::Peers peers,
            Word epoch, const Work& work) {
    epoch_ = epoch;
    std::optional<LaunchSequencer::Section> section;
    if (isSequenced(state)) section.emplace(sequencer_, peers, queueOf(state));
    begin(stream, state, section && section->hasGivenUp());
    work();
    end();
  }

  void run(const KernelPlan& plan) { run(plan, workspace_.onDevice()); }
  // With other slots than the workspace's.
  void run(const KernelPlan& plan, const protocol::Addresses& at);
  // For a step of a call that peers may have been told has begun. No failure elsewhere in the
  // domain makes it leave its work undone.
  void runRegardless(KernelPlan plan) {
    plan.checksEpoch = false;
    run(plan);
  }
  // For a plan of one block behind another library's kernel. Where the GPU can start it early, it
  // does not hold up the stream's hardware queue until that kernel has ended.
  void runEarly(const KernelPlan& plan);
  // Not in a capture. The second also gives the call a ticket.
  void runOnWords(std::initializer_list<devices::WordOperation> operations);
  void runOnWordsAndEnd(devices::WordOperation first, devices::WordOperation second);
  void setTable(std::span<const Word> words);
  void setBounds(Counts counts, std::size_t elementSize);  // of uneven parts, in the table
  void copy(void* to, const void* from, std::size_t bytes);

  // Of the call that is being enqueued. The capture is 0 outside one.
  devices::Stream stream() const { return stream_; }
  std::uint64_t capture() const { return state_.capture; }
  Word epoch() const { return epoch_; }

  bool isNewCapture(const devices::StreamState& state) const {
    return state.capture != 0 && state.capture != capture_;
  }

  // Whether all plans have ended, those in graphs aside. Any thread may ask.
  bool isIdle() const;

  // Any thread may call these too.
  Word ticket() const { return tickets_; }
  void await(Word ticket, devices::Stream stream) const;

 private:
  bool isSequenced(const devices::StreamState& state) const;
  LaunchSequencer::Queue queueOf(const devices::StreamState& state) const;
  void begin(devices::Stream stream, const devices::StreamState& state, bool claimsQueue);
  void end();
  bool waitsOnHost(const devices::StreamState& state) const;
  void submit(KernelLaunch& launch);
  void runSpinning(KernelLaunch& launch);
  void runGated(KernelLaunch& launch);
  void launchPhase(KernelLaunch launch, bool spins);
  void waitOnHost(KernelLaunch launch, int end);
  int blocksFor(const KernelPlan& plan, std::size_t bytes, bool spins) const;

  devices::Device& device_;
  const group::Workspace& workspace_;
  const group::PathChoice choice_;
  LaunchSequencer sequencer_;
  const std::function<void()> interruptCheck_;

  devices::Stream stream_ = nullptr;
  devices::StreamState state_;
  Word epoch_ = 0;
  Word serials_ = 0;
  std::atomic<Word> tickets_ = 0;
  std::uint64_t lastEagerStream_ = 0;
  Clock::time_point lastEagerCall_;  // only where launches are sequenced
  std::uint64_t capture_ = 0;
  std::vector<Word> bounds_;
};

}  // namespace wigwag::detail::gpu::launch
