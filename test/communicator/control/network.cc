#include "test/communicator/control/network.h"

#include <algorithm>
#include <utility>

namespace wigwag::test {

using namespace std::chrono_literals;

Network::Network(int size, Settings settings, Random& random,
                 std::function<void(const Event&)> deliver)
    : settings_(settings), random_(random), deliver_(std::move(deliver)), nodes_(size) {
  connectNeighbours(size);
}

void Network::connectNeighbours(int size) {
  for (int rank = 0; rank < size; ++rank) {
    for (const int other : control::neighboursOf(rank, size)) connect(rank, other);
  }
}

bool Network::run(Duration limit, const std::function<bool()>& isDone) {
  for (Duration nextCheck = now_; !queue_.empty() && now_ < limit;) {
    if (now_ >= nextCheck && isDone()) return true;
    if (now_ >= nextCheck) nextCheck = now_ + 100ms;
    Entry entry = queue_.top();
    queue_.pop();
    now_ = entry.at;
    entry.crossesNetwork ? arrive(std::move(entry.event)) : handOver(std::move(entry.event));
  }
  return queue_.empty();  // every rank has ended
}

Network::Connection& Network::connect(int rank, int other) {
  std::vector<Connection>& all = nodes_[rank].connections;
  const auto found = std::ranges::find(all, other, &Connection::peer);
  return found != all.end() ? *found : all.emplace_back(Connection{other});
}

bool Network::isConnected(int rank, int other) const {
  const std::vector<Connection>& all = nodes_[rank].connections;
  return std::ranges::find(all, other, &Connection::peer) != all.end();
}

std::vector<int> Network::peersOf(int rank) const {
  std::vector<int> peers;
  for (const Connection& connection : nodes_[rank].connections) {
    if (!connection.isLost) peers.push_back(connection.peer);
  }
  return peers;
}

void Network::send(Event event) {
  Node& node = nodes_[event.from];
  if (node.messagesLeft >= 0 && node.messagesLeft-- == 0) kill(event.from);
  if (node.isDead) return;
  ++node.sent;
  if (!isConnected(event.from, event.to) && !isAlive(event.to)) {
    // A refused dial proves an end only on the same host.
    const bool isProved = draw(random_, 2) == 0;
    schedule(now_ + (isProved ? settings_.hop : settings_.linkTimeout),
             {event.to, event.from, 0,
              Lost{isProved ? Lost::Kind::kEndInferred : Lost::Kind::kUnreachable}});
    return;
  }
  connect(event.to, event.from);
  transmit(std::move(event));
}

void Network::transmit(Event event) {
  Duration delay = settings_.hop + settings_.jitter * draw(random_, 101) / 100;
  if (settings_.resetsOneIn > 0 && draw(random_, settings_.resetsOneIn) == 0)
    delay += draw(random_, 400) * 1ms;
  Connection& connection = connect(event.from, event.to);
  connection.lastArrival = std::max(connection.lastArrival, now_ + delay);
  queue_.push({connection.lastArrival, order_++, true, std::move(event)});
}

void Network::schedule(Duration at, Event event) {
  queue_.push({at, order_++, false, std::move(event)});
}

void Network::schedule(Duration at, int rank, std::function<void()> action) {
  schedule(at, {rank, rank, 0, std::make_shared<const std::function<void()>>(std::move(action))});
}

void Network::arrive(Event event) {
  if (connect(event.to, event.from).isLost) return;
  if (side_.contains(event.from) == side_.contains(event.to)) return handOver(std::move(event));
  isCutForGood_ ? loseConnection(event.from, event.to) : parked_.push_back(std::move(event));
}

void Network::handOver(Event event) {
  if (event.to >= 0 && !isAlive(event.to)) return;
  if (event.to >= 0 && isPaused(event.to))
    return nodes_[event.to].inbox.push_back(std::move(event));
  if (onLoss_ && std::holds_alternative<Lost>(event.body)) onLoss_(event);
  const Action* action = std::get_if<Action>(&event.body);
  action != nullptr ? (**action)() : deliver_(event);
}

void Network::loseConnection(int rank, int other) {
  for (const auto& [here, there] : {std::pair(rank, other), {other, rank}}) {
    if (std::exchange(connect(here, there).isLost, true)) continue;
    schedule(now_ + settings_.linkTimeout, {there, here, 0, Lost{Lost::Kind::kUnreachable}});
  }
}

void Network::kill(int rank) {
  if (std::exchange(nodes_[rank].isDead, true)) return;
  for (const int other : peersOf(rank)) transmit({rank, other, 0, Lost{Lost::Kind::kEndSeen}});
}

// A rank that wakes looks at its clock before it reads what has arrived.
void Network::pause(int rank, Duration length) {
  ++nodes_[rank].pauses;
  schedule(now_ + length, -1, [this, rank] {
    if (--nodes_[rank].pauses > 0) return;
    handOver({rank, rank, 0, Tick{}});
    for (Event& event : std::exchange(nodes_[rank].inbox, {})) handOver(std::move(event));
  });
}

void Network::partition(RankSet side, Duration length) {
  if (!side_.empty()) return;
  side_ = std::move(side);
  isCutForGood_ = length > settings_.linkTimeout;
  for (const int rank : isCutForGood_ ? side_.ranks() : std::vector<int>()) {
    for (const int other : peersOf(rank)) {
      if (!side_.contains(other)) loseConnection(rank, other);
    }
  }
  schedule(now_ + length, -1, [this] {
    side_ = {};
    for (Event& event : std::exchange(parked_, {})) arrive(std::move(event));
  });
}

}  // namespace wigwag::test
