// For a build without the headers of hwloc.

#include "transport/verbs/locality.h"

namespace wigwag::detail::verbs {

void markFarPorts(std::span<Port> /*ports*/) {}

}  // namespace wigwag::detail::verbs
