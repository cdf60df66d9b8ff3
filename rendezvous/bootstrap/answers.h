#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <vector>

#include "rendezvous/bootstrap/rendezvous_keys.h"

namespace wigwag::detail::bootstrap {

// What the records of all ranks show after a query.
//
// A rank has *arrived* if its record answers the query, or acknowledges that of a rank which has
// arrived. Any other record may be left from an earlier run. It is taken for one if it holds an
// address, as that is written only for a neighbour that was running.
class Answers {
 public:
  // `size` is the asker's. `records` must outlive this object.
  Answers(const std::map<int, RankRecord>& records, int size, std::uint64_t query);

  // The greatest size that a rank was told.
  int size() const { return size_; }
  int count() const { return static_cast<int>(answered_.size()); }
  int lowestRank() const { return answered_.begin()->first; }
  // Whether every rank has answered that has arrived, or may have.
  bool areComplete() const { return silent().empty() && !mayMoreHaveArrived_; }
  bool hasProblem() const;
  // Then the ranks that are missing may never have been started.
  bool hasWrongRankOrSize() const;

  // Those that have not arrived, or if all have, those that do not answer.
  std::vector<int> absent() const;
  // `timeout` is zero unless it has passed.
  SetupDiagnosis diagnose(std::chrono::milliseconds timeout) const;

 private:
  std::vector<int> ranksWith(Problem problem) const;
  std::vector<int> missingFrom(const std::map<int, const RankRecord*>& present) const;
  std::vector<int> awaitedAndSilent() const;
  std::vector<int> silent() const;
  std::vector<int> missing() const;
  SetupDiagnosis compareSettings() const;

  std::map<int, const RankRecord*> answered_;
  std::map<int, const RankRecord*> arrived_;
  std::map<int, std::vector<int>> ranksBySize_;
  int size_;
  int usualSize_;
  bool mayMoreHaveArrived_ = false;
};

}  // namespace wigwag::detail::bootstrap
