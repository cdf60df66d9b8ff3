#include "transport/connect/liveness_connections.h"

#include <utility>
#include <vector>

#include "transport/connect/addresses.h"

namespace wigwag::detail::connect {

LivenessConnections::LivenessConnections(Endpoint self, const Tls* tls)
    : self_(std::move(self)), context_{poller_, self_, timing::kForever, LogLevel::kOff, tls} {}

void LivenessConnections::hold(const Endpoint& target, std::uint64_t key) {
  if (connections_.contains(key)) return;
  const std::vector<os::SocketAddress> routes = target.networkKey == self_.networkKey
                                                    ? std::vector{target.unixAddress()}
                                                    : tcpRoutes(self_, target);
  if (routes.empty()) return;
  auto dial = std::make_unique<Dial>(context_, target, routes, Purpose::kLiveness, key);
  Connection& connection = connections_[key];
  connection.dial = std::move(dial);
  connection.advance(/*isTick=*/false);
}

void LivenessConnections::poll() {
  const Clock::time_point now = Clock::now();
  const bool isTick = now >= nextTick_;
  if (isTick) nextTick_ = now + timing::kDialTick;
  poller_.wait(now);
  poller_.dispatch();
  for (auto& [key, connection] : connections_) connection.advance(isTick);
}

std::optional<LivenessConnections::State> LivenessConnections::stateOf(std::uint64_t key) const {
  const auto found = connections_.find(key);
  return found == connections_.end() ? std::nullopt : std::optional(found->second.state);
}

void LivenessConnections::Connection::advance(bool isTick) {
  if (state != State::kDialling) return;
  if (std::optional<Dial::Result> result = dial->advance(isTick)) {
    state = State::kHeld;
    socket = std::move(result->connection);
    socket->onReadable([this] { read(); });
  } else if (dial->isGone()) {
    state = State::kGone;
  } else if (dial->hasFailed()) {
    state = State::kReleased;
  }
  if (state != State::kDialling) dial.reset();
}

void LivenessConnections::Connection::read() {
  try {
    if (!socket->receive(0)) return;
    state = State::kReleased;
  } catch (const StreamEnded& end) {
    // The connection is idle, so a process that ends sends no reset. The network may send one.
    state = end.error() == 0 ? State::kCut : State::kReleased;
  } catch (const Error&) {
    state = State::kReleased;
  }
  socket.reset();
}

}  // namespace wigwag::detail::connect
