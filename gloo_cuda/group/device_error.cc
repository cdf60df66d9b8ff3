#include "gloo_cuda/group/device_error.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "communicator/fault/blame.h"

namespace wigwag::detail::gpu::group {
namespace {

using protocol::DeviceReport;

std::vector<int> ranksIn(Word peers) {
  std::vector<int> ranks;
  for (; peers != 0; peers &= peers - 1) ranks.push_back(std::countr_zero(peers));
  return ranks;
}

const DeviceReport* mismatchOf(const Workspace& workspace, int rank) {
  return workspace.errorOfPeer(rank) == protocol::kMismatched
             ? &workspace.onHost().controls[rank].report
             : nullptr;
}

std::optional<fault::Failure> diagnoseMessage(const setup::Roster& roster,
                                              const Workspace& workspace) {
  const DeviceReport& own = workspace.control().report;
  for (const int peer : ranksIn(own.peers)) {
    const DeviceReport* const theirs = mismatchOf(workspace, peer);
    if (theirs == nullptr) continue;
    const KernelPlan& here = own.plan;
    const KernelPlan& there = theirs->plan;
    if (here.source == peer && there.destination == roster.rank &&
        there.sent() != here.expected()) {
      return messagesDiffer(roster, peer, there.sent(), roster.rank, here.expected());
    }
    if (here.destination == peer && there.source == roster.rank) {
      return messagesDiffer(roster, roster.rank, here.sent(), peer, there.expected());
    }
  }
  return {};
}

// Every rank's kernel that sees the disagreement reports its own call, so the reports take the
// place of the ranks' statuses. The diagnosis ends when all are there, or else at its own deadline.
std::optional<fault::Failure> diagnoseMismatch(const fault::GroupHealth& health,
                                               const Workspace& workspace,
                                               const std::vector<int>& others,
                                               Clock::time_point reportedAt) {
  const setup::Roster& roster = health.roster();
  const DeviceReport& own = workspace.control().report;
  if (const auto [sender, receiver, sent, expected] = own.counts; sent != expected)
    return messagesDiffer(roster, sender, {sent}, receiver, {expected});
  if (own.plan.isMessage() && !workspace.usesProxy()) {
    if (auto failure = diagnoseMessage(roster, workspace)) return failure;
  }
  control::Diagnosis::Versions versions;
  int known = 0;
  for (int rank = 0; rank < roster.size() && !own.plan.isMessage() && !workspace.usesProxy();
       ++rank) {
    const DeviceReport* const report = mismatchOf(workspace, rank);
    if (report == nullptr || report->plan.isMessage()) continue;
    versions[report->plan.signature.words()].insert(rank);
    ++known;
  }
  const bool isTimeUp = Clock::now() >= reportedAt + timing::kAnswerTime;
  if (versions.size() > 1 && (known == roster.size() || isTimeUp))
    return fault::blameMismatch(own.number, fmt::format("call #{}", own.number), versions, roster);
  if (!isTimeUp) return std::nullopt;
  return fault::Failure{fault::Failure::Kind::kMismatch, others,
                        fmt::format("{} on the GPU differs between {} and rank {}", nameOfCall(own),
                                    roster.identify(others), roster.globalRank())};
}

// As in "rank 2 is alive but has not ...".
std::string whatWasAwaited(const setup::Roster& roster, const Workspace& workspace,
                           const std::vector<int>& late) {
  const DeviceReport& report = workspace.control().report;
  if (report.plan.isMessage()) {
    return fmt::format("come to the message with rank {} on the GPU", roster.globalRank());
  }
  const std::string call = fmt::format("come to call #{} on the GPU, {}", report.number,
                                       report.plan.signature.describe());
  if (late.size() != 1) return call;
  const protocol::HostControl& theirs = workspace.onHost().controls[late[0]];
  call::Signature::Words words{};
  std::ranges::transform(theirs.enqueued, words.begin(), loadWord);
  const auto last = std::bit_cast<call::Signature>(words);
  if (words == call::Signature::Words{} || !isValid(last.collective)) return call;
  const char* const hint =
      last == report.plan.signature && workspace.onHost().isOneContext
          ? ". If that is this call, it is stuck behind a wait: ranks that are threads need a "
            "stream each, CUDA_MODULE_LOADING=EAGER and enough CUDA_DEVICE_MAX_CONNECTIONS"
          : "";
  return fmt::format("{}; the last one enqueued there was {}{}", call, last.describe(), hint);
}

}  // namespace

std::string nameOfCall(const DeviceReport& report) {
  const KernelPlan& plan = report.plan;
  if (!plan.isMessage()) {
    return fmt::format("{} #{}", nameOf(plan.signature.collective), report.number);
  }
  return plan.source == protocol::kNoPeer        ? "send"
         : plan.destination == protocol::kNoPeer ? "receive"
                                                 : "sendReceive";
}

fault::Failure messagesDiffer(const setup::Roster& roster, int sender,
                              protocol::MessageSignature sent, int receiver,
                              protocol::MessageSignature expected) {
  return {fault::Failure::Kind::kMismatch,
          {std::min(sender, receiver), std::max(sender, receiver)},
          fmt::format("{} sends {} bytes to {}, which expects {}{}", roster.identify({sender}),
                      sent.bytes, roster.identify({receiver}), expected.bytes,
                      sent.typeLabel == expected.typeLabel ? "" : " of another type")};
}

fault::Failure leftWithout(const setup::Roster& roster, std::vector<int> ranks,
                           std::string_view call) {
  std::string cause = fmt::format("{} left the group, or exited, without its part in {} on the GPU",
                                  roster.identify(ranks), call);
  return {fault::Failure::Kind::kUnreachable, std::move(ranks), std::move(cause)};
}

std::string cameAfterFailure(std::string_view call) {
  return fmt::format(
      "{} on the GPU came after a failed call of another group, and may have had that one's output "
      "as its input",
      call);
}

void diagnoseReport(fault::GroupHealth& health, const Workspace& workspace,
                    Clock::time_point reportedAt) {
  const setup::Roster& roster = health.roster();
  const protocol::HostControl& control = workspace.control();
  const DeviceReport& report = control.report;
  const std::string name = workspace.usesNccl() ? "a call" : nameOfCall(report);
  std::vector<int> others = ranksIn(workspace.usesProxy() ? 0 : report.peers);
  std::erase(others, roster.rank);

  switch (workspace.error()) {
    case protocol::kNoError:
      return;
    case protocol::kOverlapped:
      return health.abort(
          "two of its GPU calls ran at the same time. Order the launch of a graph with the "
          "communicator's other calls and graphs.");
    case protocol::kEpochFailed:
      return health.abort(
          cameAfterFailure(name) +
          (report.plan.ticket == 0 ? ". A graph must be captured again after a failure" : ""));
    case protocol::kMismatched:
      if (auto failure = diagnoseMismatch(health, workspace, others, reportedAt)) {
        health.fail(std::move(*failure));
      }
      return;
    case protocol::kPeerLeft: {
      // The flag of the one that left may have come just after the kernel gave up.
      const Word departed = loadWord(control.departed);
      others = ranksIn((departed & report.peers) != 0 ? departed & report.peers : departed);
      const auto dead =
          std::ranges::find_if(others, [&](int rank) { return health.hasDied(rank); });
      if (dead != others.end()) return health.failOnDeath(*dead);
      return health.fail(leftWithout(roster, others, name));
    }
    case protocol::kStopped:
      // Unless the host's timeout stopped it, the group has failed, or another rank's kernel has a
      // report that will fail it.
      if (loadWord(control.stop) != protocol::kTimedOut) return;
      [[fallthrough]];
    case protocol::kTimedOut:
      if (!others.empty()) {
        return health.suspectTimeout(fault::kNever, others,
                                     whatWasAwaited(roster, workspace, others));
      }
      return health.fail({fault::Failure::Kind::kTimeout,
                          {roster.rank},
                          fmt::format("the GPU of {} gave up waiting ({})",
                                      roster.identify({roster.rank}), health.timeoutName())});
  }
}

}  // namespace wigwag::detail::gpu::group
