#pragma once

#include <array>
#include <chrono>
#include <cstddef>

#include "transport/connect/tcp_socket.h"

namespace wigwag::detail::tcp {

// How much each route of a link should carry: in proportion to its capacity. Bytes are delivered in
// order, so a route that gets too much holds up all the others.
//
// A route shows its capacity only while it is the bottleneck. The others are taken to be a little
// faster with every sample, until they have become the bottleneck themselves.
class StripeBalancer {
 public:
  static constexpr std::size_t kCount = 8;

  // At most 1, and never so small that a route could not show that it has become faster.
  double weightOf(std::size_t route) const { return routes_[route].weight; }

  // Takes the totals of every stripe so far, and the route of each.
  void update(const std::array<connect::TcpStats, kCount>& totals,
              const std::array<std::size_t, kCount>& routeOf);

 private:
  struct RouteState {
    double weight = 1;
    double capacity = 0;  // bytes a second; 0 until it has carried some
    connect::TcpStats sample;
  };

  void estimateCapacities(std::chrono::microseconds longest);

  std::array<RouteState, kCount> routes_{};
  std::array<connect::TcpStats, kCount> counted_{};
};

}  // namespace wigwag::detail::tcp
