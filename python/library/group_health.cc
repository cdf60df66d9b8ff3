#include "python/library/group_health.h"

#include <fmt/core.h>

#include "communicator/fault/group_health.h"
#include "communicator/group.h"
#include "core/timing.h"

namespace wigwag::python {

void failWithMismatch(Communicator& group, std::string_view call, std::string_view what) {
  detail::fault::GroupHealth& health = detail::communicator::Group::of(group).health();
  health.fail({detail::fault::Failure::Kind::kMismatch,
               {group.rank()},
               fmt::format("{} {}", health.roster().identify({group.rank()}), what)});
  health.check(call);
}

std::chrono::milliseconds beginExitTimeout(Communicator& group) {
  using detail::timing::kPythonExitTimeout;
  detail::fault::GroupHealth& health = detail::communicator::Group::of(group).health();
  if (health.timeout() <= kPythonExitTimeout) return health.timeout();
  health.noteExitTimeout(kPythonExitTimeout);
  return kPythonExitTimeout;
}

}  // namespace wigwag::python
