#include "python/library/group_health.h"

#include <fmt/core.h>

#include "communicator/fault/group_health.h"
#include "communicator/group.h"

namespace wigwag::python {

void failWithMismatch(Communicator& group, std::string_view call, std::string_view what) {
  detail::fault::GroupHealth& health = detail::communicator::Group::of(group).health();
  health.fail({detail::fault::Failure::Kind::kMismatch,
               {group.rank()},
               fmt::format("{} {}", health.roster().identify({group.rank()}), what)});
  health.check(call);
}

}  // namespace wigwag::python
