#include "core/os/machine.h"

#include <hwloc.h>

#include <functional>
#include <memory>

#include "core/mutex.h"
#include "core/os/dynamic_library.h"

namespace wigwag::detail::os {
namespace {

struct Hwloc {
  DynamicLibrary file{{"libhwloc.so.15"}};
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_init);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_set_components);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_set_flags);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_set_io_types_filter);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_load);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_topology_destroy);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_get_obj_by_depth);
  WIGWAG_DYNAMIC_FUNCTION(file, hwloc_bitmap_next);
};

const Hwloc& hwloc() {
  static const Hwloc kLoaded;
  return kLoaded;
}

// A device has no cores of its own, and gets those of what it is attached to.
cpu_set_t coresOf(const hwloc_obj* object) {
  while (object->cpuset == nullptr) object = object->parent;
  cpu_set_t cores{};
  for (int core = hwloc().hwloc_bitmap_next(object->cpuset, -1); core >= 0 && core < CPU_SETSIZE;
       core = hwloc().hwloc_bitmap_next(object->cpuset, core))
    CPU_SET(core, &cores);
  return cores;
}

// Calls `use`, unless the topology cannot be loaded.
void withTopology(hwloc_type_filter_e devices, const std::function<void(hwloc_topology_t)>& use) {
  static Mutex oneAtATime;  // hwloc uses libudev, which is not thread-safe
  const MutexLock lock(oneAtATime);
  hwloc_topology_t topology = nullptr;
  if (!hwloc().file.error().empty() || hwloc().hwloc_topology_init(&topology) != 0) return;
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(
      topology, hwloc().hwloc_topology_destroy);
  // These would start a GPU's driver, connect to a display, or move this thread from core to core.
  for (const char* name : {"cuda", "nvml", "rsmi", "levelzero", "opencl", "gl", "x86"})
    hwloc().hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, name);
  // Ranks in other containers run on cores that this one may not use.
  hwloc().hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc().hwloc_topology_set_io_types_filter(topology, devices);
  if (hwloc().hwloc_topology_load(topology) == 0) use(topology);
}

void addCachesWithin(const hwloc_obj* object, std::vector<Cache>& caches) {
  const bool isCache = object->type >= HWLOC_OBJ_L1CACHE && object->type <= HWLOC_OBJ_L5CACHE;
  if (isCache && object->attr->cache.size > 0)
    caches.push_back({object->attr->cache.depth, object->attr->cache.size, coresOf(object)});
  for (const hwloc_obj* child = object->first_child; child != nullptr; child = child->next_sibling)
    addCachesWithin(child, caches);
}

}  // namespace

std::vector<Cache> findCaches() {
  std::vector<Cache> caches;
  withTopology(HWLOC_TYPE_FILTER_KEEP_NONE, [&](hwloc_topology_t topology) {
    addCachesWithin(hwloc().hwloc_get_obj_by_depth(topology, 0, 0), caches);
  });
  return caches;
}

std::vector<AttachedDevice> findDevices() {
  std::vector<AttachedDevice> devices;
  withTopology(HWLOC_TYPE_FILTER_KEEP_IMPORTANT, [&](hwloc_topology_t topology) {
    for (const hwloc_obj* device =
             hwloc().hwloc_get_obj_by_depth(topology, HWLOC_TYPE_DEPTH_OS_DEVICE, 0);
         device != nullptr; device = device->next_cousin) {
      if (device->name != nullptr) devices.push_back({device->name, coresOf(device)});
    }
  });
  return devices;
}

}  // namespace wigwag::detail::os
