#include "transport/resume/rate_meter.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace wigwag::detail::resume {

void RateMeter::addSample() noexcept {
  const Clock::time_point now = Clock::now();
  const auto bytes = static_cast<double>(std::exchange(awaited_, 0));
  samples_[sampleCount_++ % samples_.size()] = {
      now, bytes / secondsOf(now - since_ + Clock::duration(1))};
  bytesAwaited_.add(now, bytes);
}

// A receiver that is busy elsewhere sees the end of a frame late, so the slower half is no guide.
ReceiveRate RateMeter::rate() const {
  constexpr std::size_t kLeastSamples = 8;
  const Clock::time_point now = Clock::now();
  std::vector<double> rates;
  for (const Sample& sample : samples_) {
    if (sample.bytesPerSecond > 0 && sample.at >= RecentSum::windowStart(now))
      rates.push_back(sample.bytesPerSecond);
  }
  if (rates.size() < kLeastSamples) return {};
  std::ranges::sort(rates);
  const double rate = rates[rates.size() * 2 / 3];
  return {rate, bytesAwaited_.lately(now) / rate};
}

}  // namespace wigwag::detail::resume
