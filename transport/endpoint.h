#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace wigwag::detail {

// Who a rank's mesh is and how to reach it. Ranks swap these at set-up.
struct Endpoint {
  std::uint64_t id = 0;  // random
  std::string hostName;  // for messages only
  int pid = 0;
  // Equal where ranks can share memory: same kernel, network namespace, user and Options::hostId.
  std::uint64_t hostKey = 0;
  // Equal for the threads of one process.
  std::uint64_t processKey = 0;

  std::string serialise() const;
  // Throws Error if `bytes` are malformed.
  static Endpoint parse(std::string_view bytes);
};

}  // namespace wigwag::detail
