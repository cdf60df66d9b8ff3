#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "communicator/status/job.h"
#include "core/names.h"

namespace wigwag::detail::status {

// Something that holds a job up.
struct Finding {
  enum class Kind : std::uint8_t {
    kFailed,
    kDeadlock,
    kStuck,
    kFrozen,
    kUnreachable,
    kDied,
    kLinkDown,
    kSlowLink,
    kLate
  };

  Kind kind = Kind::kStuck;
  std::vector<int> ranks{};  // those to blame. For a link, those at its ends, or on its hosts.
  std::string text{};        // one or two sentences
  std::string cause{};       // of a stall: the part of the text that stays the same while it lasts
};

// "slow_link"
using detail::nameOf;
std::string_view nameOf(Finding::Kind kind);
// "running", "frozen"
std::string_view nameOf(RankState state);

// Follows the waits of at least `seconds` to the ranks at their root, or round a cycle. (stalls.cc)
std::optional<Finding> findStall(const JobReport& job, double seconds);

// The gravest first. None if the job is healthy.
std::vector<Finding> findAll(const JobReport& job);

// "rank 2 (node-b, pid 4711) is frozen: ...", for ranks in one state that wait for nobody.
std::string describeState(const std::vector<const JobReport::Rank*>& ranks);
Finding::Kind kindOf(RankState state);

}  // namespace wigwag::detail::status
