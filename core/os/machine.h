#pragma once

// What hwloc knows of this machine. The library is loaded when it is first needed. Without it, at
// build time or at run time, nothing is found.

#include <sched.h>

#include <cstddef>
#include <string>
#include <vector>

namespace wigwag::detail::os {

// One cache for data, and the cores that use it.
struct Cache {
  unsigned level = 0;
  std::size_t bytes = 0;
  cpu_set_t cores{};
};

// A device by the system's name for it, and the cores of the socket or NUMA node that it is on.
struct AttachedDevice {
  std::string name;
  cpu_set_t cores{};
};

// Each reads the machine anew, which takes milliseconds.
std::vector<Cache> findCaches();
std::vector<AttachedDevice> findDevices();

inline int countCommonCores(const cpu_set_t& first, const cpu_set_t& second) noexcept {
  cpu_set_t common;
  CPU_AND(&common, &first, &second);
  return CPU_COUNT(&common);
}

}  // namespace wigwag::detail::os
