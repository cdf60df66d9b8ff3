#pragma once

#include <span>

#include "transport/verbs/ports.h"

namespace wigwag::detail::verbs {

// Sets Port::isFar where hwloc shows a device attached to none of the cores that this thread may
// run on. Does nothing without hwloc.
void markFarPorts(std::span<Port> ports);

}  // namespace wigwag::detail::verbs
