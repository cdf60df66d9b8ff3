#include "algorithms/hosts.h"

#include <wigwag/error.h>

#include <algorithm>

namespace wigwag::detail::algorithms {

HostMap::HostMap(std::span<const int> hostOf) : ranks_(hostOf.size()) {
  if (hostOf.empty()) {
    throw ArgumentError("a topology needs at least one rank");
  }
  // A counting sort. Each host's entry holds its count, then its end, and at last its start.
  starts_.reserve(hostOf.size() + 1);
  for (const int host : hostOf) {
    if (host < 0 || host > std::ssize(starts_)) {
      throw ArgumentError("hosts must be numbered from 0 in order of first appearance");
    }
    if (host == std::ssize(starts_)) {
      starts_.push_back(0);
    }
    ++starts_[host];
  }
  const auto [fewest, most] = std::minmax_element(starts_.begin(), starts_.end());
  shape_ = {.ranks = static_cast<int>(hostOf.size()),
            .hosts = static_cast<int>(starts_.size()),
            .fewestPerHost = static_cast<int>(*fewest),
            .mostPerHost = static_cast<int>(*most)};

  for (int host = 1; host < shape_.hosts; ++host) {
    starts_[host] += starts_[host - 1];
  }
  for (int rank = shape_.ranks - 1; rank >= 0; --rank) {
    ranks_[--starts_[hostOf[rank]]] = rank;
  }
  starts_.push_back(hostOf.size());
}

}  // namespace wigwag::detail::algorithms
