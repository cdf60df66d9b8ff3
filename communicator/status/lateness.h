#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/clock.h"
#include "core/recent.h"

namespace wigwag::detail::status {

// The delay that one rank has caused the others of a group. Times are in seconds.
struct DelayCaused {
  double inAll = 0;
  double lately = 0;
  double longest = 0;  // lately, in one call

  // Its habit: it has lately come about `usual` late to `lateCalls` of `calls`, in `span`.
  double usual = 0;
  double span = 0;
  std::uint64_t lateCalls = 0;
  std::uint64_t calls = 0;
};

// Works out a rank's `DelayCaused` from how long its neighbours were in each call before it came.
//
// It is as late as over a third of them have waited. So one rank that is early makes no other late,
// and ranks that are late together, as those of one host, do not hide each other.
class Lateness {
 public:
  explicit Lateness(std::size_t neighbours) : neighbours_(neighbours) {}

  // A neighbour that says nothing of a call has not waited in it.
  void addWait(std::uint64_t sequence, Clock::duration waited, Clock::time_point now);
  // Counts the calls of which no more will be heard.
  void settle(Clock::time_point now);
  bool isSettled() const { return open_.empty(); }

  // `entered` is the number of the rank's latest call. The group was formed at `start`.
  DelayCaused summarise(Clock::time_point now, std::uint64_t entered,
                        Clock::time_point start) const;
  // Tells it how far the rank has got, so that it can say how many calls there were lately.
  void noteProgress(Clock::time_point now, std::uint64_t entered);

 private:
  struct OpenCall {
    Clock::time_point since;
    std::vector<Clock::duration> waits;
  };
  struct LateCall {
    Clock::time_point at;
    std::uint64_t sequence;
    double seconds;
  };

  const std::size_t neighbours_;
  std::map<std::uint64_t, OpenCall> open_;
  std::vector<LateCall> late_;  // the latest ones, oldest first
  LateCall lastDropped_{};
  RecentSum caused_;
  RecentSum calls_;
};

}  // namespace wigwag::detail::status
