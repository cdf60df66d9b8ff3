#include "transport/tcp/stripe_balancer.h"

#include <algorithm>

namespace wigwag::detail::tcp {
namespace {

// Of the time for which the busiest route was.
constexpr double kAlwaysBusy = 0.9;
constexpr double kGrowth = 1.04;
// Equal routes differ by this much by chance.
constexpr double kAsGoodAsTheBest = 0.75;
constexpr double kLeastWeight = 1.0 / 64;

}  // namespace

void StripeBalancer::update(const std::array<connect::TcpStats, kCount>& totals,
                            const std::array<std::size_t, kCount>& routeOf) {
  std::chrono::microseconds longest{};
  for (RouteState& route : routes_) route.sample = {};
  for (std::size_t stripe = 0; stripe < kCount; ++stripe) {
    connect::TcpStats& sample = routes_[routeOf[stripe]].sample;
    sample.bytes += totals[stripe].bytes - counted_[stripe].bytes;
    sample.busy = std::max(sample.busy, totals[stripe].busy - counted_[stripe].busy);
    longest = std::max(longest, sample.busy);
  }
  if (longest < timing::kStripeSample) return;
  counted_ = totals;

  estimateCapacities(longest);
  const double best = std::ranges::max(routes_, {}, &RouteState::capacity).capacity;
  for (RouteState& route : routes_) {
    if (route.capacity == 0) continue;
    const double ratio = route.capacity / best;
    route.weight = ratio >= kAsGoodAsTheBest ? 1 : std::max(ratio, kLeastWeight);
  }
}

void StripeBalancer::estimateCapacities(std::chrono::microseconds longest) {
  const auto isBusy = [&](const RouteState& route) {
    return route.sample.busy >= kAlwaysBusy * longest;
  };
  // A route with short frames may look busy merely because they are acknowledged late.
  const bool isFullRouteBusy = std::ranges::any_of(
      routes_, [&](const RouteState& route) { return route.weight == 1 && isBusy(route); });
  for (RouteState& route : routes_) {
    if (route.sample.bytes == 0) continue;
    const double rate =
        static_cast<double>(route.sample.bytes) /
        std::chrono::duration<double>(route.sample.busy + timing::kKernelTick / 2).count();
    const bool isBottleneck = isBusy(route) && (route.weight == 1 || !isFullRouteBusy);
    if (isBottleneck || route.capacity == 0) {
      route.capacity = rate;
    } else {
      route.capacity *= kGrowth;
      if (route.weight == 1) route.capacity = std::min(route.capacity, rate);
    }
  }
}

}  // namespace wigwag::detail::tcp
