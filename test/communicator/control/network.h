#pragma once

// The simulated time and connections under the simulated ranks. It keeps the mesh's promises and no
// more: messages between two ranks arrive in order, and before the news of the sender's end, unless
// the connection is lost for good.

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <queue>
#include <string>
#include <variant>
#include <vector>

#include "communicator/control/agreement.h"
#include "communicator/control/diagnosis.h"
#include "test/support/chaos.h"

namespace wigwag::test {

namespace control = detail::control;
using control::Duration;
using control::RankSet;

// What a rank can be told. Each message is about the group with the id `Event::group`.
struct Tick {};
struct Connected {};
struct Hello {};
struct Goodbye {
  bool isWitnessed;
  bool mayHaveMovedOn;
};
struct Failed {
  std::shared_ptr<const RankSet> overdue;
};
struct Died {
  int rank;
};
struct Lost {
  enum class Kind : std::uint8_t { kEndSeen, kEndInferred, kUnreachable } kind;
};
using DiagnosisState = std::shared_ptr<const control::Diagnosis::State>;
using AgreementState = std::shared_ptr<const control::Agreement::State>;
using Probe = std::shared_ptr<const control::Probe>;
using Parts = std::shared_ptr<const std::string>;
using Action = std::shared_ptr<const std::function<void()>>;

struct Event {
  int from = 0;
  int to = 0;
  std::uint64_t group = 0;
  std::variant<Tick, Action, Lost, Connected, Hello, Goodbye, Failed, Died, Probe, DiagnosisState,
               AgreementState, Parts>
      body;
};

class Network {
 public:
  struct Settings {
    Duration hop{};
    Duration jitter{};
    // One message in so many is lost, or its connection is reset. It and those after it are late.
    int resetsOneIn = 0;
    Duration linkTimeout{};
  };

  Network(int size, Settings settings, Random& random, std::function<void(const Event&)> deliver);

  // Sees each `Lost` before it is delivered.
  void onLoss(std::function<void(const Event&)> observer) { onLoss_ = std::move(observer); }

  Duration now() const { return now_; }
  // Until `isDone`, which is asked now and then. False if `limit` comes first.
  bool run(Duration limit, const std::function<bool()>& isDone);

  void send(Event event);
  // For `event.to` itself, whatever the network does.
  void schedule(Duration at, Event event);
  // On `rank`, or on none if that is -1.
  void schedule(Duration at, int rank, std::function<void()> action);

  // Those of a group of the first `size` ranks.
  void connectNeighbours(int size);
  std::vector<int> peersOf(int rank) const;
  bool isConnected(int rank, int other) const;
  bool isAlive(int rank) const { return !nodes_[rank].isDead; }
  bool isPaused(int rank) const { return nodes_[rank].pauses > 0; }
  std::int64_t sentBy(int rank) const { return nodes_[rank].sent; }

  void kill(int rank);
  // So that it may die in the middle of telling its neighbours something.
  void killAfterMessages(int rank, int count) { nodes_[rank].messagesLeft = count; }
  void pause(int rank, Duration length);
  // One at a time. Connections across a cut that outlasts the link timeout are lost.
  void partition(RankSet side, Duration length);
  // Both ends learn of it after the link timeout.
  void loseConnection(int rank, int other);

 private:
  struct Connection {
    int peer;
    Duration lastArrival{};
    bool isLost = false;
  };

  struct Node {
    std::vector<Connection> connections;
    std::deque<Event> inbox;  // while it is paused
    int pauses = 0;
    bool isDead = false;
    int messagesLeft = -1;
    std::int64_t sent = 0;
  };

  struct Entry {
    Duration at;
    std::uint64_t order;
    bool crossesNetwork;
    Event event;

    bool operator<(const Entry& other) const {
      return std::pair(at, order) > std::pair(other.at, other.order);
    }
  };

  Connection& connect(int rank, int other);
  void transmit(Event event);
  void arrive(Event event);
  void handOver(Event event);

  const Settings settings_;
  Random& random_;
  const std::function<void(const Event&)> deliver_;
  std::function<void(const Event&)> onLoss_;
  std::vector<Node> nodes_;
  std::priority_queue<Entry> queue_;
  std::uint64_t order_ = 0;
  Duration now_{};
  RankSet side_;
  bool isCutForGood_ = false;
  std::vector<Event> parked_;  // at a cut that will heal in time
};

}  // namespace wigwag::test
