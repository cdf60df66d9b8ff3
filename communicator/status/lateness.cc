#include "communicator/status/lateness.h"

#include <algorithm>
#include <functional>

namespace wigwag::detail::status {

void Lateness::addWait(std::uint64_t sequence, Clock::duration waited, Clock::time_point now) {
  open_.try_emplace(sequence, OpenCall{now, {}}).first->second.waits.push_back(waited);
}

void Lateness::noteProgress(Clock::time_point now, std::uint64_t entered) {
  calls_.add(now, static_cast<double>(entered) - calls_.total());
}

void Lateness::settle(Clock::time_point now) {
  constexpr std::size_t kMostKept = 1024;
  const std::size_t third = neighbours_ / 3;
  for (auto entry = open_.begin(); entry != open_.end();) {
    auto& [since, waits] = entry->second;
    if (waits.size() < neighbours_ && now - since < timing::kLatenessSettleTime) {
      ++entry;
      continue;
    }
    std::ranges::sort(waits, std::greater());
    if (waits.size() > third && waits[third] >= timing::kLongCall) {
      late_.push_back({now, entry->first, secondsOf(waits[third])});
      caused_.add(now, late_.back().seconds);
    }
    entry = open_.erase(entry);
  }
  if (late_.size() <= kMostKept) return;
  const auto kept = late_.end() - kMostKept / 2;
  lastDropped_ = kept[-1];
  late_.erase(late_.begin(), kept);
}

// The habit is the largest "k calls that were each at least this late". Neither one long delay nor
// the jitter of the other calls changes it.
DelayCaused Lateness::summarise(Clock::time_point now, std::uint64_t entered,
                                Clock::time_point start) const {
  constexpr std::size_t kLeastForHabit = 5;
  const Clock::time_point windowStart = std::max(start, RecentSum::windowStart(now));
  std::vector<double> delays;
  for (const LateCall& call : late_) {
    if (call.at >= windowStart) delays.push_back(call.seconds);
  }
  std::ranges::sort(delays, std::greater());
  DelayCaused summary{caused_.total(), caused_.lately(now), delays.empty() ? 0 : delays.front()};
  double largest = 0;
  for (std::size_t count = kLeastForHabit; count <= delays.size(); ++count) {
    const double total = static_cast<double>(count) * delays[count - 1];
    if (total > largest) summary.usual = delays[count / 2];
    largest = std::max(largest, total);
  }
  if (largest == 0) return summary;
  summary.lateCalls = static_cast<std::uint64_t>(
      std::ranges::count_if(delays, [&](double delay) { return delay >= summary.usual / 2; }));
  summary.span = secondsOf(now - std::max(windowStart, lastDropped_.at));
  summary.calls = std::max(summary.lateCalls, lastDropped_.at >= windowStart
                                                  ? entered - lastDropped_.sequence
                                                  : static_cast<std::uint64_t>(calls_.lately(now)));
  return summary;
}

}  // namespace wigwag::detail::status
