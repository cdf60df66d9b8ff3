#include "communicator/inquiry.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/names.h"

namespace wigwag::detail {
namespace {

// Long enough for a busy host to answer, short enough that the error comes within a second.
constexpr std::chrono::milliseconds kHearing{500};

// The ranks that passed one and the same signature.
struct Camp {
  Signature signature;
  std::vector<int> ranks;
};

// Largest first, and among equals the one with the lowest rank.
std::vector<Camp> campsOf(const std::map<int, Testimony>& testimonies) {
  std::vector<Camp> camps;
  for (const auto& [rank, testimony] : testimonies) {
    if (!testimony.signature) continue;
    auto camp = std::ranges::find(camps, *testimony.signature, &Camp::signature);
    if (camp == camps.end()) camp = camps.insert(camp, {*testimony.signature, {}});
    camp->ranks.push_back(rank);
  }
  std::ranges::stable_sort(camps, std::greater(),
                           [](const Camp& camp) { return camp.ranks.size(); });
  return camps;
}

bool hearsFromAll(const Signature& call, int rank) {
  switch (call.collective) {
    case Collective::kBroadcast:
    case Collective::kScatter:
      return false;
    case Collective::kReduce:
    case Collective::kGather:
      return call.root == rank;
    default:
      return true;
  }
}

}  // namespace

void Testimony::write(WireWriter& writer) const {
  writer.put(rank).put(sequence).put(entered).put(finished).put(latest);
  writer.put<std::uint8_t>(signature ? 1 : 0).put(signature.value_or(Signature{}));
  writeRanks(writer, absent);
}

Testimony Testimony::read(WireReader& reader) {
  Testimony testimony;
  testimony.rank = reader.get<int>();
  testimony.sequence = reader.get<std::uint64_t>();
  testimony.entered = reader.get<std::uint64_t>();
  testimony.finished = reader.get<std::uint64_t>();
  testimony.latest = reader.get<Signature>();
  const bool gotThatFar = reader.get<std::uint8_t>() != 0;
  const auto signature = reader.get<Signature>();
  if (gotThatFar) testimony.signature = signature;
  testimony.absent = readRanks(reader);
  return testimony;
}

Inquiry::Inquiry(const Roster& roster, const CallHistory& ownCalls, std::uint64_t sequence,
                 Clock::time_point now)
    : roster_(roster), ownCalls_(ownCalls), sequence_(sequence), opened_(now) {}

void Inquiry::turnTo(std::uint64_t sequence) {
  sequence_ = sequence;
  testimonies_.clear();
  opened_ = std::max(opened_, Clock::now() - kHearing / 2);
}

void Inquiry::suspect(Suspicion suspicion) {
  if (suspicion_) return;
  // Nobody is called silent without a full hearing, however long ago this was opened.
  if (suspicion.fallback.kind == Failure::Kind::kTimeout) opened_ = Clock::now();
  suspicion_ = std::move(suspicion);
}

void Inquiry::excuse(int rank) {
  absent_.insert(rank);
  if (!suspicion_) return;
  const Failure& suspected = suspicion_->fallback;
  if (suspected.kind == Failure::Kind::kPeer && suspected.firstDoomed == kNever &&
      suspected.ranks == std::vector{rank}) {
    suspicion_.reset();
  }
}

bool Inquiry::hear(const Testimony& testimony) {
  const auto [known, isFirst] = testimonies_.try_emplace(testimony.rank, testimony);
  if (!isFirst && (known->second.signature || !testimony.signature)) return false;
  known->second = testimony;
  absent_.insert(testimony.absent.begin(), testimony.absent.end());
  return true;
}

std::vector<int> Inquiry::summon(Clock::time_point now) {
  const bool isDue = suspicion_ && suspicion_->fallback.kind == Failure::Kind::kTimeout &&
                     now >= opened_ + kHearing / 5;
  return isDue && !std::exchange(hasSummoned_, true) ? silentRanks() : std::vector<int>();
}

bool Inquiry::showsMismatch() const { return campsOf(testimonies_).size() > 1; }

bool Inquiry::isStale(Clock::time_point now) const { return now > opened_ + 4 * kHearing; }

std::optional<Failure> Inquiry::verdict(Clock::time_point now, const LatestCalls& latest) const {
  const bool timeIsUp = now >= opened_ + kHearing;
  if (showsMismatch()) return judgeSignatures(timeIsUp);
  if (!suspicion_) return {};

  const bool isTimeout = suspicion_->fallback.kind == Failure::Kind::kTimeout;
  const std::vector<int> silent = silentRanks();
  // A broken link is mostly a death, whose word is still on its way: give it the time.
  if (!timeIsUp && !(isTimeout && silent.empty())) return {};
  if (!isTimeout) return suspicion_->fallback;

  std::optional<Failure> failure = silent.empty() ? judgeLateness() : judgeSilence(silent, latest);
  if (!failure) return suspicion_->fallback;
  failure->cause.insert(0, suspicion_->preamble);
  return failure;
}

std::vector<int> Inquiry::silentRanks() const {
  std::vector<int> silent;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (rank != roster_.rank && !testimonies_.contains(rank) && !absent_.contains(rank))
      silent.push_back(rank);
  }
  return silent;
}

