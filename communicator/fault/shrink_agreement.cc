#include "communicator/fault/shrink_agreement.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>

#include "communicator/fault/failure.h"
#include "core/names.h"
#include "core/timing.h"

namespace wigwag::detail::fault {
namespace {

constexpr auto kQuestionsBeforeSilent = timing::kShrinkSilenceLimit / timing::kShrinkQueryInterval;
constexpr auto kQuestionsForOverdue = timing::kShrinkOverdueLimit / timing::kShrinkQueryInterval;

void writeSet(WireWriter& writer, const std::set<int>& ranks) {
  writeRanks(writer, {ranks.begin(), ranks.end()});
}

std::set<int> readSet(WireReader& reader, int size) {
  std::set<int> ranks;
  for (const int rank : readRanks(reader)) {
    if (rank < 0 || rank >= size) throw Error("a survivor named a rank that does not exist");
    ranks.insert(rank);
  }
  return ranks;
}

}  // namespace

void ShrinkAgreement::onMessage(int sender, WireReader& body) {
  const MutexLock lock(mutex_);
  changed_.notifyAll();
  const auto kind = body.get<Kind>();
  Member& member = members_[sender];
  member.unanswered = 0;
  if (kind == Kind::kPart) return member.parts.push_back(body.getString());
  if (kind == Kind::kVote) return takeVote(body);
  if (kind == Kind::kFence) isFenced_ = true;
  if (kind == Kind::kNotYet || kind == Kind::kFence) return;

  const std::set<int> excluded = readSet(body, roster_.size());
  const std::set<int> gone = readSet(body, roster_.size());
  if (kind == Kind::kDecision && excluded.contains(roster_.rank)) isFenced_ = true;
  if (excluded_.contains(sender) || isDecided_) return;
  if (excluded.contains(roster_.rank)) isFenced_ = true;
  if (isFenced_) return;
  if (kind == Kind::kDecision) return decide(excluded);
  member.report = excluded;
  excluded_.insert(excluded.begin(), excluded.end());
  gone_.insert(gone.begin(), gone.end());
  if (kind == Kind::kQuestion)
    send(sender, hasJoined_ && hasMajority() ? Kind::kReport : Kind::kNotYet);
}

void ShrinkAgreement::onPing(int sender, WireReader& body) {
  const MutexLock lock(mutex_);
  members_[sender].unanswered = 0;
  if (body.get<Kind>() != Kind::kQuestion) return;
  roster_.peer(sender).sendControl(
      startControlMessage(roster_.id, ControlMessage::kPing).put(Kind::kReport).bytes());
}

void ShrinkAgreement::noteLoss(int other, bool isGone) {
  const MutexLock lock(mutex_);
  if (isGone) gone_.insert(other);
  // Before the news of its death, which may reach ranks that the vote did not.
  if (isGone && !members_[other].votedAgainst.empty()) sendVoteOf(other, /*isPassedOn=*/true);
  if (!isDecided_) excluded_.insert(other);
  changed_.notifyAll();
}

std::vector<int> ShrinkAgreement::agree(const std::vector<int>& overdue, Deadline deadline,
                                        const std::function<void()>& whileWaiting) {
  MutexLock lock(mutex_);
  if (std::exchange(hasJoined_, true)) {
    throw ArgumentError(
        fmt::format("shrink on rank {}: it was already called on this communicator", roster_.rank));
  }
  Deadline nextQuestion{};
  std::set<int> sent;  // excluded_, as the others last got it
  for (int questions = 0; !isDecided_;) {
    throwIfFenced();
    const Clock::time_point now = Clock::now();
    excludeSilent(questions > kQuestionsForOverdue ? overdue : std::vector<int>(), now >= deadline);
    // Checked before anything is sent, so that a minority never gets the majority left out.
    if (!hasMajority()) {
      const std::vector<int> reached = survivors();
      const std::vector<int> silent = rivals();
      throw PeerError(
          fmt::format(
              "shrink on rank {}: it is in a minority. It reaches {} of the {} ranks that are not "
              "proved dead; {} may go on as a job of their own.",
              roster_.rank, reached.size(), reached.size() + silent.size(), describeRanks(silent)),
          silent);
    }
    if (now >= nextQuestion || sent != excluded_) {
      sent = excluded_;
      for (const int rank : survivors()) send(rank, Kind::kQuestion);
    }
    if (now >= nextQuestion) {
      nextQuestion = now + timing::kShrinkQueryInterval;
      ++questions;
      for (auto& [rank, member] : members_) ++member.unanswered;
      lock.unlock();
      whileWaiting();
      lock.lock();
    } else if (doAllAgree()) {
      decide(excluded_);
    } else {
      changed_.waitUntil(lock, nextQuestion);
    }
  }
  throwIfFenced();
  return survivors();
}

void ShrinkAgreement::excludeSilent(const std::vector<int>& overdue, bool timeIsUp) {
  for (const int rank : survivors()) {
    if (rank == roster_.rank) continue;
    const Member& member = members_[rank];
    const bool isLate = !member.report && (timeIsUp || std::ranges::binary_search(overdue, rank));
    if (isLate || member.unanswered > kQuestionsBeforeSilent) excluded_.insert(rank);
  }
}

bool ShrinkAgreement::doAllAgree() {
  for (const int rank : survivors()) {
    if (rank != roster_.rank && members_[rank].report != excluded_) return false;
  }
  return true;
}

// Those left out get it too: that is the fence, whenever they wake or their link returns.
void ShrinkAgreement::decide(const std::set<int>& excluded) {
  excluded_ = excluded;
  isDecided_ = true;
  for (int rank = 0; rank < roster_.size(); ++rank) send(rank, Kind::kDecision);
}

void ShrinkAgreement::send(int other, Kind kind) {
  if (other == roster_.rank) return;
  if (kind == Kind::kQuestion || kind == Kind::kReport) vote();
  WireWriter message = startControlMessage(roster_.id, ControlMessage::kShrink).put(kind);
  writeSet(message, excluded_);
  writeSet(message, gone_);
  roster_.peer(other).sendControl(message.bytes());
}

void ShrinkAgreement::vote() {
  std::set<int>& against = members_[roster_.rank].votedAgainst;
  const std::size_t before = against.size();
  std::ranges::set_difference(excluded_, gone_, std::inserter(against, against.end()));
  if (against.size() > before) sendVoteOf(roster_.rank, /*isPassedOn=*/false);
}

void ShrinkAgreement::takeVote(WireReader& body) {
  const auto voter = body.get<int>();
  const bool isPassedOn = body.get<std::uint8_t>() != 0;
  std::set<int> ranks = readSet(body, roster_.size());
  Member& member = members_[voter];
  std::set<int>& against = member.votedAgainst;
  const std::size_t before = against.size();
  against.merge(ranks);
  if (isPassedOn && (against.size() > before || !std::exchange(member.isVotePassedOn, true)))
    sendVoteOf(voter, isPassedOn);
}

void ShrinkAgreement::sendVoteOf(int voter, bool isPassedOn) {
  WireWriter message = startControlMessage(roster_.id, ControlMessage::kShrink).put(Kind::kVote);
  writeSet(message.put(voter).put<std::uint8_t>(isPassedOn), members_[voter].votedAgainst);
  for (mesh::Peer* peer : roster_.peers) {
    if (peer != nullptr && (!isPassedOn || peer->isControlConnected()))
      peer->sendControl(message.bytes());
  }
}

void ShrinkAgreement::fenceAllBut(const setup::Roster& successor) {
  const MutexLock lock(mutex_);
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (rank != roster_.rank && successor.rankOf(roster_.peer(rank)) < 0) send(rank, Kind::kFence);
  }
}

