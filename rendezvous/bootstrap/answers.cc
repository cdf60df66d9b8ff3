#include "rendezvous/bootstrap/answers.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "core/names.h"

namespace wigwag::detail::bootstrap {
namespace {

// How far past its own size the asker looks for ranks that were told a greater one.
constexpr int kMaxSurplusRanks = 1024;

}  // namespace

Answers::Answers(const std::map<int, RankRecord>& records, int size, std::uint64_t query)
    : size_(size) {
  std::multimap<std::uint64_t, int> acknowledgedBy;
  std::vector<int> found;
  for (const auto& [rank, record] : records) {
    for (const auto& entry : record.acknowledged) acknowledgedBy.emplace(entry.first, rank);
    if (record.answered != query) continue;
    answered_[rank] = &record;
    ranksBySize_[record.size].push_back(rank);
    size_ = std::clamp(record.size, size_, size + kMaxSurplusRanks);
    found.push_back(rank);
  }
  for (std::size_t next = 0; next < found.size(); ++next) {
    const RankRecord& record = records.at(found[next]);
    if (!arrived_.emplace(found[next], &record).second) continue;
    for (auto [entry, end] = acknowledgedBy.equal_range(record.nonce); entry != end; ++entry)
      found.push_back(entry->second);
  }
  usualSize_ = std::ranges::max_element(ranksBySize_, {}, [](const auto& entry) {
                 return std::pair(entry.second.size(), -entry.second.front());
               })->first;
  mayMoreHaveArrived_ = std::ranges::any_of(missing(), [&](int rank) {
    const auto record = records.find(rank);
    return record != records.end() &&
           std::ranges::all_of(record->second.acknowledged,
                               [](const auto& entry) { return entry.second.empty(); });
  });
}

std::vector<int> Answers::ranksWith(Problem problem) const {
  std::vector<int> ranks;
  for (const auto& [rank, record] : answered_) {
    if (record->problem == problem) ranks.push_back(rank);
  }
  return ranks;
}

bool Answers::hasProblem() const { return ranksWith(Problem::kNone).size() < answered_.size(); }

bool Answers::hasWrongRankOrSize() const {
  return !ranksWith(Problem::kDuplicate).empty() || (hasProblem() && ranksBySize_.size() > 1);
}

std::vector<int> Answers::missingFrom(const std::map<int, const RankRecord*>& present) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::min(usualSize_, size_); ++rank) {
    if (!present.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> Answers::awaitedAndSilent() const {
  std::set<int> awaited;
  for (const auto& [rank, record] : answered_) {
    if (record->awaited >= 0 && !answered_.contains(record->awaited))
      awaited.insert(record->awaited);
  }
  return {awaited.begin(), awaited.end()};
}

// In a later allgather, the ranks that nobody waits for may have finished.
std::vector<int> Answers::silent() const {
  std::vector<int> ranks = awaitedAndSilent();
  if (!ranks.empty()) return ranks;
  ranks = missingFrom(answered_);
  std::erase_if(ranks, [this](int rank) { return !arrived_.contains(rank); });
  return ranks;
}

std::vector<int> Answers::missing() const {
  return awaitedAndSilent().empty() ? missingFrom(arrived_) : std::vector<int>();
}

std::vector<int> Answers::absent() const {
  std::vector<int> ranks = missing();
  return ranks.empty() ? silent() : ranks;
}

SetupDiagnosis Answers::compareSettings() const {
  SetupDiagnosis diagnosis;
  for (const auto& [size, ranks] : ranksBySize_) {
    if (size == usualSize_) continue;
    diagnosis.add(ranks, fmt::format("gave the size as {}, but {} as {}", size,
                                     describeRanks(ranksBySize_.at(usualSize_)), usualSize_));
  }
  const std::size_t count = answered_.begin()->second->settings.size();
  for (std::size_t index = 0; index < count && diagnosis.text.empty(); ++index) {
    std::map<std::string, std::vector<int>> ranksByValue;
    for (const auto& [rank, record] : answered_)
      ranksByValue[index < record->settings.size() ? record->settings[index] : ""].push_back(rank);
    diagnosis = SetupDiagnosis::ofSetting(ranksByValue);
  }
  return diagnosis;
}

SetupDiagnosis Answers::diagnose(std::chrono::milliseconds timeout) const {
  SetupDiagnosis diagnosis = compareSettings();
  const auto addFirstWith = [&](Problem problem) {
    if (const std::vector<int> ranks = ranksWith(problem); !ranks.empty())
      diagnosis.add({ranks.front()}, "failed: " + answered_.at(ranks.front())->error);
  };
  const std::vector<int> duplicated = ranksWith(Problem::kDuplicate);
  diagnosis.add(duplicated, duplicated.size() == 1 ? "was given to more than one process"
                                                   : "were each given to more than one process");
  addFirstWith(Problem::kFailed);

  if (timeout.count() == 0) {
    diagnosis.add(missingFrom(arrived_), "had not arrived by then");
  } else {
    diagnosis.add(missing(), "did not arrive within " + describeSeconds(timeout));
    diagnosis.add(silent(), fmt::format("arrived, but then did not answer (the timeout is {})",
                                        describeSeconds(timeout)));
  }
  if (diagnosis.text.empty()) addFirstWith(Problem::kCannotConnect);  // else it may be an effect
  if (diagnosis.text.empty()) {
    diagnosis.text = timeout.count() == 0 ? "another job is using the same store"
                                          : "every rank answers, but they did not finish within " +
                                                describeSeconds(timeout);
  }
  return diagnosis;
}

}  // namespace wigwag::detail::bootstrap
