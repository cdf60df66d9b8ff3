#pragma once

#include "gloo_cuda/protocol/message.h"

namespace wigwag::detail::gpu::protocol {

// Where a slice's input and output lie on the proxy path. Each takes half a slot, with the parts
// back to back. The kernel fills one slice and empties another while the proxy works on a third.
struct ProxySlice {
  // An allreduce runs in place, so that the host writes to lines that are in its cache already.
  constexpr ProxySlice(const KernelPlan& plan, const Addresses& at, std::uint32_t index) {
    const bool isInPlace = !plan.isMessage() && plan.isAllreduce() && !plan.hasReduceTasks();
    const std::size_t half = at.slotBytes / 2;
    input = at.slots[kKernelPeer] + (isInPlace ? index % 3 : index % 2 * 2) * half;
    output = isInPlace ? input : input + half;
  }

  std::byte* input = nullptr;
  std::byte* output = nullptr;
};

// The kernel's side of the proxy path. It puts a slice of the input in its slots, the proxy runs
// the host's collective or message on that, and the kernel gets the result.
template <bool kIsMessage>
struct ProxyAlgorithm : AlgorithmDefaults {
  static constexpr BarrierScope kScope = BarrierScope::kProxy;

  static void cut(KernelPlan& plan, const PlanLimits& limits) {
    if (kIsMessage) {
      MessageAlgorithm::cut(plan, limits);
    } else {
      const schedule::DeviceSlicing slicing = limits.slicingOf(plan);
      const int parts = plan.hasParts() || plan.hasReduceTasks() ? limits.ranks : 1;
      plan.sliceBytes = slicing.aligned(
          std::min(limits.slotBytes / 2 / parts, slicing.pipelined(plan.partBytes, 1)));
      plan.slices = schedule::divideRoundingUp(plan.partBytes, plan.sliceBytes);
    }
    plan.slices = std::max(1U, plan.slices);
    plan.barriers = plan.slices + lagOf(plan);
  }

  WIGWAG_PROTOCOL static void begin(auto& io) {
    if (io.block.thread() == 0) io.at.control().doorbell = io.plan;
    for (int i = io.block.thread(); io.plan.isUneven && i <= io.at.size; i += io.block.threads()) {
      io.at.proxyTable[i] = io.at.table[i];
    }
  }

  WIGWAG_PROTOCOL static void put(auto& io, std::uint32_t phase) {
    const KernelPlan& plan = io.plan;
    if (!plan.hasInput(io.at.rank)) return;
    std::byte* to = ProxySlice(plan, io.at, phase).input;
    WIGWAG_NO_UNROLL
    for (int part = 0; part < (!kIsMessage && plan.inputHasParts ? io.at.size : 1); ++part) {
      const schedule::Extent slice = plan.sliceOf(
          kIsMessage ? plan.sendBytes : io.bytesOf(plan.inputHasParts ? part : io.at.rank), phase);
      io.put(to, plan.input + io.startOf(part) + slice.offset, slice.bytes, part);
      to += slice.bytes;
    }
  }

  WIGWAG_PROTOCOL static void get(auto& io, std::uint32_t barrier) {
    const KernelPlan& plan = io.plan;
    if (barrier < lagOf(plan) || !plan.hasOutput(io.at.rank)) return;
    const std::uint32_t index = barrier - lagOf(plan);
    const std::byte* from = ProxySlice(plan, io.at, index).output;
    if (!kIsMessage && plan.hasReduceTasks()) return leaveReduceTask(io, from, index);
    WIGWAG_NO_UNROLL
    for (int part = 0; part < (!kIsMessage && plan.outputHasParts ? io.at.size : 1); ++part) {
      const schedule::Extent slice = plan.sliceOf(
          kIsMessage ? plan.receiveBytes : io.bytesOf(plan.outputHasParts ? part : io.at.rank),
          index);
      io.get(plan.output + io.startOf(part) + slice.offset, from, slice.bytes, part);
      from += slice.bytes;
    }
  }

 private:
  // With several slices, each result comes one barrier late, so that the GPU copies while the proxy
  // works.
  static constexpr std::uint32_t lagOf(const KernelPlan& plan) { return plan.slices > 1 ? 1 : 0; }

  // The proxy cannot run a user's reduction, so it has gathered every rank's contribution.
  WIGWAG_PROTOCOL static void leaveReduceTask(auto& io, const std::byte* from,
                                              std::uint32_t index) {
    if (io.block.index() != 0 || io.block.thread() != 0) return;
    const schedule::Extent slice = io.plan.sliceOf(io.bytesOf(io.at.rank), index);
    std::byte* const to = io.plan.output + slice.offset;
    ReduceTask& task = io.at.emptyTask();
    io.at.describe(task, &from, 1, &to, 1, slice.bytes);
    task.spacing = slice.bytes;
    task.sourceCount = io.at.size;
  }
};

}  // namespace wigwag::detail::gpu::protocol
