#include "python/binding/options.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <wigwag/error.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <type_traits>
#include <utility>

#include "core/spellings.h"

namespace wigwag::binding {
namespace {

[[noreturn]] void refuseValue(const char* name, const std::string& rule, nb::handle value) {
  throw ArgumentError(std::string("`") + name + "` must be " + rule + ", but is " +
                      nb::repr(value).c_str());
}

template <class Enum>
  requires std::is_enum_v<Enum>
void assign(Enum& field, nb::handle value, const char* name) {
  std::string text;
  std::string choices;
  nb::try_cast(value, text);
  for (std::size_t i = 0; i < detail::kSpellings<Enum>.size(); ++i) {
    if (text == detail::kSpellings<Enum>[i]) {
      field = static_cast<Enum>(i);
      return;
    }
    choices.append(i == 0 ? "one of " : ", ").append(detail::kSpellings<Enum>[i]);
  }
  refuseValue(name, choices, value);
}

void assign(bool& field, nb::handle value, const char* name) {
  if (!nb::try_cast(value, field)) refuseValue(name, "True or False", value);
}

void assign(int& field, nb::handle value, const char* name) {
  if (!nb::try_cast(value, field)) refuseValue(name, "a whole number", value);
}

void assign(std::size_t& field, nb::handle value, const char* name) {
  if (!nb::try_cast(value, field)) refuseValue(name, "a number of bytes", value);
}

// The value is not quoted, since it may be the secret.
void assign(std::string& field, nb::handle value, const char* name) {
  if (!nb::try_cast(value, field)) refuseValue(name, "a str", value.type());
}

void assign(std::chrono::milliseconds& field, nb::handle value, const char* name) {
  field = durationOf(value, name);
}

void assign(PortRange& field, nb::handle value, const char* name) {
  std::pair<std::uint16_t, std::uint16_t> ports;
  if (!nb::try_cast(value, ports)) refuseValue(name, "the first and the last port", value);
  field = {ports.first, ports.second};
}

}  // namespace

std::chrono::milliseconds durationOf(nb::handle time, const char* name) {
  const nb::object number =
      nb::hasattr(time, "total_seconds") ? time.attr("total_seconds")() : nb::borrow(time);
  double seconds = 0;
  if (!nb::try_cast(number, seconds) || std::isnan(seconds) || seconds < 0)
    refuseValue(name, "a number of seconds or a timedelta, and not negative", time);
  constexpr double kCentury = 100 * 365.25 * 24 * 60 * 60;  // stands for infinity
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(std::min(seconds, kCentury)));
}

Options optionsOf(nb::handle given) {
  Options options = Options::fromEnvironment();
  options.interruptCheck = checkForCtrlC;
  options.timeoutName = "Options.timeout";
  if (given.is_none()) return options;
  if (!nb::isinstance(given, nb::module_::import_("wigwag._options").attr("Options")))
    refuseValue("options", "a wigwag.Options", given.type());

  const auto read = [given](auto& field, const char* name) {
    if (const nb::object value = given.attr(name); !value.is_none()) assign(field, value, name);
  };
  read(options.transport, "transport");
  read(options.algorithm, "algorithm");
  read(options.reproducible, "reproducible");
  read(options.timeout, "timeout");
  read(options.linkTimeout, "link_timeout");
  read(options.stallWarning, "stall_warning");
  read(options.memoryLimit, "memory_limit");
  read(options.log, "log");
  read(options.networkInterface, "network_interface");
  read(options.rdmaDevices, "rdma_devices");
  read(options.rdmaTrafficClass, "rdma_traffic_class");
  read(options.rdmaServiceLevel, "rdma_service_level");
  read(options.rdmaPkeyIndex, "rdma_pkey_index");
  read(options.ports, "ports");
  read(options.advertise, "advertise");
  read(options.hostId, "host_id");
  read(options.secret, "secret");
  read(options.tlsCertificate, "tls_certificate");
  read(options.tlsKey, "tls_key");
  read(options.tlsAuthority, "tls_authority");
  read(options.exactReceives, "exact_receives");
  read(options.processVmReadv, "process_vm_readv");
  return options;
}

}  // namespace wigwag::binding
