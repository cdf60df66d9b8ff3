#include "core/interface_defaults.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace wigwag::detail {
namespace {

// A list of interfaces, as another library's variable gives it.
struct InterfaceList {
  std::vector<std::string_view> names;
  bool excludes = false;
  bool hasPrefixes = false;

  bool isOnlyLoopback() const {
    return !excludes && std::ranges::all_of(names, [](auto name) { return name == "lo"; });
  }

  std::string toString() const {
    std::string text = excludes ? "^" : "";
    for (const std::string_view name : names) text.append(name).append(hasPrefixes ? "*," : ",");
    text.pop_back();
    return text;
  }
};

// Whole names, separated by commas.
InterfaceList parseGlooList(std::string_view text) { return {splitAtCommas(text)}; }

// Prefixes, separated by commas. A leading ^ makes them those to leave out, and a = after that
// makes them whole names. NCCL takes what follows a colon for a port, which sockets do not have.
InterfaceList parseNcclList(std::string_view text) {
  const bool excludes = text.starts_with('^');
  if (excludes) text.remove_prefix(1);
  const bool isExact = text.starts_with('=');
  if (isExact) text.remove_prefix(1);
  InterfaceList list{splitAtCommas(text), excludes, !isExact};
  for (std::string_view& name : list.names) name = name.substr(0, name.find(':'));
  std::erase(list.names, "");
  return list;
}

}  // namespace

InterfaceDefaults InterfaceDefaults::fromEnvironment() {
  InterfaceDefaults defaults;
  for (const auto& [variable, parse] : {std::pair{"GLOO_SOCKET_IFNAME", &parseGlooList},
                                        std::pair{"NCCL_SOCKET_IFNAME", &parseNcclList}}) {
    const InterfaceList list = parse(environmentValue(variable));
    if (list.names.empty()) continue;
    if (!list.isOnlyLoopback()) return {variable, list.toString()};
    if (defaults.variable == nullptr) defaults.variable = variable;
  }
  return defaults;
}

}  // namespace wigwag::detail
