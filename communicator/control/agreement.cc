#include "communicator/control/agreement.h"

#include <algorithm>
#include <array>
#include <utility>

namespace wigwag::detail::control {
namespace {

constexpr std::array kLastingSets{&Agreement::State::ended, &Agreement::State::witnessed,
                                  &Agreement::State::joined, &Agreement::State::busy};
constexpr std::array kOtherSets{&Agreement::State::excluded, &Agreement::State::answered,
                                &Agreement::State::voted};

void dropVotes(Agreement::State& state) {
  state.voted = {};
  state.finished = Agreement::State().finished;
}

}  // namespace

void Agreement::State::write(WireWriter& writer) const {
  writer.put(round).put(finished).put<std::uint8_t>(isDecided);
  for (const auto set : kLastingSets) (this->*set).write(writer);
  for (const auto set : kOtherSets) (this->*set).write(writer);
}

Agreement::State Agreement::State::read(WireReader& reader, int size) {
  State state;
  state.round = reader.get<std::uint32_t>();
  state.finished = reader.get<std::uint64_t>();
  state.isDecided = reader.get<std::uint8_t>() != 0;
  for (const auto set : kLastingSets) state.*set = RankSet::read(reader, size);
  for (const auto set : kOtherSets) state.*set = RankSet::read(reader, size);
  return state;
}

Agreement::Agreement(int rank, int size, Duration linkTimeout)
    : rank_(rank), size_(size), linkTimeout_(linkTimeout) {}

void Agreement::open() {
  if (!gossip_) gossip_.emplace(rank_, size_);
}

void Agreement::join(std::uint64_t finished, const RankSet& overdue, Duration timeout) {
  open();
  timeout_ = timeout;
  joinedAt_ = time_.elapsed();
  finished_ = finished;
  overdue_ = overdue - RankSet{rank_};
}

void Agreement::withdraw() {
  open();
  if (outcome_ == Outcome::kOpen) end(Outcome::kWithdrawn);
}

// A rank that will never vote again is its own witness: its state holds all its votes so far.
void Agreement::end(Outcome outcome) {
  if (outcome == Outcome::kMinority || outcome == Outcome::kWithdrawn) noteEnded(rank_, true);
  outcome_ = outcome;
  state_.isDecided = state_.isDecided || outcome == Outcome::kDecided;
  if (gossip_) mustTell_ = gossip_->contactRanks();
}

void Agreement::noteEntered(int other) {
  if (entered_) entered_->insert(other);
}

void Agreement::noteEnded(int other, bool isWitnessed) {
  if (outcome_ != Outcome::kOpen || movedOn_.contains(other)) return;
  bool isNews = exclude({other});
  isNews |= state_.ended.insert(other);
  const bool hasEntered = !entered_ || entered_->contains(other);
  if (isWitnessed && (other == rank_ || (hasEntered && areNeighbours(rank_, other, size_))))
    isNews |= state_.witnessed.insert(other);
  if (isNews && gossip_) gossip_->noteChange();
}

void Agreement::noteMovedOn(int other) {
  movedOn_.insert(other);
  suspects_.insert(other);
}

bool Agreement::exclude(const RankSet& ranks) {
  if (!state_.excluded.merge(ranks)) return false;
  dropVotes(state_);
  return true;
}

void Agreement::startRound(std::uint32_t round) {
  state_.round = round;
  state_.answered = {};
  dropVotes(state_);
  roundAt_ = time_.elapsed();
}

void Agreement::receive(int sender, const State& theirs) {
  if (outcome_ != Outcome::kOpen && outcome_ != Outcome::kDecided) return;
  open();
  if (theirs.excluded.contains(rank_)) {
    state_ = theirs;  // passed on as it is, for excluded ranks that no voter is connected to
    // One that has not called shrink here may be going over to another group, by a grow.
    if (outcome_ == Outcome::kOpen && hasJoined()) state_.ended.insert(rank_);
    return end(Outcome::kFenced);
  }
  if (state_.excluded.contains(sender)) {
    if (theirs.isDecided) noteMovedOn(sender);
    if (!theirs.excluded.contains(sender)) mustTell_.push_back(sender);
  } else if (outcome_ == Outcome::kDecided) {
    if (!theirs.isDecided) mustTell_.push_back(sender);
  } else if (theirs.isDecided) {
    state_ = theirs;
    end(Outcome::kDecided);
  } else if (gossip_) {
    if (merge(theirs)) gossip_->noteChange();
    gossip_->noteSender(sender, theirs == state_, time_.elapsed());
  }
  // That is as good as a goodbye, so a fenced rank need not exit in order to be no rival.
  if (theirs.ended.contains(sender)) noteEnded(sender, /*isWitnessed=*/true);
}

bool Agreement::merge(const State& theirs) {
  bool hasGrown = exclude(theirs.excluded) || theirs.round > state_.round;
  for (const auto set : kLastingSets) hasGrown |= (state_.*set).merge(theirs.*set);
  if (theirs.round > state_.round) startRound(theirs.round);
  if (theirs.round < state_.round) return hasGrown;
  hasGrown |= state_.answered.merge(theirs.answered);
  if (theirs.excluded != state_.excluded) return hasGrown;
  state_.finished = std::min(state_.finished, theirs.finished);
  return state_.voted.merge(theirs.voted) || hasGrown;
}

RankSet Agreement::rivalsAmong(const RankSet& excluded) const {
  return state_.ended.includes(excluded) ? RankSet() : excluded - state_.witnessed;
}

bool Agreement::hasQuorum(const RankSet& excluded) const {
  const RankSet rivals = rivalsAmong(excluded);
  const int lead = size_ - excluded.size() - rivals.size();
  return lead > 0 || (lead == 0 && (RankSet::all(size_) - excluded).ranks() < rivals.ranks());
}

RankSet Agreement::suspects() const {
  const Duration waited = time_.elapsed() - joinedAt_;
  RankSet ranks = suspects_;
  if (time_.elapsed() - roundAt_ >= linkTimeout_ + timing::kAnswerTime)
    ranks.merge(RankSet::all(size_) - state_.answered);
  if (waited >= timeout_) ranks.merge(state_.busy - state_.joined);
  if (waited < timing::kShrinkOverdueLimit) return ranks;
  const RankSet all = ranks | (overdue_ - state_.joined);
  return waited >= timeout_ || hasQuorum(state_.excluded | all) ? all : ranks;
}

// Returns whether the state has changed. Suspects are excluded only if that leaves a quorum, so a
// minority never gets the majority left out.
bool Agreement::takePart(Output<State>& output) {
  const Duration now = time_.elapsed();
  bool isNews = state_.answered.insert(rank_);
  if (!hasJoined())
    return (now >= timing::kShrinkOverdueLimit && state_.busy.insert(rank_)) || isNews;
  isNews |= state_.joined.insert(rank_);

  const RankSet wanted = state_.excluded | suspects();
  if (!hasQuorum(wanted)) {
    // The others may yet report an end that lowers the quorum.
    if (!lacksQuorumSince_) lacksQuorumSince_ = now;
    const bool haveAllAnswered = (state_.answered | wanted).size() == size_;
    if (haveAllAnswered && now - *lacksQuorumSince_ >= timing::kAnswerTime) {
      refused_ = wanted;
      end(Outcome::kMinority);
    }
    return isNews;
  }
  lacksQuorumSince_.reset();
  isNews |= exclude(wanted);
  if (announced_.merge(wanted - state_.ended)) output.send(neighboursOf(rank_, size_), state_);
  if (state_.voted.insert(rank_)) {
    state_.finished = std::min(state_.finished, finished_);
    isNews = true;
  }
  if (state_.voted.size() + state_.excluded.size() == size_) {
    end(Outcome::kDecided);
  } else if (now - roundAt_ >= timing::kLivenessRoundInterval &&
             (state_.answered | state_.excluded).size() == size_) {
    startRound(state_.round + 1);
    takePart(output);
    return true;
  }
  return isNews;
}

Output<Agreement::State> Agreement::tick(Clock::time_point now) {
  Output<State> output;
  if (!gossip_) return output;
  time_.advanceTo(now);
  if (outcome_ == Outcome::kOpen && takePart(output)) gossip_->noteChange();
  output.send(std::exchange(mustTell_, {}), state_);
  if (outcome_ != Outcome::kOpen) return output;

  const Duration elapsed = time_.elapsed();
  const RankSet skipped = state_.excluded | suspects_;
  output.newContacts = gossip_->repairRing(state_.answered, skipped, elapsed - roundAt_, elapsed);
  output.send(gossip_->takeDue(state_.excluded, elapsed), state_);
  output.nextTick = gossip_->nextDue(now);
  return output;
}

}  // namespace wigwag::detail::control
