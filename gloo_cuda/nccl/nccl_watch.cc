#include "gloo_cuda/nccl/nccl_watch.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace wigwag::detail::gpu::nccl {

// An aborted kernel goes on sending, whatever is in its buffers. So first every rank fails its
// calls. The thread that learns of the failure does that, since the others do not wait long for a
// rank that is silent.
NcclWatch::NcclWatch(fault::GroupHealth& health, const group::Workspace& workspace,
                     CallVerifier& verifier, NcclCommunicator& nccl)
    : health_(health), progress_(workspace.control().nccl), verifier_(verifier), nccl_(nccl) {
  onFailure_ = health_.onFailure([this](const fault::Failure&) {
    verifier_.stop();
    health_.acknowledgeFailure();
  });
  health_.noteDevicePosition(health_.history().entered(), {}, /*hasEnded=*/true);
}

void NcclWatch::poll() {
  const Clock::time_point now = Clock::now();
  verifier_.failIfHeld();
  const std::size_t deaths = health_.deadRanks().size();
  if (std::exchange(deaths_, deaths) != deaths) lastDeath_ = now;
  for (const CallVerifier::Run& run : verifier_.takeProgress()) {
    const bool hasEnded = run.number <= loadWord(progress_.ended);
    if (run.number != running_) runningSince_ = now;
    if (run.number != running_ || hasEnded) noteProgress(run, hasEnded, now);
    running_ = hasEnded ? 0 : run.number;
    // Until it is verified, the verifier's own wait has the deadline. After that, a rank that is
    // gone may have done its part, and then the call ends soon.
    if (hasEnded || run.number > loadWord(progress_.verified) ||
        now - std::max(runningSince_, lastDeath_) < timing::kGpuDepartureGrace)
      continue;
    watchStalledCall(health_, *run.call,
                     run.call->collectives.empty() ? fault::kNever : run.sequence,
                     now - runningSince_,
                     /*isVerified=*/true);
  }
  const auto before = std::exchange(capture_, verifier_.unlaunchedCapture());
  if (capture_ != before) captureSince_ = now;
  if (capture_) watchStalledCall(health_, *capture_, fault::kNever, now - captureSince_);
  watchError(now);
}

// The stream writes no times, so these are those of the polls.
void NcclWatch::noteProgress(const CallVerifier::Run& run, bool hasEnded, Clock::time_point now) {
  if (run.call->collectives.empty()) return;
  const call::Signature& signature = run.call->collectives.back().signature;
  health_.noteDevicePosition(run.sequence, signature, hasEnded);
  health_.activity().noteDeviceCall(health_.history().numberOf(run.sequence), signature,
                                    runningSince_, now - runningSince_, hasEnded);
}

// NCCL's error names no rank. Like a broken link it mostly means a death, so it becomes the failure
// only if the group has found none by the time that a diagnosis would give up.
void NcclWatch::watchError(Clock::time_point now) {
  const std::string error = running_ != 0 || nccl_.hasFailedToLaunch() ? nccl_.error() : "";
  errorDue_ = error.empty() ? Deadline::max() : std::min(errorDue_, now + timing::kAnswerTime);
  if (now < errorDue_ || health_.failIfAnyDied()) return;
  const setup::Roster& roster = health_.roster();
  health_.fail({fault::Failure::Kind::kLink,
                {},
                fmt::format("NCCL failed on {}, though no rank has died: {}",
                            roster.identify({roster.rank}), error)});
}

void NcclWatch::stop(const std::function<bool()>& sleep) {
  health_.abort("its GPU calls were stopped");  // which ends the verifier's wait
  while (!health_.isFailureAcknowledged() && sleep()) {
  }
  nccl_.abort();
  while (verifier_.releaseHeld() && sleep()) {
  }
}

}  // namespace wigwag::detail::gpu::nccl
