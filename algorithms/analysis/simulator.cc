#include "algorithms/analysis/simulator.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <queue>
#include <tuple>
#include <unordered_map>

// A discrete-event simulation. Each rank goes through the executor's stages: it reduces, sends one
// message to each peer, and goes on once it has its own messages and no link is fuller than its
// window. A message between hosts queues at the sender's link and again at the receiver's.
namespace wigwag::detail::analysis {
namespace {

// Finds or adds the entry for `peer`. `indexOfPeer` need not be cleared along with `entries`.
template <typename Entry>
Entry& entryFor(int peer, std::vector<Entry>& entries, std::vector<int>& indexOfPeer) {
  int& index = indexOfPeer[peer];
  if (index >= std::ssize(entries) || entries[index].peer != peer) {
    index = static_cast<int>(entries.size());
    entries.push_back({.peer = peer});
  }
  return entries[index];
}

// What a rank has to do with one peer in one stage.
struct Traffic {
  int peer = 0;
  double bytesOut = 0;
  bool receives = false;
};

struct Message {
  int from = 0;
  int to = 0;
  std::int64_t stage = 0;
  double bytes = 0;
  double sentAt = 0;  // when the sender has handed over its last byte
};

struct Event {
  enum class Kind : std::uint8_t { kBeginStage, kLeaveHost, kReachHost, kArrive };

  double time = 0;
  std::uint64_t serial = 0;  // keeps simultaneous events in order
  Kind kind = Kind::kBeginStage;
  Message message;  // for kBeginStage, only `to`

  bool operator>(const Event& other) const {
    return time != other.time ? time > other.time : serial > other.serial;
  }
};

// What a rank has sent to a peer, and the peer has not yet read.
struct Backlog {
  double bytes = 0;
  double limit = 0;

  bool isTooLong() const { return bytes > limit; }
};

struct RankState {
  double busyUntil = 0;
  std::int64_t stage = -1;
  bool inStage = false;
  int awaited = 0;  // messages of this stage, and links that are too full
  std::multimap<std::int64_t, Message> early;
  std::unordered_map<int, Backlog> backlogs;  // by peer
};

struct HostLink {
  double outFreeAt = 0;
  double inFreeAt = 0;
};

}  // namespace

class Simulator::Run {
 public:
  Run(const Simulator& simulator, double bytes, const cost::NetworkModel& network, int calls)
      : simulator_(simulator),
        network_(network),
        slices_(bytes, simulator.chunks_, simulator.rounds_, simulator.scratchSlots_,
                simulator.wide_, simulator.hierarchical_, network.scratchBytes),
        lastStart_((static_cast<std::int64_t>(slices_.count) - 1) * slices_.stride),
        stagesPerCall_(lastStart_ + simulator.rounds_),
        stages_(stagesPerCall_ * calls),
        ranks_(simulator.hostOf_.size()),
        hosts_(simulator.hostOf_.size()),
        indexOfPeer_(simulator.hostOf_.size()) {}

  double finish() {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      post(0, Event::Kind::kBeginStage, {.to = rank});
    }
    while (!events_.empty()) {
      const Event event = events_.top();
      events_.pop();
      now_ = event.time;
      handle(event);
    }
    double end = 0;
    for (const RankState& rank : ranks_) {
      if (rank.stage < stages_) {
        throw Error("the simulated ranks are deadlocked");
      }
      end = std::max(end, rank.busyUntil);
    }
    return end;
  }

 private:
  bool isLocal(const Message& message) const {
    return simulator_.hostOf_[message.from] == simulator_.hostOf_[message.to];
  }

  const cost::LinkModel& linkOf(const Message& message) const {
    return isLocal(message) ? network_.local : network_.remote;
  }

  void post(double time, Event::Kind kind, const Message& message) {
    events_.push({time, serial_++, kind, message});
  }

