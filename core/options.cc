#include <arpa/inet.h>
#include <fmt/core.h>
#include <wigwag/error.h>
#include <wigwag/options.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>

#include "core/interface_defaults.h"
#include "core/options_check.h"
#include "core/spellings.h"
#include "core/text.h"
#include "core/timing.h"

namespace wigwag {
namespace {

using detail::environmentValue;
using detail::kSpellings;
using detail::parseNumber;
using detail::trimSpaces;

constexpr std::size_t kLeastMemory = std::size_t{1} << 20;

constexpr std::string_view kSwitchRule = "1, true, yes or on; or 0, false, no or off";
constexpr std::string_view kTimeoutRule = "a number of seconds above 0, such as 600 or 2.5";
constexpr std::string_view kWarningRule = "a number of seconds, such as 60 or 2.5, or 0 for never";
constexpr std::string_view kMemoryRule = "a number of bytes, at least 1M, such as 64M or 1G";
constexpr std::string_view kPortsRule =
    "a port or a range of ports from 1 to 65535, such as 50000-50007";
constexpr std::string_view kInterfaceRule =
    "names of network interfaces, such as eth0, eth0,eth1, ib* or ^docker*,eth1";
constexpr std::string_view kRdmaRule =
    "names of RDMA devices, each with a port if need be, such as mlx5_0 or mlx5_0:1,mlx5_1:1";
constexpr std::string_view kAdvertiseRule =
    "a host name or an IP address, with a port if need be, such as node-a, 10.0.0.2:50000 or "
    "[fd00::2]:50000";

// A setting that is a whole number from 0 to `most`.
struct NumberSetting {
  int Options::* field;
  const char* name;
  const char* variable;
  int most;

