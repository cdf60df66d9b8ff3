#include <arpa/inet.h>
#include <fmt/core.h>
#include <wigwag/error.h>
#include <wigwag/options.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "core/options_check.h"
#include "core/spellings.h"

namespace wigwag {
namespace {

using detail::kSpellings;

constexpr std::size_t kLeastMemory = std::size_t{1} << 20;

constexpr std::string_view kSwitchRule = "1, true, yes or on; or 0, false, no or off";
constexpr std::string_view kTimeoutRule = "a number of seconds above 0, such as 600 or 2.5";
constexpr std::string_view kMemoryRule = "a number of bytes, at least 1M, such as 64M or 1G";
constexpr std::string_view kPortsRule =
    "a port or a range of ports from 1 to 65535, such as 50000-50007";
constexpr std::string_view kInterfaceRule =
    "names of network interfaces, such as eth0 or eth0,eth1";
constexpr std::string_view kRdmaRule =
    "names of RDMA devices, each with a port if need be, such as mlx5_0 or mlx5_0:1,mlx5_1:1";
constexpr std::string_view kAdvertiseRule =
    "a host name or an IP address, with a port if need be, such as node-a, 10.0.0.2:50000 or "
    "[fd00::2]:50000";

template <class Enum>
std::string ruleFor() {
  std::string text;
  for (const std::string_view spelling : kSpellings<Enum>) {
    if (!text.empty()) text += spelling == kSpellings<Enum>.back() ? " or " : ", ";
    text += spelling;
  }
  return text;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// Not std::tolower, which follows the program's locale.
std::string lowerCase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

// Each parser takes a trimmed value, and gives nothing if it makes no sense.

template <class Number>
std::optional<Number> parseNumber(std::string_view text) {
  Number number{};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return number;
}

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
  constexpr double kForEver = 1e12;  // 31 years, which the clocks can still count in nanoseconds
  return std::chrono::milliseconds(std::llround(std::clamp(*seconds * 1000, 1.0, kForEver)));
}

std::optional<std::size_t> parseMemory(std::string_view text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto number = parseNumber<double>(text.substr(0, digits));
  if (!number) return std::nullopt;
  const std::string unit = lowerCase(trimmed(text.substr(digits)));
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
  const auto first = parsePort(trimmed(text.substr(0, dash)));
  const auto last =
      dash == std::string_view::npos ? first : parsePort(trimmed(text.substr(dash + 1)));
  if (!first || !last || *first > *last) return std::nullopt;
  return PortRange{*first, *last};
}

// Drops the spaces around the commas. The transport compares the names without regard to case.
std::optional<std::string> parseNames(std::string_view text) {
  std::string names;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    const std::string_view name = trimmed(text.substr(start, end - start));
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

bool isHostName(std::string_view text) {
  return !text.empty() && lowerCase(text).find_first_not_of(
                              "abcdefghijklmnopqrstuvwxyz0123456789.-_") == std::string::npos;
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
  if (bracketed ? isIpv6Address(host.substr(1, host.size() - 2)) : isHostName(host))
    return std::string(text);
  return std::nullopt;
}

// An empty variable counts as unset.
std::string_view valueOf(const char* variable) {
  const char* const value = std::getenv(variable);
  return value == nullptr ? std::string_view() : trimmed(value);
}

template <class Field>
void read(Field& field, const char* variable, std::optional<Field> (*parse)(std::string_view),
          std::string_view rule) {
  const std::string_view value = valueOf(variable);
  if (value.empty()) return;
  const std::optional<Field> parsed = parse(value);
  if (!parsed)
    throw ArgumentError(fmt::format("{} is \"{}\", but it takes {}", variable, value, rule));
  field = *parsed;
}

[[noreturn]] void refuse(std::string_view field, std::string_view variable, std::string_view value,
                         std::string_view rule) {
  throw ArgumentError(
      fmt::format("Options::{} ({}) is {}, but it takes {}", field, variable, value, rule));
}

template <class Enum>
void checkChoice(std::string_view field, std::string_view variable, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  if (index >= kSpellings<Enum>.size())
    refuse(field, variable, std::to_string(index), ruleFor<Enum>());
}

}  // namespace

Options Options::fromEnvironment() {
  Options options;
  read(options.transport, "WIGWAG_TRANSPORT", parseChoice<Transport>, ruleFor<Transport>());
  read(options.cudaPath, "WIGWAG_CUDA_PATH", parseChoice<CudaPath>, ruleFor<CudaPath>());
  read(options.algorithm, "WIGWAG_ALGORITHM", parseChoice<Algorithm>, ruleFor<Algorithm>());
  read(options.reproducible, "WIGWAG_REPRODUCIBLE", parseSwitch, kSwitchRule);
  read(options.timeout, "WIGWAG_TIMEOUT", parseTimeout, kTimeoutRule);
  read(options.memoryLimit, "WIGWAG_MEMORY_LIMIT", parseMemory, kMemoryRule);
  read(options.log, "WIGWAG_LOG", parseLogLevel, ruleFor<LogLevel>());
  read(options.networkInterface, "WIGWAG_INTERFACE", parseNames, kInterfaceRule);
  read(options.rdmaDevices, "WIGWAG_RDMA_DEVICES", parseNames, kRdmaRule);
  read(options.ports, "WIGWAG_PORTS", parsePorts, kPortsRule);
  read(options.advertise, "WIGWAG_ADVERTISE", parseAdvertised, kAdvertiseRule);
  options.hostId = lowerCase(valueOf("WIGWAG_HOST_ID"));
  options.secret = valueOf("WIGWAG_SECRET");  // folding its case would weaken it
  options.tlsCertificate = valueOf("WIGWAG_TLS_CERTIFICATE");
  options.tlsKey = valueOf("WIGWAG_TLS_KEY");
  options.tlsAuthority = valueOf("WIGWAG_TLS_AUTHORITY");
  return options;
}

void detail::checkOptions(const Options& options) {
  checkChoice("transport", "WIGWAG_TRANSPORT", options.transport);
  checkChoice("cudaPath", "WIGWAG_CUDA_PATH", options.cudaPath);
  checkChoice("algorithm", "WIGWAG_ALGORITHM", options.algorithm);
  checkChoice("log", "WIGWAG_LOG", options.log);
  if (options.timeout.count() <= 0) {
    refuse("timeout", "WIGWAG_TIMEOUT", fmt::format("{} ms", options.timeout.count()),
           "a time above 0");
  }
  if (options.memoryLimit < kLeastMemory) {
    refuse("memoryLimit", "WIGWAG_MEMORY_LIMIT", std::to_string(options.memoryLimit), kMemoryRule);
  }
  if (const auto [first, last] = options.ports;
      options.ports != PortRange{} && (first == 0 || first > last)) {
    refuse("ports", "WIGWAG_PORTS", fmt::format("{}-{}", first, last), kPortsRule);
  }
  if (!options.networkInterface.empty() && !parseNames(options.networkInterface)) {
    refuse("networkInterface", "WIGWAG_INTERFACE", fmt::format("\"{}\"", options.networkInterface),
           kInterfaceRule);
  }
  if (!options.rdmaDevices.empty() && !parseNames(options.rdmaDevices)) {
    refuse("rdmaDevices", "WIGWAG_RDMA_DEVICES", fmt::format("\"{}\"", options.rdmaDevices),
           kRdmaRule);
  }
  if (!options.advertise.empty() && !parseAdvertised(options.advertise)) {
    refuse("advertise", "WIGWAG_ADVERTISE", fmt::format("\"{}\"", options.advertise),
           kAdvertiseRule);
  }
}

}  // namespace wigwag