  void handle(const Event& event) {
    const Message& message = event.message;
    const double onWire = message.bytes / network_.remote.bandwidth;
    switch (event.kind) {
      case Event::Kind::kBeginStage:
        beginStage(message.to);
        break;
      case Event::Kind::kLeaveHost: {
        double& freeAt = hosts_[simulator_.hostOf_[message.from]].outFreeAt;
        const double start = std::max(now_, freeAt);
        freeAt = start + onWire;
        post(start + network_.remote.flightTime(), Event::Kind::kReachHost, message);
        break;
      }
      case Event::Kind::kReachHost: {
        double& freeAt = hosts_[simulator_.hostOf_[message.to]].inFreeAt;
        freeAt = std::max(now_, freeAt) + onWire;
        post(freeAt, Event::Kind::kArrive, message);
        break;
      }
      case Event::Kind::kArrive:
        if (RankState& state = ranks_[message.to]; state.inStage && state.stage == message.stage) {
          read(message);
        } else {
          state.early.emplace(message.stage, message);
        }
        break;
    }
  }

  // Adds up what all the slices in flight do on `rank` in `stage`. Returns the bytes to reduce.
  double gatherTraffic(int rank, std::int64_t stage) {
    const std::vector<Round>& rounds = simulator_.busyRounds_[rank];
    double operandBytes = 0;
    for (auto round = std::ranges::lower_bound(rounds, stage - lastStart_, {}, &Round::number);
         round != rounds.end() && round->number <= stage; ++round) {
      const std::int64_t start = stage - round->number;
      if (start % slices_.stride != 0) {
        continue;
      }
      const double sliceBytes =
          start == lastStart_ ? slices_.lastSegmentBytes : slices_.segmentBytes;
      operandBytes += round->operands * sliceBytes;
      for (const PeerChunks& transfer : round->transfers) {
        Traffic& traffic = entryFor(transfer.peer, traffic_, indexOfPeer_);
        traffic.bytesOut += transfer.chunksOut * (sliceBytes + cost::kModelHeaderBytes);
        traffic.receives = traffic.receives || transfer.chunksIn > 0;
      }
    }
    return operandBytes;
  }

  void beginStage(int rank) {
    RankState& state = ranks_[rank];
    traffic_.clear();
    while (traffic_.empty() && ++state.stage < stages_) {
      state.busyUntil += gatherTraffic(rank, state.stage % stagesPerCall_) / network_.reduceRate;
    }
    if (traffic_.empty()) {
      return;
    }
    // A rank serves its peers in turn, starting from its right. It copies to shared memory a
    // ring's worth at a time, so that hardly delays the network, which is put first here.
    std::ranges::sort(traffic_, {}, [&](const Traffic& traffic) {
      return std::tuple(isLocal({.from = rank, .to = traffic.peer}), traffic.peer < rank,
                        traffic.peer);
    });
    state.inStage = true;
    state.awaited = 1;  // until this function is done
    for (const Traffic& traffic : traffic_) {
      state.awaited += traffic.receives ? 1 : 0;
      if (traffic.bytesOut > 0) {
        send({.from = rank, .to = traffic.peer, .stage = state.stage, .bytes = traffic.bytesOut});
      }
    }
    while (!state.early.empty() && state.early.begin()->first == state.stage) {
      read(state.early.extract(state.early.begin()).mapped());
    }
    release(rank, now_);
  }

  void send(Message message) {
    RankState& state = ranks_[message.from];
    const cost::LinkModel& link = linkOf(message);
    const double start = state.busyUntil + link.overhead;
    state.busyUntil = message.sentAt = start + copyTime(message);
    if (isLocal(message)) {
      post(start + link.flightTime(), Event::Kind::kArrive, message);
    } else {
      post(start, Event::Kind::kLeaveHost, message);
    }
    // Both ends copy to and from shared memory at once, so there the message itself takes no room.
    Backlog& backlog = state.backlogs[message.to];
    backlog.bytes += message.bytes;
    backlog.limit = link.window + (isLocal(message) ? message.bytes : 0);
    state.awaited += backlog.isTooLong() ? 1 : 0;
  }

