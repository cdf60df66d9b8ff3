#include "core/os/cpu_quota.h"

#include <sys/stat.h>

#include <fstream>

#include "core/text.h"

namespace wigwag::detail::os {
namespace {

// "/a/b", or empty for the topmost one that this process can see.
std::string ownControlGroup(const std::string& root) {
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.starts_with("0::/") && line != "0::/") return line.substr(3);
  }
  return {};
}

// The file has the microseconds that the group may use, or "max", and those of the period.
CpuQuota quotaIn(const std::string& folder) {
  std::string time;
  std::string period;
  std::ifstream(folder + "/cpu.max") >> time >> period;
  const double allowed = parseNumber<double>(time).value_or(0);
  const double whole = parseNumber<double>(period).value_or(0);
  struct stat status{};
  if (allowed <= 0 || whole <= 0 || stat(folder.c_str(), &status) != 0) return {};
  return {status.st_ino, allowed / whole};  // the kernel's id of the group, in any namespace
}

}  // namespace

CpuQuota cpuQuota(const std::string& root) {
  const std::string mount = root + "/sys/fs/cgroup";
  CpuQuota tightest;
  for (std::string group = ownControlGroup(root);; group.resize(group.rfind('/'))) {
    const CpuQuota quota = quotaIn(mount + group);
    if (quota.group != 0 && (tightest.group == 0 || quota.cores <= tightest.cores))
      tightest = quota;
    if (group.empty()) return tightest;
  }
}

}  // namespace wigwag::detail::os
