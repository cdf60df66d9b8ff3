#include "communicator/control/diagnosis.h"

#include <algorithm>
#include <array>
#include <utility>

namespace wigwag::detail::control {
namespace {

using Stage = Diagnosis::Position::Stage;

constexpr std::array kSets{&Diagnosis::State::absent,      &Diagnosis::State::shown,
                           &Diagnosis::State::silent,      &Diagnosis::State::missing,
                           &Diagnosis::State::unreachable, &Diagnosis::State::awaited,
                           &Diagnosis::State::waiting,     &Diagnosis::State::busy};

// Greater for the state that replaces the other.
auto precedenceOf(const Diagnosis::State& state) { return std::pair(state.round, ~state.sequence); }

}  // namespace

void Diagnosis::State::write(WireWriter& writer) const {
  writer.put(round).put(sequence).put(awaitedCall).put(timeout);
  for (const auto set : kSets) (this->*set).write(writer);
  for (const auto& [position, ranks] : positions)
    ranks.write(writer.put(position.stage).put(position.call).put(position.signature));
}

Diagnosis::State Diagnosis::State::read(WireReader& reader, int size) {
  State state;
  state.round = reader.get<std::uint32_t>();
  state.sequence = reader.get<std::uint64_t>();
  state.awaitedCall = reader.get<std::uint64_t>();
  state.timeout = reader.get<Duration>();
  for (const auto set : kSets) state.*set = RankSet::read(reader, size);
  while (!reader.atEnd()) {
    const Position position{reader.get<Stage>(), reader.get<std::uint64_t>(),
                            reader.get<call::Signature::Words>()};
    state.positions[position] = RankSet::read(reader, size);
  }
  return state;
}

Diagnosis::Diagnosis(int rank, int size, Duration linkTimeout, const call::CallHistory& history,
                     const CallProbes& probes, Queries queries)
    : rank_(rank),
      size_(size),
      linkTimeout_(linkTimeout),
      history_(history),
      probes_(probes),
      queries_(std::move(queries)) {}

void Diagnosis::suspect(Suspicion suspicion) {
  if (!isActive_ || time_.elapsed() - newsAt_ > timing::kDiagnosisExpiry) {
    restart(state_.round + 1, suspicion.sequence);
  } else if (suspicion.sequence < state_.sequence) {
    restart(state_.round, suspicion.sequence);
  }
  suspicion_ = std::move(suspicion);
  isActive_ = true;
}

void Diagnosis::noteAbsent(int other) { absent_.insert(other); }

void Diagnosis::stop() {
  isActive_ = false;
  suspicion_.reset();
}

void Diagnosis::restart(std::uint32_t round, std::uint64_t sequence) {
  if (!gossip_) gossip_.emplace(rank_, size_);
  state_ = {};
  state_.round = round;
  state_.sequence = suspicion_ ? std::min(sequence, suspicion_->sequence) : sequence;
  answered_ = {};
  isActive_ = true;
  hasRestarted_ = true;
  noteNews();
}

void Diagnosis::noteNews() {
  newsAt_ = time_.elapsed();
  if (gossip_) gossip_->noteChange();
}

void Diagnosis::receive(int sender, const State& theirs) {
  if (precedenceOf(theirs) > precedenceOf(state_)) restart(theirs.round, theirs.sequence);
  const bool isSameRound = precedenceOf(theirs) == precedenceOf(state_);
  bool hasGrown = false;
  if (isSameRound) {
    for (const auto set : kSets) hasGrown |= (state_.*set).merge(theirs.*set);
    hasGrown |= theirs.awaitedCall > state_.awaitedCall;
    state_.awaitedCall = std::max(state_.awaitedCall, theirs.awaitedCall);
    state_.timeout = std::min(state_.timeout, theirs.timeout);
    for (const auto& [position, ranks] : theirs.positions) {
      if (!state_.positions[position].merge(ranks)) continue;
      answered_.merge(ranks);
      hasGrown = true;
    }
  }
  if (hasGrown) noteNews();
  const auto isEqual = [&](auto set) { return theirs.*set == state_.*set; };
  const bool isCurrent = isSameRound && theirs.positions == state_.positions &&
                         theirs.awaitedCall == state_.awaitedCall &&
                         std::ranges::all_of(kSets, isEqual);
  if (gossip_) gossip_->noteSender(sender, isCurrent, time_.elapsed());
}

Output<Diagnosis::State> Diagnosis::tick(Clock::time_point now) {
  time_.advanceTo(now);
  if (std::exchange(hasRestarted_, false)) startedAt_ = newsAt_ = time_.elapsed();
  Output<State> output;
  if (!isActive_ || !gossip_) return output;
  const Duration elapsed = time_.elapsed();
  report(now);
  output.newContacts = gossip_->repairRing(answered_, state_.absent, elapsed - startedAt_, elapsed);
  output.send(gossip_->takeDue(state_.absent, elapsed), state_);
  output.nextTick = gossip_->nextDue(now);
  finding_ = conclude();
  if (finding_) suspicion_.reset();
  if (!suspicion_ && elapsed - newsAt_ > linkTimeout_ + timing::kDiagnosisExpiry) stop();
  return output;
}

Diagnosis::Position Diagnosis::ownPosition() const {
  const std::uint64_t finished = history_.finished();
  if (onDevice_ && onDevice_->call < state_.sequence && state_.sequence <= finished)
    return *onDevice_;
  const std::uint64_t call = std::min(history_.entered(), state_.sequence);
  const std::optional<call::Signature> signature = history_.find(call);
  const Stage before = finished == call ? Stage::kBetweenCalls : Stage::kInEarlierCall;
  const Stage stage = call < state_.sequence ? before
                      : signature            ? Stage::kEntered
                                             : Stage::kLongPast;
  return {stage, call, signature.value_or(call::Signature{}).words()};
}

// Adds what this rank knows at first hand. It reports its position again only on entering the call.
void Diagnosis::report(Clock::time_point now) {
  bool isNews = state_.absent.merge(absent_);
  const Position own = ownPosition();
  if (answered_.insert(rank_) || own.stage == Stage::kEntered)
    isNews |= state_.positions[own].insert(rank_);
  for (const Gossip::Contact& contact : gossip_->contacts()) {  // NOLINT(*-optional-access)
    const int other = contact.rank;
    if (answered_.contains(other) || state_.absent.contains(other)) continue;
    if (time_.elapsed() - std::max(startedAt_, contact.since) < timing::kAnswerTime) continue;
    isNews |= state_.silent.insert(other);
    if (queries_.isUnreachable(other)) isNews |= state_.unreachable.insert(other);
    if (probes_.hasShown(other, state_.sequence, now)) {
      isNews |= state_.shown.insert(other);
    } else if (areNeighbours(rank_, other, size_)) {
      isNews |= state_.missing.insert(other);
    }
  }
  isNews |= reportWaits();
  if (isNews) noteNews();
}

bool Diagnosis::reportWaits() {
  bool isNews = false;
  if (suspicion_ && suspicion_->sequence == state_.sequence) {
    if (suspicion_->kind == Suspicion::Kind::kMessageTimeout) {
      isNews = state_.awaited.merge(suspicion_->awaited);
    } else if (suspicion_->kind == Suspicion::Kind::kCallTimeout &&
               state_.sequence <= history_.entered() && state_.awaitedCall < state_.sequence) {
      state_.awaitedCall = state_.sequence;
      isNews = true;
    }
    if (isNews) state_.timeout = std::min(state_.timeout, suspicion_->timeout);
  }
  if (history_.entered() < state_.awaitedCall) isNews |= state_.awaited.insert(rank_);
  if (!state_.awaited.contains(rank_) || state_.waiting.contains(rank_) ||
      state_.busy.contains(rank_)) {
    return isNews;
  }
  // A shorter wait may be one of many, and explains no timeout.
  const Waits waits = queries_.waitsLongerThan(state_.timeout / 2);
  const RankSet others = waits.peers - RankSet{rank_};
  state_.awaited.merge(others);
  if (waits.isInCollective) state_.awaitedCall = std::max(state_.awaitedCall, history_.entered());
  (waits.isInCollective || !others.empty() ? state_.waiting : state_.busy).insert(rank_);
  return true;
}

bool Diagnosis::showsMismatch() const {
  return std::ranges::count_if(state_.positions, [](const auto& entry) {
           return entry.first.stage == Stage::kEntered;
         }) > 1;
}

// A round is complete once every rank is accounted for. Where ranks are cut off or very slow it may
// never be. Then it is enough that the news has stopped, if it has shown a culprit.
std::optional<Diagnosis::Finding> Diagnosis::conclude() const {
  using enum Suspicion::Kind;
  const bool isMismatch = showsMismatch();
  if (!suspicion_ && !isMismatch) return std::nullopt;
  const Duration age = time_.elapsed() - startedAt_;
  const bool isQuiet = time_.elapsed() - newsAt_ >= timing::kDiagnosisQuiet;
  const bool isOver = isQuiet && age >= linkTimeout_;
  const bool isComplete = isOver || (answered_ | state_.absent | state_.silent).size() == size_;
  if (!isComplete && !isQuiet) return std::nullopt;
  if (isMismatch || !suspicion_ || suspicion_->kind == kMismatch)
    return concludeMismatch(isOver, isQuiet);

  Finding finding{state_.sequence};
  const RankSet silent = state_.silent - answered_ - state_.absent;
  if (state_.sequence == suspicion_->sequence && history_.entered() < state_.sequence) {
    const RankSet awaited = suspicion_->kind == kMessageTimeout ? suspicion_->awaited : RankSet();
    if (!isQuiet && !(state_.busy | silent | state_.absent).includes(awaited)) return std::nullopt;
    finding.silent = silent & suspicion_->awaited;
    finding.overdue = finding.silent.empty() ? suspicion_->awaited & answered_ : finding.silent;
    if (!awaited.empty() && state_.waiting.includes(awaited)) {
      const bool isFound = followWaits(finding, silent, {});
      if (!isFound && state_.awaitedCall > 0) finding.silent = silent;
      if (isFound || !finding.silent.empty()) finding.heldUp = awaited;
    }
  } else {
    finding.silent = (silent & state_.missing) - state_.shown;
    findLate(finding);
    finding.overdue = finding.silent;
    if (finding.latePosition.stage == Stage::kBetweenCalls) {
      finding.overdue.merge(finding.late);
      const RankSet heldUp = finding.late & state_.waiting;
      const bool areAllHeldUp = !heldUp.empty() && heldUp == finding.late && finding.silent.empty();
      if (areAllHeldUp && !isQuiet) return std::nullopt;
      if (areAllHeldUp && followWaits(finding, silent, entered() | state_.shown))
        finding.heldUp = heldUp;
      if (!areAllHeldUp || !finding.heldUp.empty()) finding.late = finding.late - heldUp;
    }
  }
  if (!isComplete && finding.overdue.empty()) return std::nullopt;
  // With nobody else to hold the call up, those that have stopped in it do.
  const bool isExplained =
      !finding.silent.empty() || !finding.busy.empty() ||
      (!finding.late.empty() && finding.latePosition.stage == Stage::kBetweenCalls);
  if (!isExplained && suspicion_->kind == kCallTimeout && !silent.empty()) {
    if (!isOver && !(state_.shown | state_.missing).includes(silent)) return std::nullopt;
    finding.silent = silent;
    finding.overdue = {};
  }
  if (!finding.silent.empty() && finding.latePosition.stage != Stage::kBetweenCalls)
    finding.late = {};
  finding.isUnreachable = !(finding.silent & state_.unreachable).empty();
  finding.overdue = finding.overdue - state_.unreachable;  // it may have made the call unseen
  return finding;
}

// False, with nothing changed, if the chain has no known end, as in a cycle.
bool Diagnosis::followWaits(Finding& finding, const RankSet& silent,
                            const RankSet& innocent) const {
  const RankSet busy = state_.busy - innocent;
  const RankSet stopped = (silent & state_.awaited) - innocent;
  if (busy.empty() && stopped.empty()) return false;
  finding.busy = busy;
  finding.silent = stopped;
  return true;
}

RankSet Diagnosis::entered() const {
  RankSet all;
  for (const auto& [position, ranks] : state_.positions) {
    if (position.stage == Stage::kEntered) all.merge(ranks);
  }
  return all;
}

// Those that have not reached the call get a moment to. A few answers may have the wrong majority.
// If most agree with this rank and none differs, the rank that it suspects has not answered.
std::optional<Diagnosis::Finding> Diagnosis::concludeMismatch(bool isOver, bool isQuiet) const {
  Finding finding{state_.sequence};
  RankSet known = state_.absent;
  for (const auto& [position, ranks] : state_.positions) {
    if (position.stage != Stage::kEntered) continue;
    finding.versions[position.signature] = ranks;
    known.merge(ranks);
  }
  const bool haveMostAnswered = 2 * answered_.size() >= size_ - state_.absent.size();
  const bool isTimeUp = time_.elapsed() - startedAt_ >= timing::kAnswerTime;
  if (known.size() < size_ && !isOver && !(haveMostAnswered && (isQuiet || isTimeUp)))
    return std::nullopt;
  if (finding.versions.size() < 2) finding.versions.clear();
  return finding;
}

// Those furthest behind, of the ranks that have not entered the call since they reported.
void Diagnosis::findLate(Finding& finding) const {
  const RankSet inCall = entered();
  for (const auto& [position, ranks] : state_.positions) {
    if (position.stage >= Stage::kEntered) return;
    if (finding.late.empty()) finding.latePosition = position;
    if (position.stage != finding.latePosition.stage || position.call != finding.latePosition.call)
      return;
    finding.late.merge(ranks - inCall - state_.absent);
  }
}

}  // namespace wigwag::detail::control
