#pragma once

// A job whose ranks run the library's state machines over a simulated network. Around them it does
// what communicator/fault/ and communicator/shrink.cc do, and what a program would: it calls shrink
// whenever its group fails.

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "communicator/control/allgather.h"
#include "test/communicator/control/network.h"

namespace wigwag::test {

class Simulation {
 public:
  static constexpr std::uint64_t kFirstGroup = 1;
  static constexpr std::uint64_t kGrownGroup = 2;

  struct Settings {
    int size = 0;
    Network::Settings network;
    Duration timeout{};  // of a shrink
    // Whether messages are written and read again, and survivors run the allgather. Both take
    // memory that grows with the square of the size.
    bool isThorough = true;
    int newcomers = 0;  // they have the ranks from `size` on
  };

  // A group, as any of its ranks knows it.
  struct Group {
    std::uint64_t parent = 0;
    std::vector<int> members;    // by their ranks in the first group, like all ranks here
    std::uint64_t finished = 0;  // what its decision says of the parent's calls
    bool isFormed = false;       // some rank has got it from shrink, or has finished a call in it
  };

  struct Finding {
    Duration at;
    RankSet blamed;
  };

  enum class Status : std::uint8_t { kRunning, kGrowing, kShrinking, kFenced, kMinority };

  // A rank, as one of the `Programs` sees it. A group is named by its id.
  class Process {
   public:
    virtual ~Process() = default;

    virtual bool isInWorkingGroup() const = 0;
    // The rank does not call shrink between these two. A newcomer exits if it is then in no group.
    virtual void enterCall() = 0;
    virtual void leaveCall() = 0;

    virtual void enterGrown(std::uint64_t id, const Group& group) = 0;
    // The next two throw as the library does: for a neighbour out of reach, and if the group fails.
    virtual void connectNeighbours(std::uint64_t id, const std::function<void()>& whileWaiting) = 0;
    virtual std::vector<std::string> allgather(std::uint64_t id, std::string part) = 0;
    virtual void leave(std::uint64_t id, bool hasMovedOn) = 0;
  };

  Simulation(Settings settings, unsigned seed);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation();

  Network& network() { return network_; }
  Random& random() { return random_; }
  Process& process(int rank);
  // Called whenever a rank has taken in events, and now and then.
  void onTick(std::function<void(int rank)> callback) { onTick_ = std::move(callback); }

  // A rank's program, in the first group.
  void makeCall(int rank, std::uint64_t count, bool finishes);
  void timeOut(int rank);
  void block(int rank, control::Diagnosis::Waits waits);
  void timeOutOnMessage(int rank);
  void abort(int rank);
  // It will not call shrink before then.
  void keepBusy(int rank, std::optional<Duration> until = {});

  // All ranks have set up the grown group, and the members are voting on it.
  void beginGrow(bool willAllGoOver);
  // For a member, the vote has ended in this way. For a newcomer, the barrier that follows it has.
  void endGrow(int rank, bool goesOver);

  // Until every rank that is alive and awake is busy, has given up, or runs in a healthy group.
  // That is not looked for before `earliest`. False if `limit` comes first.
  bool run(Duration earliest, Duration limit);

  const std::vector<Finding>& findings() const { return findings_; }
  const std::map<std::uint64_t, Group>& groups() const { return groups_; }
  Status statusOf(int rank) const;
  std::uint64_t groupOf(int rank) const;
  // Where each live rank stands, for a test that fails.
  std::string describe() const;
  // When a rank last got a group from shrink.
  Duration lastFormedAt() const { return lastFormedAt_; }

 private:
  class Rank;

  const Settings settings_;
  Random random_;
  Network network_;
  std::map<std::uint64_t, Group> groups_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<Finding> findings_;
  Duration lastFormedAt_{};
  std::function<void(int)> onTick_;
};

}  // namespace wigwag::test
