#include "communicator/fault/fault_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/names.h"

namespace wigwag::detail::fault {
namespace {

// The ranks that passed one and the same signature.
struct SignatureGroup {
  call::Signature signature;
  std::vector<int> ranks;
};

// Largest first, and among equals the one with the lowest rank.
std::vector<SignatureGroup> groupBySignature(const std::map<int, RankStatus>& statuses) {
  std::vector<SignatureGroup> groups;
  for (const auto& [rank, status] : statuses) {
    if (!status.signature) continue;
    auto group = std::ranges::find(groups, *status.signature, &SignatureGroup::signature);
    if (group == groups.end()) group = groups.insert(group, {*status.signature, {}});
    group->ranks.push_back(rank);
  }
  std::ranges::stable_sort(groups, std::greater(),
                           [](const SignatureGroup& group) { return group.ranks.size(); });
  return groups;
}

bool isAboutMessageLink(const FaultDiagnosis::Suspicion& suspicion) {
  const Failure& failure = suspicion.fallback;
  return failure.kind == Failure::Kind::kPeer && failure.firstFailedCall == kNever;
}

}  // namespace

bool needsAllRanks(const call::Signature& call, int rank) {
  const CollectiveTraits traits = traitsOf(call.collective);
  return traits.input != BufferShape::kWholeAtRoot &&
         (traits.output != BufferShape::kWholeAtRoot || call.root == rank);
}

void RankStatus::write(WireWriter& writer) const {
  writer.put(rank).put(sequence).put(entered).put(finished).put(latest);
  writer.put<std::uint8_t>(signature ? 1 : 0).put(signature.value_or(call::Signature{}));
  writeRanks(writer, absent);
}

RankStatus RankStatus::read(WireReader& reader) {
  RankStatus status;
  status.rank = reader.get<int>();
  status.sequence = reader.get<std::uint64_t>();
  status.entered = reader.get<std::uint64_t>();
  status.finished = reader.get<std::uint64_t>();
  status.latest = reader.get<call::Signature>();
  const bool gotThatFar = reader.get<std::uint8_t>() != 0;
  const auto signature = reader.get<call::Signature>();
  if (gotThatFar) status.signature = signature;
  status.absent = readRanks(reader);
  return status;
}

void FaultDiagnosis::restartWith(std::uint64_t sequence) {
  sequence_ = sequence;
  statuses_.clear();
  opened_ = std::max(opened_, Clock::now() - timing::kDiagnosisTimeout + timing::kDiagnosisRestart);
}

void FaultDiagnosis::suspect(Suspicion suspicion) {
  // One that `markAbsent` may drop gives way to one about a collective, which is raised only once.
  if (suspicion_ &&
      !(isAboutMessageLink(*suspicion_) && suspicion.fallback.firstFailedCall != kNever))
    return;
  // Nobody is called silent, and no link broken, without the full time to answer, however long ago
  // this was opened.
  if (suspicion.fallback.kind != Failure::Kind::kMismatch) opened_ = Clock::now();
  suspicion_ = std::move(suspicion);
}

void FaultDiagnosis::markAbsent(int rank) {
  absent_.insert(rank);
  if (suspicion_ && isAboutMessageLink(*suspicion_) && suspicion_->fallback.ranks[0] == rank)
    suspicion_.reset();
}

bool FaultDiagnosis::add(const RankStatus& status) {
  const auto [known, isFirst] = statuses_.try_emplace(status.rank, status);
  if (!isFirst && (known->second.signature || !status.signature)) return false;
  known->second = status;
  absent_.insert(status.absent.begin(), status.absent.end());
  return true;
}

std::vector<int> FaultDiagnosis::ranksToQuery(Clock::time_point now) {
  const bool isDue = suspicion_ && suspicion_->fallback.kind == Failure::Kind::kTimeout &&
                     now >= opened_ + timing::kDiagnosisDirectQuery;
  return isDue && !std::exchange(hasQueried_, true) ? silentRanks() : std::vector<int>();
}

bool FaultDiagnosis::showsMismatch() const { return groupBySignature(statuses_).size() > 1; }

std::optional<Failure> FaultDiagnosis::conclude(Clock::time_point now,
                                                const LatestCalls& latest) const {
  const bool timeIsUp = now >= opened_ + timing::kDiagnosisTimeout;
  if (showsMismatch()) return blameMismatch(timeIsUp);
  if (!suspicion_) return {};

  const bool isTimeout = suspicion_->fallback.kind == Failure::Kind::kTimeout;
  const std::vector<int> silent = silentRanks();
  // No status can explain a broken link. It is a fault if its rank is not found gone in this time.
  if (!timeIsUp && !(isTimeout && silent.empty())) return {};
  if (!isTimeout) return suspicion_->fallback;

  std::optional<Failure> failure = silent.empty() ? blameLate() : blameSilent(silent, latest);
  if (!failure) return suspicion_->fallback;
  failure->cause.insert(0, suspicion_->preamble);
  return failure;
}

std::vector<int> FaultDiagnosis::silentRanks() const {
  std::vector<int> silent;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (rank != roster_.rank && !statuses_.contains(rank) && !absent_.contains(rank))
      silent.push_back(rank);
  }
  return silent;
}

