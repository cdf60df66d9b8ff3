#include "python/backend/interpreter/exit.h"

#include <vector>

#include "python/backend/c10d/torch_group.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::interpreter {
namespace {

// A callback of one group may start a call on another, which has been drained already.
void drainAll(const std::vector<std::shared_ptr<TorchGroup>>& groups) {
  const auto startedSoFar = [&groups] {
    std::uint64_t sum = 0;
    for (const auto& group : groups) sum += group->host().works().startedSoFar();
    return sum;
  };
  std::uint64_t before = 0;
  do {
    before = startedSoFar();
    for (const auto& group : groups) group->drain();
  } while (startedSoFar() != before);
}

}  // namespace

std::optional<std::string> prepareForExit(const std::optional<std::string>& failure,
                                          bool endsInterpreter) {
  const auto groups = TorchGroup::all();
  for (const std::shared_ptr<TorchGroup>& group : groups) {
    group->forEachDevice([&failure](DeviceBackend& backend) {
      if (failure && !backend.isIdle()) backend.abort(*failure);
    });
  }
  for (const std::shared_ptr<TorchGroup>& group : groups) group->drainCuda();

  // In all groups at once, since a callback in one may wait for a call of another.
  std::vector<std::chrono::milliseconds> timeouts;
  for (const std::shared_ptr<TorchGroup>& group : groups) {
    timeouts.push_back(group->host().timeout());
    const std::chrono::milliseconds limit =
        group->host().communicator().beginExitTimeout(timing::kPythonExitTimeout);
    // First, since the calls in flight may have waited for longer than that already.
    group->host().works().restartTimeouts(timing::kPythonExitTimeout);
    group->host().setTimeout(limit);
  }
  drainAll(groups);
  if (endsInterpreter) beginExit();  // also for the last callbacks of groups that are gone
  for (std::size_t i = 0; i < groups.size(); ++i) groups[i]->host().setTimeout(timeouts[i]);

  std::exception_ptr unseen = cuda::unseenCudaFailure();
  if (!unseen) unseen = ErrorLog::anyUnseen();
  if (!unseen) return std::nullopt;
  ErrorLog::ignoreAll();
  cuda::ignoreCudaFailures();
  return messageOf(unseen);
}

}  // namespace wigwag::python::interpreter
