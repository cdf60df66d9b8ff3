#include "communicator/recovery.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>

#include "communicator/failure.h"
#include "core/names.h"

namespace wigwag::detail {
namespace {

constexpr std::chrono::milliseconds kQuestionInterval{100};

// A rank's control thread answers whatever the rank is busy with, so this is generous.
constexpr int kQuestionsBeforeSilent = 30;
// A rank that has already made the others wait out a timeout gets only a moment to join them.
constexpr int kQuestionsForOverdue = 10;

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

void Recovery::hear(int sender, WireReader& body) {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
  const auto word = body.get<Word>();
  Member& member = members_[sender];
  member.unanswered = 0;
  if (word == Word::kPart) return member.parts.push_back(body.getString());
  if (word == Word::kFence) isFenced_ = true;
  if (word == Word::kNotYet || word == Word::kFence) return;

  const std::set<int> out = readSet(body, roster_.size());
  const std::set<int> gone = readSet(body, roster_.size());
  if (word == Word::kDecision && out.contains(roster_.rank)) isFenced_ = true;
  if (out_.contains(sender) || isDecided_) return;
  if (out.contains(roster_.rank)) isFenced_ = true;
  if (isFenced_) return;
  if (word == Word::kDecision) return decide(out);
  member.report = out;
  out_.insert(out.begin(), out.end());
  gone_.insert(gone.begin(), gone.end());
  if (word == Word::kQuestion)
    tell(sender, hasJoined_ && hasMajority() ? Word::kReport : Word::kNotYet);
}

void Recovery::hearRollCall(int sender, WireReader& body) {
  const std::lock_guard lock(mutex_);
  members_[sender].unanswered = 0;
  if (body.get<Word>() != Word::kQuestion) return;
  roster_.peer(sender).sendControl(
      startNotice(roster_.id, Notice::kRollCall).put(Word::kReport).bytes());
}

void Recovery::noteLoss(int other, bool isGone) {
  const std::lock_guard lock(mutex_);
  if (isGone) gone_.insert(other);
  if (!isDecided_) out_.insert(other);
  changed_.notify_all();
}

std::vector<int> Recovery::agree(const std::vector<int>& overdue, Deadline deadline,
                                 const std::function<void()>& whileWaiting) {
  std::unique_lock lock(mutex_);
  if (std::exchange(hasJoined_, true)) {
    throw ArgumentError(
        fmt::format("shrink on rank {}: it was already called on this communicator", roster_.rank));
  }
  Deadline nextQuestion{};
  for (int questions = 0; !isDecided_;) {
    throwIfFenced();
    const Clock::time_point now = Clock::now();
    leaveOutTheLost(questions > kQuestionsForOverdue ? overdue : std::vector<int>(),
                    now >= deadline);
    // Checked before anything is told, so that a minority never gets the majority left out.
    if (!hasMajority()) {
      const std::vector<int> reached = survivors();
      std::vector<int> silent;
      std::ranges::set_difference(out_, gone_, std::back_inserter(silent));
      throw PeerError(
          fmt::format(
              "shrink on rank {}: it is in a minority. It reaches {} of the {} ranks that are not "
              "proved dead; {} may go on as a job of their own.",
              roster_.rank, reached.size(), reached.size() + silent.size(), describeRanks(silent)),
          silent);
    }
    if (now >= nextQuestion || told_ != out_) ask();
    if (now >= nextQuestion) {
      nextQuestion = now + kQuestionInterval;
      ++questions;
      for (auto& [rank, member] : members_) ++member.unanswered;
      lock.unlock();
      whileWaiting();
      lock.lock();
    } else if (std::ranges::all_of(survivors(), [&](int rank) {
                 return rank == roster_.rank || members_[rank].report == out_;
               })) {
      decide(out_);
    } else {
      changed_.wait_until(lock, nextQuestion);
    }
  }
  throwIfFenced();
  return survivors();
}

void Recovery::leaveOutTheLost(const std::vector<int>& overdue, bool timeIsUp) {
  for (const int rank : survivors()) {
    if (rank == roster_.rank) continue;
    const Member& member = members_[rank];
    const bool isLate = !member.report && (timeIsUp || std::ranges::binary_search(overdue, rank));
    if (isLate || member.unanswered > kQuestionsBeforeSilent) out_.insert(rank);
  }
}

void Recovery::ask() {
  told_ = out_;
  for (const int rank : survivors()) tell(rank, Word::kQuestion);
}

// Those left out hear it too: that is the fence, whenever they wake or their link returns.
void Recovery::decide(const std::set<int>& out) {
  out_ = out;
  isDecided_ = true;
  for (int rank = 0; rank < roster_.size(); ++rank) tell(rank, Word::kDecision);
}

void Recovery::tell(int other, Word word) {
  if (other == roster_.rank) return;
  WireWriter notice = startNotice(roster_.id, Notice::kRecovery).put(word);
  writeSet(notice, out_);
  writeSet(notice, gone_);
  roster_.peer(other).sendControl(notice.bytes());
}

void Recovery::fenceAllBut(const Roster& successor) {
  const std::lock_guard lock(mutex_);
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (rank != roster_.rank && successor.rankOf(roster_.peer(rank)) < 0) tell(rank, Word::kFence);
  }
}

std::optional<int> Recovery::findAbsentee() {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now < nextRollCall_) return {};
  nextRollCall_ = now + kQuestionInterval;
  const WireWriter question = startNotice(roster_.id, Notice::kRollCall).put(Word::kQuestion);
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (rank == roster_.rank) continue;
    if (members_[rank].unanswered++ > kQuestionsBeforeSilent) return rank;
    roster_.peer(rank).sendControl(question.bytes());
  }
  return {};
}

std::vector<std::string> Recovery::exchange(const std::string& part,
                                            const std::function<void()>& whileWaiting) {
  std::unique_lock lock(mutex_);
  const std::size_t round = round_++;
  const std::vector<int> ranks = survivors();
  const WireWriter notice =
      startNotice(roster_.id, Notice::kRecovery).put(Word::kPart).putString(part);
  for (const int rank : ranks) {
    if (rank != roster_.rank) roster_.peer(rank).sendControl(notice.bytes());
  }
  members_[roster_.rank].parts.push_back(part);

  std::vector<std::string> parts;
  for (const int rank : ranks) {
    while (members_[rank].parts.size() <= round) {
      lock.unlock();
      whileWaiting();
      lock.lock();
      if (members_[rank].parts.size() <= round)
        changed_.wait_for(lock, std::chrono::milliseconds(10));
    }
    parts.push_back(members_[rank].parts[round]);
  }
  return parts;
}

void Recovery::checkNotFenced() {
  const std::lock_guard lock(mutex_);
  throwIfFenced();
}

void Recovery::throwIfFenced() const {
  if (!isFenced_) return;
  throw PeerError(
      fmt::format(
          "shrink on rank {0}: rank {0} is fenced out. It was frozen, cut off or late, and the "
          "others go on without it.",
          roster_.rank),
      {roster_.rank});
}

bool Recovery::hasMajority() const {
  return 2 * (roster_.members.size() - out_.size()) > roster_.members.size() - gone_.size();
}

std::vector<int> Recovery::survivors() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (!out_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace wigwag::detail
