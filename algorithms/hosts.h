#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace wigwag::detail::algorithms {

// All that a cost depends on.
struct HostShape {
  int ranks = 1;
  int hosts = 1;
  int fewestPerHost = 1;
  int mostPerHost = 1;
};

// The ranks, sorted by host.
class HostMap {
 public:
  // Throws ArgumentError unless the hosts are numbered from 0 in order of first appearance.
  explicit HostMap(std::span<const int> hostOf);

  const HostShape& shape() const { return shape_; }
  std::span<const int> ranks() const { return ranks_; }
  std::span<const int> ranksOn(int host) const {
    return ranks().subspan(starts_[host], starts_[host + 1] - starts_[host]);
  }

 private:
  HostShape shape_;
  std::vector<int> ranks_;
  std::vector<std::size_t> starts_;
};

}  // namespace wigwag::detail::algorithms
