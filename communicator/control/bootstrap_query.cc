// The part of `Bootstrap` that finds out why a set-up does not end: asking, answering, and reading
// the answers.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "communicator/control/bootstrap.h"
#include "core/hash.h"

namespace wigwag::detail::control {

Duration Bootstrap::answerTime() const {
  return timing::kBootstrapAnswerTime + own_.size * timing::kBootstrapScanPerRank;
}

// It stops being one if the allgather whose timeout it asked about ends after all.
bool Bootstrap::isAsker() const {
  return isQueryFresh() && query_.askerNonce == own_.nonce &&
         (query_.timeout.count() == 0 || hasTimedOut(readAt_));
}

bool Bootstrap::areAnswersDue() const {
  const bool haveAllAnswered = isQueryFresh() && readAt_ >= querySeenAt_ + answerTime();
  return (wantsAbsent_ && haveAllAnswered) ||
         (isAsker() && (query_.timeout.count() == 0 || haveAllAnswered));
}

void Bootstrap::readAnswers(std::map<int, Record> records) {
  if (!pass_) return;
  for (auto& [rank, record] : records) pass_->records[rank] = std::move(record);
  if (pass_->nextRank < ranksToAsk_) return;
  Pass pass = std::move(*pass_);
  pass_.reset();
  const std::string earlierRun = describeEarlierRun(pass.records);
  (pass.records[rank_] = own_).answered = query_.id;
  const bootstrap::Answers answers(pass.records, own_.size, query_.id);
  // The ranks beyond those that were read would pass for missing.
  if (std::exchange(ranksToAsk_, answers.size()) < answers.size()) return;
  if (std::exchange(answerCount_, answers.count()) != answers.count()) lastAnswerAt_ = readAt_;

  if (wantsAbsent_ && pass.start >= querySeenAt_ + answerTime()) {
    wantsAbsent_ = false;
    if (answers.lowestRank() == rank_) output_.absent = answers.absent();
    std::erase_if(output_.absent, [&](int rank) { return rank >= own_.size; });
  }
  if (!isAsker() || !isDiagnosisDue(answers, pass.start)) return;
  bootstrap::SetupDiagnosis diagnosis = answers.diagnose(query_.timeout);
  if (answers.lowestRank() != 0 && allgathersEnded_ == 0) diagnosis.text += earlierRun;
  publish({query_.id, own_.size, std::move(diagnosis)});
}

bool Bootstrap::isDiagnosisDue(const bootstrap::Answers& answers,
                               Clock::time_point readSince) const {
  if (query_.timeout.count() == 0) {  // a problem is held back for the ranks that are still to come
    return (answers.hasProblem() && answers.count() >= answers.size()) ||
           (answers.hasWrongRankOrSize() &&
            readSince > lastAnswerAt_ + timing::kBootstrapStragglerWait);
  }
  if (!answers.areComplete()) {
    return readSince >= std::min(deadlineAfter(linkTimeout_, querySeenAt_),
                                 deadlineAfter(timeout_, lastAnswerAt_));
  }
  // With nothing else wrong, the rank that answered last may be about to let the set-up finish.
  return answers.hasProblem() || !answers.absent().empty() ||
         readSince >= lastAnswerAt_ + answerTime();
}

// For ranks that may have come too late.
std::string Bootstrap::describeEarlierRun(const std::map<int, Record>& records) const {
  if (earlierFailure_)
    return ". An earlier set-up in this store had already failed: " +
           earlierFailure_->diagnosis.text.substr(0, earlierFailure_->diagnosis.text.find(". An "));
  const auto root = records.find(0);
  if (root == records.end() || root->second.size == own_.size) return {};
  return fmt::format(". The last rank 0 to use this store gave the size as {}", root->second.size);
}

void Bootstrap::noteQuery(const bootstrap::Query& query) {
  if (std::exchange(query_, query).id == query.id) return;
  querySeenAt_ = heartbeatSeenAt_ = lastAnswerAt_ = readAt_;
  pass_.reset();
  if (isQueryFresh() && query.asker == rank_ && query.askerNonce != own_.nonce &&
      allgathersEnded_ == 0)
    noteProblem(Problem::kDuplicate);
}

// An asker gets as long as it would give a silent rank, and what the askers before it have taken.
// So however slow they all are, one gets enough time in the end.
bool Bootstrap::hasAskerStopped() const {
  const Duration taken = std::max(querySeenAt_, deadline_) - deadline_;
  return readAt_ >=
         deadlineAfter(std::min(timeout_, linkTimeout_), heartbeatSeenAt_ + answerTime() + taken);
}

void Bootstrap::ask() {
  wantsAbsent_ = wantsAbsent_ && std::ranges::none_of(neighbours_, [&](const auto& entry) {
                   return entry.first < rank_ && (entry.second.isRunning || entry.second.address);
                 });
  const bool isLate = hasTimedOut(readAt_);
  // Answers from before the timeout do not show who has stopped since. Nor do those from before the
  // allgather moved on, which may name a rank that has finished.
  const bool hasMovedOn = own_.answered == query_.id && own_.awaited != awaitedRank();
  const bool willBeRead = isQueryFresh() && query_.askerNonce != 0;
  const bool needsNewQuery = isLate
                                 ? !isQueryAboutTimeout() || hasMovedOn || hasAskerStopped()
                                 : !willBeRead && (own_.problem != Problem::kNone || wantsAbsent_);
  if (needsNewQuery) {
    output_.query = {mix(own_.nonce, ++queriesAsked_), rank_, own_.nonce,
                     isLate ? timeout_ : std::chrono::milliseconds()};
  } else if (isQueryAboutTimeout() && isAsker()) {
    output_.heartbeat = heartbeat_ + 1;
  }
}

void Bootstrap::answer() {
  const std::uint64_t latest = output_.query.value_or(query_).id;
  if (latest == 0 || std::exchange(own_.answered, latest) == latest) return;
  own_.awaited = awaitedRank();
  hasRecordChanged_ = true;
}

}  // namespace wigwag::detail::control