  bool allows(int value) const { return value >= 0 && value <= most; }
  std::string rule() const { return fmt::format("a whole number from 0 to {}", most); }
};

constexpr NumberSetting kNumberSettings[] = {
    {&Options::rdmaTrafficClass, "rdmaTrafficClass", "WIGWAG_RDMA_TRAFFIC_CLASS", 255},
    {&Options::rdmaServiceLevel, "rdmaServiceLevel", "WIGWAG_RDMA_SERVICE_LEVEL", 15},
    {&Options::rdmaPkeyIndex, "rdmaPkeyIndex", "WIGWAG_RDMA_PKEY_INDEX", 65535}};

template <class Enum>
std::string ruleFor() {
  std::string text;
  for (const std::string_view spelling : kSpellings<Enum>) {
    if (!text.empty()) text += spelling == kSpellings<Enum>.back() ? " or " : ", ";
    text += spelling;
  }
  return text;
}

// Not std::tolower, which follows the program's locale.
std::string lowerCase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

// Each parser takes a trimmed value, and gives nothing if it makes no sense.

template <class Enum>
std::optional<Enum> parseChoice(std::string_view text) {
  std::string spelling = lowerCase(text);
  std::ranges::replace(spelling, '-', '_');
  const auto found = std::ranges::find(kSpellings<Enum>, spelling);
  if (found == kSpellings<Enum>.end()) return std::nullopt;
  return static_cast<Enum>(found - kSpellings<Enum>.begin());
}

std::optional<bool> parseSwitch(std::string_view text) {
  const std::string word = lowerCase(text);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<LogLevel> parseLogLevel(std::string_view text) {
  if (const auto on = parseSwitch(text)) return *on ? LogLevel::kInfo : LogLevel::kOff;
  return parseChoice<LogLevel>(text);
}

std::optional<std::chrono::milliseconds> parseTimeout(std::string_view text) {
  const auto seconds = parseNumber<double>(text);
  if (!seconds || !std::isfinite(*seconds) || *seconds <= 0) return std::nullopt;
  const auto longest = static_cast<double>(detail::timing::kLongestTimeoutOption.count());
  return std::chrono::milliseconds(std::llround(std::clamp(*seconds * 1000, 1.0, longest)));
}

std::optional<std::chrono::milliseconds> parseTimeOrZero(std::string_view text) {
  return parseNumber<double>(text) == 0 ? std::chrono::milliseconds() : parseTimeout(text);
}

std::optional<std::size_t> parseMemory(std::string_view text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto number = parseNumber<double>(text.substr(0, digits));
  if (!number) return std::nullopt;
  const std::string unit = lowerCase(trimSpaces(text.substr(digits)));
  double bytes = *number;
  for (const std::string prefix : {"", "k", "m", "g", "t"}) {
    if (unit == prefix || unit == prefix + "b" || (!prefix.empty() && unit == prefix + "ib")) {
      if (bytes < kLeastMemory || bytes >= 0x1p63) return std::nullopt;
      return static_cast<std::size_t>(bytes);
    }
    bytes *= 1024;
  }
  return std::nullopt;
}

std::optional<std::uint16_t> parsePort(std::string_view text) {
  const auto port = parseNumber<std::uint16_t>(text);
  return port == 0 ? std::nullopt : port;
}

std::optional<PortRange> parsePorts(std::string_view text) {
  const std::size_t dash = text.find('-');
  const auto first = parsePort(trimSpaces(text.substr(0, dash)));
  const auto last =
      dash == std::string_view::npos ? first : parsePort(trimSpaces(text.substr(dash + 1)));
  if (!first || !last || *first > *last) return std::nullopt;
  return PortRange{*first, *last};
}

// Drops the spaces around the commas. The transport compares the names without regard to case.
std::optional<std::string> parseNames(std::string_view text) {
  std::string names;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    const std::string_view name = trimSpaces(text.substr(start, end - start));
    if (name.empty() || name.find_first_of(" \t/") != std::string_view::npos) return std::nullopt;
    names.append(start == 0 ? "" : ",").append(name);
    start = end + 1;
  }
  return names;
}

bool isIpv6Address(std::string_view text) {
  in6_addr address{};
  return inet_pton(AF_INET6, std::string(text.substr(0, text.find('%'))).c_str(), &address) == 1;
}

std::optional<std::string> parseAdvertised(std::string_view text) {
  if (isIpv6Address(text)) return std::string(text);
  std::string_view host = text;
  if (const std::size_t colon = text.rfind(':');
      colon != std::string_view::npos && !text.ends_with(']')) {
    if (!parsePort(text.substr(colon + 1))) return std::nullopt;
    host = text.substr(0, colon);
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed ? isIpv6Address(host.substr(1, host.size() - 2)) : detail::isHostName(host))
    return std::string(text);
  return std::nullopt;
}

template <class Field, class Parse>
void read(Field& field, const char* variable, const Parse& parse, std::string_view rule) {
  const std::string_view value = environmentValue(variable);
  if (value.empty()) return;
  const std::optional<Field> parsed = parse(value);
  if (!parsed)
    throw ArgumentError(fmt::format("{} is \"{}\", but it takes {}", variable, value, rule));
  field = *parsed;
}

std::string defaultInterfaces() {
  const auto [variable, names] = detail::InterfaceDefaults::fromEnvironment();
  if (names.empty() || parseNames(names)) return names;
  throw ArgumentError(fmt::format("{} is \"{}\", but it takes names of network interfaces",
                                  variable, environmentValue(variable)));
}

[[noreturn]] void throwInvalid(std::string_view field, std::string_view variable,
                               std::string_view value, std::string_view rule) {
  throw ArgumentError(
      fmt::format("Options::{} ({}) is {}, but it takes {}", field, variable, value, rule));
}

template <class Enum>
void checkChoice(std::string_view field, std::string_view variable, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  if (index >= kSpellings<Enum>.size())
    throwInvalid(field, variable, std::to_string(index), ruleFor<Enum>());
}

void checkTime(std::string_view field, std::string_view variable, std::chrono::milliseconds time) {
  if (time.count() <= 0)
    throwInvalid(field, variable, fmt::format("{} ms", time.count()), "a time above 0");
}

void checkText(std::string_view field, std::string_view variable, std::string_view value,
               std::optional<std::string> (*parse)(std::string_view), std::string_view rule) {
  if (!value.empty() && !parse(value))
    throwInvalid(field, variable, fmt::format("\"{}\"", value), rule);
}

}  // namespace

Options Options::fromEnvironment() {
  Options options;
  read(options.transport, "WIGWAG_TRANSPORT", parseChoice<Transport>, ruleFor<Transport>());
  read(options.cudaPath, "WIGWAG_CUDA_PATH", parseChoice<CudaPath>, ruleFor<CudaPath>());
  read(options.algorithm, "WIGWAG_ALGORITHM", parseChoice<Algorithm>, ruleFor<Algorithm>());
  read(options.reproducible, "WIGWAG_REPRODUCIBLE", parseSwitch, kSwitchRule);
  read(options.processVmReadv, "WIGWAG_PROCESS_VM_READV", parseSwitch, kSwitchRule);
  read(options.timeout, "WIGWAG_TIMEOUT", parseTimeout, kTimeoutRule);
  read(options.linkTimeout, "WIGWAG_LINK_TIMEOUT", parseTimeout, kTimeoutRule);
  read(options.stallWarning, "WIGWAG_STALL_WARNING", parseTimeOrZero, kWarningRule);
  read(options.memoryLimit, "WIGWAG_MEMORY_LIMIT", parseMemory, kMemoryRule);
  read(options.log, "WIGWAG_LOG", parseLogLevel, ruleFor<LogLevel>());
  read(options.networkInterface, "WIGWAG_INTERFACE", parseNames, kInterfaceRule);
  if (options.networkInterface.empty()) options.networkInterface = defaultInterfaces();
  read(options.rdmaDevices, "WIGWAG_RDMA_DEVICES", parseNames, kRdmaRule);
  for (const NumberSetting& setting : kNumberSettings) {
    const auto parse = [&](std::string_view text) {
      const auto number = parseNumber<int>(text);
      return number && setting.allows(*number) ? number : std::nullopt;
    };
    read(options.*setting.field, setting.variable, parse, setting.rule());
  }
  read(options.ports, "WIGWAG_PORTS", parsePorts, kPortsRule);
  read(options.advertise, "WIGWAG_ADVERTISE", parseAdvertised, kAdvertiseRule);
  options.hostId = lowerCase(environmentValue("WIGWAG_HOST_ID"));
  options.secret = environmentValue("WIGWAG_SECRET");  // folding its case would weaken it
  options.tlsCertificate = environmentValue("WIGWAG_TLS_CERTIFICATE");
  options.tlsKey = environmentValue("WIGWAG_TLS_KEY");
  options.tlsAuthority = environmentValue("WIGWAG_TLS_AUTHORITY");
  return options;
}

detail::TimeoutNames::TimeoutNames(const Options& options)
    : ofVariable_(parseTimeout(environmentValue("WIGWAG_TIMEOUT")).value_or(Options().timeout)),
      otherwise_(options.timeoutName) {}

void detail::checkOptions(const Options& options) {
  checkChoice("transport", "WIGWAG_TRANSPORT", options.transport);
  checkChoice("cudaPath", "WIGWAG_CUDA_PATH", options.cudaPath);
  checkChoice("algorithm", "WIGWAG_ALGORITHM", options.algorithm);
  checkChoice("log", "WIGWAG_LOG", options.log);
  checkTime("timeout", "WIGWAG_TIMEOUT", options.timeout);
  checkTime("linkTimeout", "WIGWAG_LINK_TIMEOUT", options.linkTimeout);
  if (options.stallWarning.count() < 0) {
    throwInvalid("stallWarning", "WIGWAG_STALL_WARNING",
                 fmt::format("{} ms", options.stallWarning.count()), "a time of 0 or more");
  }
  if (options.memoryLimit < kLeastMemory) {
    throwInvalid("memoryLimit", "WIGWAG_MEMORY_LIMIT", std::to_string(options.memoryLimit),
                 kMemoryRule);
  }
  if (const auto [first, last] = options.ports;
      options.ports != PortRange{} && (first == 0 || first > last)) {
    throwInvalid("ports", "WIGWAG_PORTS", fmt::format("{}-{}", first, last), kPortsRule);
  }
  checkText("networkInterface", "WIGWAG_INTERFACE", options.networkInterface, parseNames,
            kInterfaceRule);
  checkText("rdmaDevices", "WIGWAG_RDMA_DEVICES", options.rdmaDevices, parseNames, kRdmaRule);
  for (const NumberSetting& setting : kNumberSettings) {
    if (const int value = options.*setting.field; !setting.allows(value))
      throwInvalid(setting.name, setting.variable, std::to_string(value), setting.rule());
  }
  checkText("advertise", "WIGWAG_ADVERTISE", options.advertise, parseAdvertised, kAdvertiseRule);
}

}  // namespace wigwag
