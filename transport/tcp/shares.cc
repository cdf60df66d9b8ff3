#include "transport/tcp/shares.h"

#include <algorithm>

namespace wigwag::detail {
namespace {

using namespace std::chrono_literals;

// The kernel counts busy time in its ticks, which may be 4 ms apart.
constexpr auto kShortestSample = 100ms;
constexpr auto kHalfATick = 2ms;
// Of the time for which the busiest route was.
constexpr double kAlwaysBusy = 0.9;
constexpr double kGrowth = 1.04;
// Equal routes differ by this much by chance.
constexpr double kAsGoodAsTheBest = 0.75;
constexpr double kLeastShare = 1.0 / 64;

}  // namespace

void Shares::update(const std::array<Workload, kCount>& totals,
                    const std::array<std::size_t, kCount>& routeOf) {
  std::chrono::microseconds longest{};
  for (Route& route : routes_) route.sample = {};
  for (std::size_t stripe = 0; stripe < kCount; ++stripe) {
    Workload& sample = routes_[routeOf[stripe]].sample;
    sample.bytes += totals[stripe].bytes - counted_[stripe].bytes;
    sample.busy = std::max(sample.busy, totals[stripe].busy - counted_[stripe].busy);
    longest = std::max(longest, sample.busy);
  }
  if (longest < kShortestSample) return;
  counted_ = totals;

  estimateCapacities(longest);
  const double best = std::ranges::max(routes_, {}, &Route::capacity).capacity;
  for (Route& route : routes_) {
    if (route.capacity == 0) continue;
    const double part = route.capacity / best;
    route.share = part >= kAsGoodAsTheBest ? 1 : std::max(part, kLeastShare);
  }
}

void Shares::estimateCapacities(std::chrono::microseconds longest) {
  const auto isBusy = [&](const Route& route) {
    return route.sample.busy >= kAlwaysBusy * longest;
  };
  // A route with short chunks may look busy merely because they are acknowledged late.
  const bool isFullRouteBusy = std::ranges::any_of(
      routes_, [&](const Route& route) { return route.share == 1 && isBusy(route); });
  for (Route& route : routes_) {
    if (route.sample.bytes == 0) continue;
    const double rate = static_cast<double>(route.sample.bytes) /
                        std::chrono::duration<double>(route.sample.busy + kHalfATick).count();
    const bool isBottleneck = isBusy(route) && (route.share == 1 || !isFullRouteBusy);
    if (isBottleneck || route.capacity == 0) {
      route.capacity = rate;
    } else {
      route.capacity *= kGrowth;
      if (route.share == 1) route.capacity = std::min(route.capacity, rate);
    }
  }
}

}  // namespace wigwag::detail
