#include "rendezvous/patience.h"

#include <fmt/core.h>

#include <algorithm>
#include <thread>

namespace wigwag::detail {

using namespace std::chrono_literals;

Patience::Patience(const Options& options, Clock::duration shortestPause)
    : options_(options),
      shortestPause_(shortestPause),
      deadline_(deadlineAfter(options.timeout, start_)) {}

void Patience::pause() {
  std::this_thread::sleep_for(
      std::min<Clock::duration>(std::max(waited() / 4, shortestPause_), 50ms));
  checkInterrupt();
}

void Patience::checkInterrupt() {
  if (!options_.interruptCheck || Clock::now() - lastCheck_ < 80ms) return;
  lastCheck_ = Clock::now();
  options_.interruptCheck();
}

Patience Patience::limitedTo(Clock::duration span) const {
  Patience shorter = *this;
  shorter.deadline_ = std::min(deadline_, Clock::now() + span);
  return shorter;
}

std::string describeSeconds(std::chrono::milliseconds time) {
  return fmt::format("{:g} s", std::chrono::duration<double>(time).count());
}

}  // namespace wigwag::detail
