#pragma once

// control/ has the protocols by which the ranks of a group find a culprit (`Diagnosis`), agree on
// who goes on (`Agreement`), learn that all know of a failure (`Acknowledgements`), exchange bytes
// with no working group (`Allgather`) and connect through a store (`Bootstrap`).
//
// Each is a pure state machine for one rank. Messages and the time go in, and messages come out.
// None has a thread, a lock, a socket or a clock. fault/ and setup/ run them on the control
// connections, and test/communicator/control/ runs the same code in a seeded simulation.
//
// A rank talks to O(log N) others. The first three protocols are *gossip*: a rank's state is a few
// sets of ranks that only grow. It merges the states that it gets into its own, and passes that on.

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "communicator/control/rank_set.h"
#include "core/clock.h"

namespace wigwag::detail::control {

using timing::Duration;

// The ranks at a distance of 1, 2, 4, ... from `rank`, either way. They keep control connections to
// it, and the graph stays connected through the loss of any few ranks.
std::vector<int> neighboursOf(int rank, int size);
bool areNeighbours(int one, int other, int size);

// The time for which this rank has been running. A long gap between two readings counts as a short
// one, so a rank that was stopped or starved does not take the others for silent.
class RunningTime {
 public:
  void advanceTo(Clock::time_point now) {
    if (last_) elapsed_ += std::clamp(now - *last_, Duration{}, timing::kLongestRunningGap);
    last_ = now;
  }
  Duration elapsed() const { return elapsed_; }

 private:
  std::optional<Clock::time_point> last_;
  Duration elapsed_{};
};

// What a machine wants of its driver after a tick.
template <class State>
struct Output {
  struct Message {
    int to;
    std::shared_ptr<const State> state;
  };

  std::vector<Message> messages;  // to be sent in this order
  // Ranks that are no neighbours and are sent to for the first time. The driver finds out whether
  // they have left.
  std::vector<int> newContacts;
  // When it next wants a tick, if that is sooner than timing::kGroupTick.
  Deadline nextTick = Deadline::max();

  void send(const std::vector<int>& ranks, const State& state) {
    if (ranks.empty()) return;
    const auto shared = std::make_shared<const State>(state);
    for (const int rank : ranks) messages.push_back({rank, shared});
  }
};

// Decides to whom a rank sends its state, and when.
//
// Its *contacts* are its neighbours, whoever writes to it, and the next rank that answers. So those
// that answer form a ring, however many neighbours are gone. It sends to one contact after another
// at a limited rate, and news that comes meanwhile goes out in one message. So a rank sends
// O(log N) messages before all know everything, where passing on each change would take O(log² N).
class Gossip {
 public:
  struct Contact {
    int rank;
    Duration since;
    bool isCurrent = false;  // it has the latest state
  };

  Gossip(int rank, int size);

  // The state has changed, or is to be sent again.
  void noteChange();
  // `isCurrent` says that the sender's state had all that this rank's has.
  void noteSender(int sender, bool isCurrent, Duration now);

  // Makes contacts of the ranks that follow this one, up to the first that has answered. It looks
  // one rank further for each timing::kAnswerTime that it has `waited`. Returns the new ones.
  std::vector<int> repairRing(const RankSet& answered, const RankSet& skipped, Duration waited,
                              Duration now);

  // The contacts to send to now. They count as current from here on.
  std::vector<int> takeDue(const RankSet& skipped, Duration now);
  // When `takeDue` has more, given the clock's reading at its last call.
  Deadline nextDue(Clock::time_point now) const;

  const std::vector<Contact>& contacts() const { return contacts_; }
  std::vector<int> contactRanks() const;

 private:
  int rank_;
  int size_;
  std::vector<Contact> contacts_;
  std::size_t turn_ = 0;
  Duration busyUntil_{};  // the time by which what was sent would have gone out at the steady rate
  bool hasBacklog_ = false;
};

}  // namespace wigwag::detail::control