std::optional<int> ShrinkAgreement::findSilentMember() {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now < nextPing_) return {};
  nextPing_ = now + timing::kShrinkQueryInterval;
  const WireWriter question =
      startControlMessage(roster_.id, ControlMessage::kPing).put(Kind::kQuestion);
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (rank == roster_.rank) continue;
    if (members_[rank].unanswered++ > kQuestionsBeforeSilent) return rank;
    roster_.peer(rank).sendControl(question.bytes());
  }
  return {};
}

std::vector<std::string> ShrinkAgreement::exchange(const std::string& part,
                                                   const std::function<void(bool)>& whileWaiting) {
  MutexLock lock(mutex_);
  const std::size_t round = round_++;
  const std::vector<int> ranks = survivors();
  const WireWriter message =
      startControlMessage(roster_.id, ControlMessage::kShrink).put(Kind::kPart).putString(part);
  for (const int rank : ranks) {
    if (rank != roster_.rank) roster_.peer(rank).sendControl(message.bytes());
  }
  members_[roster_.rank].parts.push_back(part);

  std::vector<std::string> parts;
  for (const int rank : ranks) {
    while (members_[rank].parts.size() <= round) {
      bool isPartLost = false;
      for (const int other : ranks)
        isPartLost = isPartLost || (gone_.contains(other) && members_[other].parts.size() <= round);
      lock.unlock();
      whileWaiting(isPartLost);
      lock.lock();
      if (members_[rank].parts.size() <= round)
        changed_.waitUntil(lock, Clock::now() + timing::kShrinkPollInterval);
    }
    parts.push_back(members_[rank].parts[round]);
  }
  return parts;
}

void ShrinkAgreement::checkNotFenced() {
  const MutexLock lock(mutex_);
  throwIfFenced();
}

void ShrinkAgreement::throwIfFenced() const {
  if (!isFenced_) return;
  throw PeerError(
      fmt::format(
          "shrink on rank {0}: rank {0} is fenced out. It was frozen, cut off or late, and the "
          "others go on without it.",
          roster_.rank),
      {roster_.rank});
}

std::vector<int> ShrinkAgreement::rivals() const {
  std::vector<int> ranks;
  for (const int rank : excluded_) {
    const auto member = members_.find(rank);
    if (!gone_.contains(rank) ||
        (member != members_.end() && member->second.votedAgainst.contains(roster_.rank)))
      ranks.push_back(rank);
  }
  return ranks;
}

bool ShrinkAgreement::hasMajority() const {
  const std::vector<int> reached = survivors();
  const std::vector<int> others = rivals();
  return reached.size() > others.size() || (reached.size() == others.size() && reached < others);
}

std::vector<int> ShrinkAgreement::survivors() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (!excluded_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace wigwag::detail::fault
