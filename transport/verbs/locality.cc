#include "transport/verbs/locality.h"

#include <hwloc.h>
#include <sched.h>

#include <memory>

#include "core/mutex.h"
#include "core/os/dynamic_library.h"

namespace wigwag::detail::verbs {
namespace {

struct Hwloc {
  os::DynamicLibrary file{{"libhwloc.so.15"}};
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_init);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_set_components);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_set_io_types_filter);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_load);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_destroy);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_get_obj_by_depth);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_bitmap_isset);
};

bool isAttachedTo(const Hwloc& hwloc, hwloc_obj_t device, const cpu_set_t& cores) {
  while (device->cpuset == nullptr) device = device->parent;
  for (unsigned core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && hwloc.hwloc_bitmap_isset(device->cpuset, core) != 0) return true;
  }
  return false;
}

}  // namespace

void markFarPorts(std::span<Port> ports) {
  static const Hwloc hwloc;
  static Mutex oneAtATime;  // hwloc uses libudev, which is not thread-safe
  const MutexLock lock(oneAtATime);
  cpu_set_t cores;
  hwloc_topology_t topology = nullptr;
  if (!hwloc.file.error().empty() || sched_getaffinity(0, sizeof cores, &cores) != 0 ||
      hwloc.hwloc_topology_init(&topology) != 0) {
    return;
  }
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(
      topology, hwloc.hwloc_topology_destroy);
  // These would start a GPU's driver, connect to a display, or move this thread from core to core.
  for (const char* name : {"cuda", "nvml", "rsmi", "levelzero", "opencl", "gl", "x86"}) {
    hwloc.hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, name);
  }
  hwloc.hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (hwloc.hwloc_topology_load(topology) != 0) return;

  for (hwloc_obj_t device = hwloc.hwloc_get_obj_by_depth(topology, HWLOC_TYPE_DEPTH_OS_DEVICE, 0);
       device != nullptr; device = device->next_cousin) {
    for (Port& port : ports) {
      if (device->name != nullptr && port.device == device->name)
        port.isFar = !isAttachedTo(hwloc, device, cores);
    }
  }
}

}  // namespace wigwag::detail::verbs
