#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "communicator/call/call_history.h"
#include "core/clock.h"

namespace wigwag::detail::control {

// A rank's latest collective, as it shows it to its neighbours.
struct Probe {
  std::uint64_t entered = 0;
  std::uint64_t finished = 0;
  call::Signature signature;  // of call `entered`
};

// The probes that one rank sends and has received. They serve two ends:
// - Two ranks that disagree may both wait, or both only send, and never see each other's data. But
//   if any two ranks differ, then two neighbours do.
// - A rank's neighbours know that it has made a call, even if it is slow to answer later.
class CallProbes {
 public:
  CallProbes(const call::CallHistory& history, timing::Duration linkTimeout)
      : history_(history), linkTimeout_(linkTimeout) {}

  // What to send to all neighbours now: news, or the same again while a call is unfinished.
  std::optional<Probe> takeDue(Clock::time_point now);
  // Nothing is due until a later call than this one is entered.
  std::uint64_t lastShownFinished() const { return sent_.probe.finished; }
  void receive(int sender, const Probe& probe, Clock::time_point now);

  // A call that a neighbour has made differently, and that neighbour.
  std::optional<std::pair<std::uint64_t, int>> findMismatch() const;
  // Whether `other` has finished the call, or was in it within the link timeout.
  bool hasShown(int other, std::uint64_t sequence, Clock::time_point now) const;
  Probe latestOf(int other) const;

 private:
  struct Dated {
    Probe probe;
    Clock::time_point at;
  };

  timing::Duration repeatInterval() const;

  const call::CallHistory& history_;
  const timing::Duration linkTimeout_;
  Dated sent_;
  std::map<int, Dated> received_;
};

}  // namespace wigwag::detail::control
