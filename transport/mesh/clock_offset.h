#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "core/clock.h"
#include "core/wire.h"

namespace wigwag::detail::mesh {

// How far a peer's clock is ahead, as the heartbeats show it.
//
// A heartbeat seems to take its true time plus the offset one way, and minus the offset the other
// way. Each side takes the least of its latest ones, which were not held up in any queue.
class ClockOffset {
 public:
  ClockOffset() { transits_.fill(kUnknown); }

  void write(WireWriter& heartbeat) const {
    heartbeat.put(Clock::now()).put(std::ranges::min(transits_));
  }
  void read(WireReader& heartbeat) {
    transits_[heard_++ % transits_.size()] = Clock::now() - heartbeat.get<Clock::time_point>();
    peersLeast_ = heartbeat.get<Clock::duration>();
  }

  // Nothing until a heartbeat has been answered.
  std::optional<Clock::duration> estimate() const {
    if (peersLeast_ == kUnknown) return std::nullopt;
    return peersLeast_ / 2 - std::ranges::min(transits_) / 2;
  }

 private:
  static constexpr Clock::duration kUnknown = Clock::duration::max();

  // So few that two clocks cannot drift far apart meanwhile.
  std::array<Clock::duration, 12> transits_{};
  std::size_t heard_ = 0;
  Clock::duration peersLeast_ = kUnknown;
};

}  // namespace wigwag::detail::mesh
