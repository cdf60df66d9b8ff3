#pragma once

#include <span>
#include <string>
#include <vector>

#include "communicator/status/findings.h"

namespace wigwag::detail::status {

// A job, and what is found to hold it up.
struct Snapshot {
  Snapshot(std::vector<RankReport> reports, bool withCalls)
      : job(std::move(reports)), findings(findAll(job)), hasCalls(withCalls) {}

  std::string verdict() const;
  std::vector<int> culprits() const;

  JobReport job;
  std::vector<Finding> findings;
  bool hasCalls;
};

// Each has a file of its name.
std::string renderText(const Snapshot& snapshot, bool listsAll);
std::string renderJson(const Snapshot& snapshot);
std::string renderMetrics(std::span<const Snapshot* const> snapshots);
std::string renderTrace(const JobReport& job);

}  // namespace wigwag::detail::status
