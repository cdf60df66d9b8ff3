#pragma once

#include <poll.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/clock.h"

namespace wigwag::detail {

// What came of one attempt to move work on.
enum class Progress : std::uint8_t { kDone, kStalled, kMoved };

// What the progress thread's next sleep should end on.
struct SleepPlan {
  std::vector<pollfd> descriptors;
  Deadline until = Deadline::max();

  void wakeBy(Deadline deadline) { until = std::min(until, deadline); }
  void stayAwake() { until = Deadline::min(); }
};

}  // namespace wigwag::detail
