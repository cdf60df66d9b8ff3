#include "gloo_cuda/nccl/nccl_path.h"

#include <utility>

#include "communicator/group.h"

namespace wigwag::detail::gpu::nccl {

NcclPath::NcclPath(Communicator& ranks, std::unique_ptr<NcclCommunicator> nccl,
                   devices::Device& device, launch::KernelLauncher& launcher,
                   const group::Workspace& workspace, group::FailureDomain* domain,
                   bool hasOwnProcess)
    : health_(communicator::Group::of(ranks).health()),
      isReproducible_(communicator::Group::of(ranks).topology().reproducible),
      nccl_(std::move(nccl)),
      device_(device),
      launcher_(launcher),
      workspace_(workspace),
      hasOwnProcess_(hasOwnProcess),
      verifier_(ranks, workspace, domain),
      watch_(health_, workspace, verifier_, *nccl_) {}

void NcclPath::runCollectives(std::span<const PlannedCall> calls) {
  const auto posted = std::make_shared<PostedCall>();
  posted->name = detail::nameOf(calls.front().plan.signature.collective);
  for (const PlannedCall& planned : calls) {
    const call::Call& call = *planned.call;
    PostedCall::Collective& collective =
        posted->collectives.emplace_back(PostedCall::Collective{call.signature});
    // NCCL chooses algorithms and channels for a group as a whole, so the ranks must group alike.
    if (call::Signature& signature = collective.signature; calls.size() > 1) {
      if (signature.form == call::Form::kPlain) signature.form = call::Form::kBatch;
      signature.shape = mix(signature.shape, calls.size());
    }
    if (!traitsOf(call.signature.collective).hasOwnCounts) continue;
    collective.counts.assign(call.counts.begin(), call.counts.end());
    collective.outputCounts.assign(call.outputCounts.begin(), call.outputCounts.end());
  }
  run(
      posted, [&](NcclCalls& nccl) { nccl.runCollectives(calls); },
      [&](const auto& poison) {
        for (const PlannedCall& planned : calls) poison(planned.plan, planned.layout);
      });
}

void NcclPath::runMessages(std::string_view name, std::span<const KernelPlan> plans,
                           std::span<const Word> layout) {
  const auto posted = std::make_shared<PostedCall>();
  posted->name = name;
  for (const KernelPlan& plan : plans) {
    if (plan.destination != protocol::kNoPeer)
      posted->sends.push_back({plan.destination, plan.sent()});
    if (plan.source != protocol::kNoPeer)
      posted->receives.push_back({plan.source, plan.expected()});
  }
  if (posted->sends.empty() && posted->receives.empty()) {
    for (const KernelPlan& plan : plans) launcher_.run(plan);
    return;
  }
  run(
      posted, [&](NcclCalls& nccl) { nccl.runMessages(plans, layout); },
      [&](const auto& poison) {
        for (const KernelPlan& plan : plans) poison(plan, layout);
      });
}

template <class Work, class ForEachOutput>
void NcclPath::run(const std::shared_ptr<PostedCall>& call, const Work& work,
                   const ForEachOutput& forEachOutput) {
  using enum devices::WordOperation::Kind;
  call->epoch = launcher_.epoch();
  const protocol::Addresses& at = workspace_.onDevice();
  const protocol::NcclProgress& progress = at.control().nccl;
  std::exception_ptr error;
  if (launcher_.capture() != 0 || verifier_.expectsDoorbell()) {
    launcher_.run({.stamp = verifier_.prepareDoorbell(call, launcher_.capture()),
                   .algorithm = protocol::KernelAlgorithm::kNcclBegin});
    error = launch(*call, work);
    endWithKernels(forEachOutput);
  } else if (const Word number = verifier_.post(call); number == 0) {
    endWithKernels(forEachOutput);
  } else {
    const devices::WordOperation begin{kWrite, &progress.begun, number};
    at.domain != nullptr
        ? launcher_.runOnWords({{kAwaitEqual, &at.domain->holdOf(call->epoch), 0}, begin})
        : launcher_.runOnWords({begin});
    error = launch(*call, work);
    // A stream's own wait holds up its hardware queue until NCCL's kernel has ended.
    if (at.domain == nullptr || device_.info().queues == 1) {
      endWithKernels(forEachOutput);
    } else {
      launcher_.runOnWordsAndEnd({kAwaitAtLeast, &progress.verified, number},
                                 {kWrite, &progress.ended, number});
    }
  }
  if (error) std::rethrow_exception(error);
}

// The first kernel waits until the call is verified. After a failure, each poisons an output.
template <class ForEachOutput>
void NcclPath::endWithKernels(const ForEachOutput& forEachOutput) {
  auto algorithm = protocol::KernelAlgorithm::kNcclEnd;
  forEachOutput([&](const KernelPlan& plan, std::span<const Word> layout) {
    KernelPlan closing = plan;
    closing.algorithm = std::exchange(algorithm, protocol::KernelAlgorithm::kLocal);
    closing.partBytes = closing.slices = closing.barriers = 0;
    closing.custom = nullptr;
    closing.checksEpoch = false;
    launcher_.setTable(layout);
    launcher_.runEarly(closing);
  });
}

// It gives an error and does not throw it, since the stream must get the end of the call all the
// same.
std::exception_ptr NcclPath::launch(PostedCall& call,
                                    const std::function<void(NcclCalls&)>& work) noexcept {
  bool isLaunched = true;
  const NcclCalls::Launch launchGroup =
      [&](const std::function<void(NcclCommunicator::Group&)>& enqueue) {
        // A launch that waited for another thread of this process must not keep it from its own.
        device_.runLaunch(
            [&] { isLaunched = isLaunched && nccl_->launch(launcher_.stream(), enqueue); },
            /*holdsSharedMutex=*/hasOwnProcess_);
      };
  try {
    NcclCalls calls(device_, launcher_, workspace_, isReproducible_, launchGroup);
    work(calls);
    call.isLaunched = isLaunched;
    return nullptr;
  } catch (...) {
    health_.abort(std::current_exception());
    return std::current_exception();
  }
}

}  // namespace wigwag::detail::gpu::nccl
