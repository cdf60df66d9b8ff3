#pragma once

#include <string>

namespace wigwag::detail {

// What GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME ask for. The first of the two that names more than
// the loopback interface counts.
struct InterfaceDefaults {
  static InterfaceDefaults fromEnvironment();

  // Null if neither is set. If both name only loopback, the first.
  const char* variable = nullptr;
  // In the syntax of WIGWAG_INTERFACE. Empty if `variable` names only loopback, which no job on
  // several hosts can keep to.
  std::string names;
};

}  // namespace wigwag::detail
