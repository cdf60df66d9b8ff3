#include "transport/verbs/locality.h"

#include <sched.h>

#include "core/os/machine.h"

namespace wigwag::detail::verbs {

void markFarPorts(std::span<Port> ports) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return;
  for (const os::AttachedDevice& device : os::findDevices()) {
    for (Port& port : ports) {
      if (port.device == device.name) port.isFar = os::countCommonCores(device.cores, cores) == 0;
    }
  }
}

}  // namespace wigwag::detail::verbs
