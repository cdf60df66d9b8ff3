// For a build without the headers of hwloc.

#include "core/os/machine.h"

namespace wigwag::detail::os {

std::vector<Cache> findCaches() { return {}; }
std::vector<AttachedDevice> findDevices() { return {}; }

}  // namespace wigwag::detail::os