std::optional<Failure> Inquiry::judgeSignatures(bool timeIsUp) const {
  constexpr std::size_t kCampsShown = 4;
  const std::vector<Camp> camps = campsOf(testimonies_);
  std::size_t heard = 0;
  for (const Camp& camp : camps) heard += camp.ranks.size();
  if (heard + absent_.size() < roster_.members.size() && !timeIsUp) return {};

  // With no largest camp, nobody can say who is right.
  const bool hasUsual = camps[0].ranks.size() > camps[1].ranks.size();
  Failure failure{
      Failure::Kind::kMismatch, {}, fmt::format("call #{} differs: ", sequence_), sequence_};
  const std::size_t firstOdd = hasUsual ? 1 : 0;
  for (std::size_t i = firstOdd; i < camps.size(); ++i) {
    failure.ranks.insert(failure.ranks.end(), camps[i].ranks.begin(), camps[i].ranks.end());
    if (i > kCampsShown) continue;
    failure.cause += fmt::format("{}{} called {}", i == firstOdd ? "" : "; ",
                                 roster_.identify(camps[i].ranks), camps[i].signature.describe());
  }
  if (hasUsual)
    failure.cause += fmt::format("; the others called {}", camps[0].signature.describe());
  std::ranges::sort(failure.ranks);
  return failure;
}

std::optional<Failure> Inquiry::judgeSilence(const std::vector<int>& silent,
                                             const LatestCalls& latest) const {
  const char* state = "frozen or unreachable";
  for (const int rank : silent) {
    const Silence silence = roster_.peer(rank).silence();
    if (silence == Silence::kFrozen) state = "frozen: the host answers, the process does not";
    if (silence == Silence::kUnreachable) state = "unreachable: not even the host answers";
  }
  return Failure{Failure::Kind::kTimeout, silent,
                 fmt::format("{} {} {}; {}", roster_.identify(silent),
                             silent.size() == 1 ? "is" : "are", state, lastCallOf(silent, latest)),
                 sequence_};
}

// A silent rank has entered the call that it last told of, and any that has ended here and could
// not have without it.
std::string Inquiry::lastCallOf(const std::vector<int>& silent, const LatestCalls& latest) const {
  std::pair<std::uint64_t, Signature> last;
  if (const auto heard = latest.find(silent.front()); heard != latest.end() && silent.size() == 1)
    last = heard->second;
  for (std::uint64_t sequence = ownCalls_.finished(); sequence > last.first; --sequence) {
    const std::optional<Signature> signature = ownCalls_.find(sequence);
    if (!signature) break;
    if (hearsFromAll(*signature, roster_.rank)) last = {sequence, *signature};
  }
  if (last.first == 0) return "no collective is known to have been entered there";
  return fmt::format("the last call known to have been entered there was #{}, {}", last.first,
                     last.second.describe());
}

// A rank that is itself stuck in an earlier call is a victim, so those outside any call come first.
std::optional<Failure> Inquiry::judgeLateness() const {
  if (sequence_ == kNever) return {};
  const auto blame = [](const Testimony& witness) {
    return std::pair(witness.entered != witness.finished, witness.entered);
  };
  const Testimony* worst = nullptr;
  for (const auto& [rank, testimony] : testimonies_) {
    if (testimony.entered >= sequence_) continue;
    if (worst == nullptr || blame(testimony) < blame(*worst)) worst = &testimony;
  }
  if (worst == nullptr) return {};

  std::vector<int> late;
  for (const auto& [rank, testimony] : testimonies_) {
    if (blame(testimony) == blame(*worst)) late.push_back(rank);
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

}  // namespace wigwag::detail
