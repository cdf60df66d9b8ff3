#include "communicator/setup/step_votes.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <array>
#include <span>
#include <string>

#include "core/wire.h"

namespace wigwag::detail::setup {

void StepVotes::run(const std::function<void()>& step) {
  std::exception_ptr error;
  nextVote_ = Clock::now() + timing::kInterruptInterval;
  try {
    step();
  } catch (const Error&) {
    error = std::current_exception();
  }
  for (bool areAllDone = false; !failed_ && !areAllDone;)
    areAllDone = vote(/*isDone=*/true, /*hasFailed=*/error != nullptr);
  if (failed_) throwCauseOf(*failed_, error);
}

void StepVotes::throwIfAnyFailed() {
  if (!failed_ && Clock::now() >= nextVote_) {
    vote(/*isDone=*/false, /*hasFailed=*/false);
    // From its end, so that slow votes leave the step time to go on.
    nextVote_ = Clock::now() + timing::kInterruptInterval;
  }
  if (failed_) throw SetupError("grow: it has failed on another member");
}

bool StepVotes::vote(bool isDone, bool hasFailed) {
  std::array least{hasFailed ? voter_.rank : voter_.size, isDone ? 1 : 0};
  voter_.runCollective({.collective = Collective::kAllreduce,
                        .input = std::span(least),
                        .output = std::span(least),
                        .reduction = ReduceOp::kMin});
  if (least[0] < voter_.size) failed_ = least[0];
  return least[1] != 0;
}

void StepVotes::throwCauseOf(int failed, const std::exception_ptr& own) {
  const auto broadcast = [&](Buffer buffer) {
    voter_.runCollective(
        {.collective = Collective::kBroadcast, .input = buffer, .output = buffer, .root = failed});
  };
  std::string cause;
  try {
    if (failed == voter_.rank) std::rethrow_exception(own);
  } catch (const Error& error) {
    cause = WireWriter().putString(error.what()).putList(error.ranks()).bytes();
  }
  std::array length{cause.size()};
  broadcast(std::span(length));
  cause.resize(length[0]);
  broadcast(std::as_writable_bytes(std::span(cause)));

  if (failed == voter_.rank) std::rethrow_exception(own);
  WireReader reader(cause);
  const std::string text = reader.getString();
  throw SetupError(
      fmt::format("grow on {}: it failed on {}: {}", voter_.name, voter_.identify(failed), text),
      reader.getList<int>());
}

}  // namespace wigwag::detail::setup
