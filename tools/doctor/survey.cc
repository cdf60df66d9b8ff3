#include "tools/doctor/survey.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <memory>
#include <string_view>

#include "core/os/file_descriptor.h"
#include "core/reduce/reducer.h"
#include "transport/connect/addresses.h"
#include "transport/provider.h"

namespace wigwag::doctor {
namespace {

using Lines = std::vector<std::string>;
using detail::os::SocketAddress;

#if defined(__aarch64__)
constexpr const char* kPortableKernels = "NEON";
#else
constexpr const char* kPortableKernels = "portable code";
#endif

Lines describeProcessor() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  const detail::reduce::InstructionSet best = detail::reduce::bestInstructionSet();
  return {fmt::format("{} of {} cores allowed; reductions use {}", CPU_COUNT(&cores),
                      sysconf(_SC_NPROCESSORS_ONLN),
                      best == detail::reduce::InstructionSet::kAvx512 ? "AVX-512"
                      : best == detail::reduce::InstructionSet::kAvx2 ? "AVX2"
                                                                      : kPortableKernels)};
}

// 0 if the kernel does not say.
long propertyOf(std::string_view interface, std::string_view property) {
  long value = 0;
  std::ifstream(fmt::format("/sys/class/net/{}/{}", interface, property)) >> value;
  return std::max(value, 0L);
}

std::string describeAddress(const ifaddrs& entry, const std::vector<SocketAddress>& offered) {
  const SocketAddress address(*entry.ifa_addr);
  std::string line = fmt::format("{} {}", entry.ifa_name, address.host());
  if (const long mtu = propertyOf(entry.ifa_name, "mtu")) line += fmt::format(", MTU {}", mtu);
  if (const long speed = propertyOf(entry.ifa_name, "speed")) {
    line += fmt::format(", {} Mbit/s", speed);
  }
  if ((entry.ifa_flags & IFF_UP) == 0) return line + ": down";
  const auto place = std::ranges::find(offered, address.host(), &SocketAddress::host);
  if (place == offered.end()) return line + ": not offered to other hosts";
  return line + fmt::format(": choice {} for other hosts", place - offered.begin() + 1);
}

Lines describeInterfaces(const Options& options) {
  Lines lines;
  std::vector<SocketAddress> offered;
  try {
    offered = detail::connect::interfaceAddresses(options.networkInterface);
  } catch (const SetupError& error) {
    lines.emplace_back(error.what());
  }
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) detail::os::throwSystemError("getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET || family == AF_INET6) lines.push_back(describeAddress(*entry, offered));
  }
  return lines;
}

std::string limitOf(int resource, rlim_t unit, std::string_view unitName) {
  rlimit limit{};
  getrlimit(resource, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return "unlimited";
  return fmt::format("{}{}", limit.rlim_cur / unit, unitName);
}

Lines describeLimits(const Options& options) {
  return {"open files (ulimit -n): " + limitOf(RLIMIT_NOFILE, 1, ""),
          "locked memory (ulimit -l): " + limitOf(RLIMIT_MEMLOCK, 1024, " KiB"),
          "threads (ulimit -u): " + limitOf(RLIMIT_NPROC, 1, ""),
          fmt::format("Wigwag's memory (WIGWAG_MEMORY_LIMIT): {} MiB", options.memoryLimit >> 20)};
}

// People paste this report into public places.
Lines describeSettings() {
  constexpr std::string_view kSecret = "WIGWAG_SECRET=";
  Lines lines;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (setting.starts_with(kSecret) && setting != kSecret) {
      lines.push_back(fmt::format("{}(hidden)", kSecret));
    } else if (setting.starts_with("WIGWAG_")) {
      lines.emplace_back(setting);
    }
  }
  std::ranges::sort(lines);
  return lines;
}

// One probe that fails does not hide the others.
std::string section(std::string_view title, const std::function<Lines()>& describe) {
  Lines lines;
  try {
    lines = describe();
  } catch (const std::exception& error) {
    lines = {error.what()};
  }
  if (lines.empty()) lines = {"none"};
  std::string text;
  for (const std::string& line : lines) {
    text += fmt::format("  {:<15}{}\n", text.empty() ? title : "", line);
  }
  return text;
}

std::string transportSections(const Options& options) {
  std::string text;
  for (const auto& provider : detail::transport::builtInProviders(options)) {
    const detail::transport::HostReport report = provider->describeHost();
    if (!report.title.empty()) text += section(report.title, [&] { return report.lines; });
  }
  return text;
}

}  // namespace

std::string surveyHost(const Options& options) {
  return section("Processor", describeProcessor) +
         section("Interfaces", [&] { return describeInterfaces(options); }) +
         transportSections(options) + section("GPUs", describeGpus) +
         section("Limits", [&] { return describeLimits(options); }) +
         section("Settings", describeSettings);
}

}  // namespace wigwag::doctor
