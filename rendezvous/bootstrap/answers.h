#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "rendezvous/bootstrap/rendezvous_keys.h"

namespace wigwag::detail::bootstrap {

// What the records of all ranks show after a query.
//
// A rank has *arrived* if its record answers the query, or acknowledges that of a rank which has
// arrived. Any other record may be left from an earlier run.
//
// A rank that has arrived needs to answer only one of the queries about a timeout. So on slow
// hosts, where one query replaces another before all have read it, the answers still add up.
class Answers {
 public:
  // `size` is the asker's, whose own record must answer one of `queries`. `lateAllgather` is the
  // `allgather` of a query about a timeout. `records` must outlive this object.
  Answers(const std::map<int, RankRecord>& records, int size,
          const std::vector<std::uint64_t>& queries, std::optional<int> lateAllgather);

  // The greatest size that a rank was told.
  int size() const { return size_; }
  int count() const { return static_cast<int>(answered_.size()); }
  int lowestRank() const { return answered_.begin()->first; }
  // Whether every rank has answered that is known to have arrived.
  bool areComplete() const { return answered_.size() == arrived_.size() && silent().empty(); }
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
  std::vector<int> silent() const;
  SetupDiagnosis compareSettings() const;

  std::map<int, const RankRecord*> answered_;
  std::map<int, const RankRecord*> arrived_;
  std::map<int, std::vector<int>> ranksBySize_;
  int size_;
  int usualSize_;
};

}  // namespace wigwag::detail::bootstrap
