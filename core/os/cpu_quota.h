#pragma once

#include <cstdint>
#include <string>

namespace wigwag::detail::os {

// A limit on the processor time of a control group, as a container's CPU limit sets it.
struct CpuQuota {
  std::uint64_t group = 0;  // equal in the processes of one host that share it; 0 if there is none
  double cores = 0;
};

// The tightest `cpu.max` of this process's control group (version 2) and of those above it. Tests
// pass a `root` that stands for "/".
CpuQuota cpuQuota(const std::string& root = "");

}  // namespace wigwag::detail::os