std::optional<Failure> FaultDiagnosis::blameMismatch(bool timeIsUp) const {
  constexpr std::size_t kGroupsShown = 4;
  const std::vector<SignatureGroup> groups = groupBySignature(statuses_);
  std::size_t known = 0;
  for (const SignatureGroup& group : groups) known += group.ranks.size();
  if (known + absent_.size() < roster_.members.size() && !timeIsUp) return {};

  // With no largest group, nobody can say who is right.
  const bool hasUsual = groups[0].ranks.size() > groups[1].ranks.size();
  Failure failure{
      Failure::Kind::kMismatch, {}, fmt::format("call #{} differs: ", sequence_), sequence_};
  const std::size_t firstOdd = hasUsual ? 1 : 0;
  for (std::size_t i = firstOdd; i < groups.size(); ++i) {
    failure.ranks.insert(failure.ranks.end(), groups[i].ranks.begin(), groups[i].ranks.end());
    if (i > kGroupsShown) continue;
    failure.cause += fmt::format("{}{} called {}", i == firstOdd ? "" : "; ",
                                 roster_.identify(groups[i].ranks), groups[i].signature.describe());
  }
  if (hasUsual)
    failure.cause += fmt::format("; the others called {}", groups[0].signature.describe());
  std::ranges::sort(failure.ranks);
  return failure;
}

std::optional<Failure> FaultDiagnosis::blameSilent(const std::vector<int>& silent,
                                                   const LatestCalls& latest) const {
  const char* state = "frozen or unreachable";
  for (const int rank : silent) {
    const mesh::PeerLiveness liveness = roster_.peer(rank).liveness();
    if (liveness == mesh::PeerLiveness::kFrozen)
      state = "frozen: the host answers, the process does not";
    if (liveness == mesh::PeerLiveness::kUnreachable)
      state = "unreachable: not even the host answers";
  }
  return Failure{Failure::Kind::kTimeout, silent,
                 fmt::format("{} {} {}; {}", roster_.identify(silent),
                             silent.size() == 1 ? "is" : "are", state, lastCallOf(silent, latest)),
                 sequence_};
}

// A silent rank has entered the call that it last showed, and any that has ended here and could
// not have without it.
std::string FaultDiagnosis::lastCallOf(const std::vector<int>& silent,
                                       const LatestCalls& latest) const {
  std::pair<std::uint64_t, call::Signature> last;
  if (const auto known = latest.find(silent.front()); known != latest.end() && silent.size() == 1)
    last = known->second;
  for (std::uint64_t sequence = ownCalls_.finished(); sequence > last.first; --sequence) {
    const std::optional<call::Signature> signature = ownCalls_.find(sequence);
    if (!signature) break;
    if (needsAllRanks(*signature, roster_.rank)) last = {sequence, *signature};
  }
  if (last.first == 0) return "no collective is known to have been entered there";
  return fmt::format("the last call known to have been entered there was #{}, {}", last.first,
                     last.second.describe());
}

// A rank that is itself stuck in an earlier call is only held up, so those outside any call come
// first.
std::optional<Failure> FaultDiagnosis::blameLate() const {
  if (sequence_ == kNever) return {};
  const auto blame = [](const RankStatus& status) {
    return std::pair(status.entered != status.finished, status.entered);
  };
  const RankStatus* worst = nullptr;
  for (const auto& [rank, status] : statuses_) {
    if (status.entered >= sequence_) continue;
    if (worst == nullptr || blame(status) < blame(*worst)) worst = &status;
  }
  if (worst == nullptr) return {};

  std::vector<int> late;
  for (const auto& [rank, status] : statuses_) {
    if (blame(status) == blame(*worst)) late.push_back(rank);
  }
  const std::string latest = worst->entered == 0
                                 ? "no collective was entered there yet"
                                 : fmt::format("the last one entered there was #{}, {}",
                                               worst->entered, worst->latest.describe());
  return Failure{Failure::Kind::kTimeout, late,
                 fmt::format("{} {} not made call #{}; {}", roster_.identify(late),
                             late.size() == 1 ? "is alive but has" : "are alive but have",
                             worst->entered + 1, latest),
                 sequence_};
}

}  // namespace wigwag::detail::fault
