#pragma once

#include <wigwag/collective_op.h>

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "core/clock.h"

namespace wigwag::detail::setup {

// Has the members of a working group agree on whether a step of a grow has succeeded on all of
// them. Those that are still in the step vote too. So all hear of a failure at once, and none waits
// in a collective for as long as the step may take.
class StepVotes {
 public:
  // This member, and how it reaches the others.
  struct Voter {
    int rank = 0;
    int size = 1;
    std::string name;                          // for messages
    std::function<std::string(int)> identify;  // likewise, of another member
    std::function<void(const CollectiveOp&)> runCollective;
  };

  explicit StepVotes(Voter voter) : voter_(std::move(voter)) {}

  // If `step` throws an Error on one member, the others throw a SetupError with the same cause.
  void run(const std::function<void()>& step);
  // The step calls this while it waits. A vote waits for the others' next one, so it votes only now
  // and then, and a step that is quick is not held up.
  void throwIfAnyFailed();

 private:
  // Returns whether all are done.
  bool vote(bool isDone, bool hasFailed);
  [[noreturn]] void throwCauseOf(int failed, const std::exception_ptr& own);

  const Voter voter_;
  Deadline nextVote_;
  std::optional<int> failed_;  // the lowest rank of the first to fail
};

}  // namespace wigwag::detail::setup