  void read(const Message& message) {
    const double start = std::max(ranks_[message.to].busyUntil, now_);
    const double end = std::max(start + copyTime(message), message.sentAt);
    release(message.to, end + linkOf(message).overhead);

    Backlog& backlog = ranks_[message.from].backlogs[message.to];
    const bool wasTooLong = backlog.isTooLong();
    backlog.bytes -= message.bytes;
    if (wasTooLong && !backlog.isTooLong()) {
      release(message.from, start);
    }
  }

  double copyTime(const Message& message) const {
    return isLocal(message) ? message.bytes / network_.local.bandwidth : 0;
  }

  // One thing less for `rank` to wait for.
  void release(int rank, double time) {
    RankState& state = ranks_[rank];
    state.busyUntil = std::max(state.busyUntil, time);
    if (--state.awaited == 0) {
      state.inStage = false;
      post(state.busyUntil, Event::Kind::kBeginStage, {.to = rank});
    }
  }

  const Simulator& simulator_;
  const cost::NetworkModel& network_;
  cost::ModelSlices slices_;
  std::int64_t lastStart_;  // the stage in which a call's last slice starts
  std::int64_t stagesPerCall_;
  std::int64_t stages_;
  std::vector<RankState> ranks_;
  std::vector<HostLink> hosts_;
  std::vector<Traffic> traffic_;  // of the stage that is beginning
  std::vector<int> indexOfPeer_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::uint64_t serial_ = 0;
  double now_ = 0;
};

Simulator::Simulator(const cost::Topology& topology, Collective collective,
                     collectives::AlgorithmId id, int root)
    : hostOf_(topology.hostOf), hierarchical_(id.hierarchical) {
  std::vector<int> indexOfPeer(hostOf_.size());
  for (int rank = 0; rank < topology.size(); ++rank) {
    const schedule::Schedule schedule = cost::buildSchedule(topology, collective, id, rank, root);
    chunks_ = schedule.chunks;
    rounds_ = schedule.rounds;
    scratchSlots_ = schedule.scratchSlots;
    wide_ = schedule.wide;
    busyRounds_.push_back(busyRoundsOf(schedule, indexOfPeer));
  }
}

double Simulator::seconds(double bytes, const cost::NetworkModel& network, int calls) const {
  return Run(*this, bytes, network, calls).finish() / calls;
}

double Simulator::messages(double bytes, const cost::NetworkModel& network) const {
  double perSlice = 0;
  for (const std::vector<Round>& rounds : busyRounds_) {
    for (const Round& round : rounds) {
      perSlice += static_cast<double>(std::ranges::count_if(
          round.transfers, [](const PeerChunks& transfer) { return transfer.chunksOut > 0; }));
    }
  }
  return perSlice * cost::ModelSlices(bytes, chunks_, rounds_, scratchSlots_, wide_, hierarchical_,
                                      network.scratchBytes)
                        .count;
}

std::vector<Simulator::Round> Simulator::busyRoundsOf(const schedule::Schedule& schedule,
                                                      std::vector<int>& indexOfPeer) {
  std::vector<Round> rounds;
  for (const schedule::Step& step : schedule.steps) {
    if (rounds.empty() || rounds.back().number != step.round) {
      rounds.emplace_back().number = step.round;
    }
    Round& round = rounds.back();
    if (step.kind == schedule::StepKind::kReduce) {
      round.operands += step.operandCount;
    } else if (step.kind != schedule::StepKind::kCopy) {
      PeerChunks& transfer = entryFor(step.peer, round.transfers, indexOfPeer);
      (step.kind == schedule::StepKind::kSend ? transfer.chunksOut : transfer.chunksIn) +=
          step.wide ? cost::kModelWidening : 1;
    }
  }
  return rounds;
}

}  // namespace wigwag::detail::analysis
