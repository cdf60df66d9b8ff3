#include "gloo_cuda/verdicts.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "communicator/inquiry.h"
#include "gloo_cuda/polling.h"

namespace wigwag::detail::gpu {
namespace {

// A failed kernel may hold a shared queue for half a second while it takes its buffers back, and
// the other side's kernel can report only after that.
constexpr std::chrono::milliseconds kLongestHearing{850};

std::vector<int> ranksIn(Word parties) {
  std::vector<int> ranks;
  for (; parties != 0; parties &= parties - 1) ranks.push_back(std::countr_zero(parties));
  return ranks;
}

const Report* mismatchOf(const Workspace& workspace, int rank) {
  return workspace.troubleOf(rank) == kMismatched ? &workspace.onHost().controls[rank].report
                                                  : nullptr;
}

std::optional<Failure> judgeMessage(const Roster& roster, const Workspace& workspace) {
  const Report& own = workspace.control().report;
  for (const int peer : ranksIn(own.parties)) {
    const Report* const theirs = mismatchOf(workspace, peer);
    if (theirs == nullptr) continue;
    const Plan& here = own.plan;
    const Plan& there = theirs->plan;
    if (here.source == peer && there.destination == roster.rank &&
        there.sendBytes != here.receiveBytes) {
      return lengthsDiffer(roster, peer, there.sendBytes, roster.rank, here.receiveBytes);
    }
    if (here.destination == peer && there.source == roster.rank) {
      return lengthsDiffer(roster, roster.rank, here.sendBytes, peer, there.receiveBytes);
    }
  }
  return {};
}

// Every rank's kernel sees the disagreement and reports its own call, so the reports are all the
// testimony that an inquiry needs.
std::optional<Failure> judgeCollective(const Monitor& monitor, const Workspace& workspace,
                                       bool isFinal) {
  const Roster& roster = monitor.roster();
  Inquiry inquiry(roster, monitor.history(), workspace.control().report.number,
                  Clock::time_point());
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Report* const report = mismatchOf(workspace, rank);
    if (report == nullptr || report->plan.isMessage()) continue;
    Testimony testimony;
    testimony.rank = rank;
    testimony.signature = report->plan.signature;
    inquiry.hear(testimony);
  }
  return inquiry.verdict(isFinal ? Clock::time_point::max() : Clock::time_point(), {});
}

// As in "rank 2 is alive but has not ...".
std::string whatWasAwaited(const Workspace& workspace, const std::vector<int>& late) {
  const Report& report = workspace.control().report;
  if (report.plan.isMessage()) {
    return fmt::format("come to the message with rank {} on the GPU", workspace.onHost().rank);
  }
  const std::string call = fmt::format("come to call #{} on the GPU, {}", report.number,
                                       report.plan.signature.describe());
  if (late.size() != 1) return call;
  const Control& theirs = workspace.onHost().controls[late[0]];
  Signature::Words words{};
  std::ranges::transform(theirs.enqueued, words.begin(), loadWord);
  const auto last = std::bit_cast<Signature>(words);
  if (words == Signature::Words{} || last.collective > Collective::kBarrier) return call;
  const char* const hint =
      last == report.plan.signature && workspace.onHost().isOneContext
          ? ". If that is this call, it is stuck behind a wait: ranks that are threads need a "
            "stream each, CUDA_MODULE_LOADING=EAGER and enough CUDA_DEVICE_MAX_CONNECTIONS"
          : "";
  return fmt::format("{}; the last one enqueued there was {}{}", call, last.describe(), hint);
}

}  // namespace

std::string nameOfCall(const Report& report) {
  const Plan& plan = report.plan;
  if (!plan.isMessage()) {
    return fmt::format("{} #{}", nameOf(plan.signature.collective), report.number);
  }
  return plan.source == kNobody ? "send" : plan.destination == kNobody ? "receive" : "sendReceive";
}

Failure lengthsDiffer(const Roster& roster, int sender, std::size_t sent, int receiver,
                      std::size_t expected) {
  return {Failure::Kind::kMismatch,
          {std::min(sender, receiver), std::max(sender, receiver)},
          fmt::format("{} sends {} bytes to {}, which expects {}", roster.identify({sender}), sent,
                      roster.identify({receiver}), expected)};
}

void judgeReport(Monitor& monitor, const Workspace& workspace, Clock::duration age) {
  const Roster& roster = monitor.roster();
  const Report& report = workspace.control().report;
  const Trouble trouble = workspace.troubleOf(workspace.onHost().party);
  std::vector<int> others = report.plan.isRelayed() ? std::vector<int>() : ranksIn(report.parties);
  std::erase(others, roster.rank);

  if (trouble == kOverlapped) {
    monitor.abort(
        "two of its GPU calls ran at the same time. Order the launch of a graph with the "
        "communicator's other calls and graphs.");
  } else if (trouble == kMismatched) {
    std::optional<Failure> verdict = report.plan.isMessage()
                                         ? judgeMessage(roster, workspace)
                                         : judgeCollective(monitor, workspace, age > kHearing);
    if (!verdict && age > kLongestHearing) {
      verdict = {Failure::Kind::kMismatch, others,
                 fmt::format("{} on the GPU differs between {} and rank {}", nameOfCall(report),
                             roster.identify(others), roster.rank)};
    }
    if (verdict) monitor.fail(*verdict);
  } else if (trouble == kDeserted) {
    std::erase_if(others, [&](int other) { return !monitor.departureOf(other); });
    if (others.empty()) return;
    monitor.fail({Failure::Kind::kPeer, others,
                  fmt::format("{} left the group, or exited, without its part in {} on the GPU",
                              roster.identify(others), nameOfCall(report))});
  } else if (trouble == kTimedOut && !others.empty()) {
    monitor.suspectTimeout(kNever, others, whatWasAwaited(workspace, others));
  }
}

}  // namespace wigwag::detail::gpu
