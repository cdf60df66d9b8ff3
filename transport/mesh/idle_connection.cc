#include "transport/mesh/idle_connection.h"

#include <limits>
#include <utility>
#include <vector>

#include "core/wire.h"

namespace wigwag::detail::mesh {

void IdleConnection::dial(const os::SocketAddress& address) {
  if (connection_ || dial_) return;
  isPending_ = !std::exchange(hasDialled_, true);
  dial_ = std::make_unique<connect::Dial>(mesh_.dialContext(), peer_, std::vector{address},
                                          connect::Purpose::kIdle);
  mesh_.wake();
}

void IdleConnection::advance(bool isTick) try {
  if (!dial_) return;
  if (auto result = dial_->advance(isTick)) {
    hold(std::move(result->connection));
    noteVote(ownVote_);
  } else if (dial_->hasFailed()) {
    dial_.reset();
    settle();
  }
} catch (const ResourceError&) {
  dial_.reset();
  settle();
}

void IdleConnection::settle() {
  if (std::exchange(isPending_, false)) onSettled_();
}

void IdleConnection::hold(std::unique_ptr<connect::FramedSocket> connection) {
  dial_.reset();
  connection_ = std::move(connection);
  connection_->setResetOnClose(true);
  connection_->onReadable([this] { read(); });
  peersVote_.reset();
}

void IdleConnection::noteVote(std::uint64_t frames) {
  ownVote_ = frames;
  if (connection_) connection_->send(connect::FrameType::kVoted, WireWriter().put(frames).bytes());
}

// It is said once, so it never finds the socket full.
void IdleConnection::noteLostVote() {
  constexpr auto kNeverReached = std::numeric_limits<std::uint64_t>::max();
  if (ownVote_ != kNeverReached) noteVote(kNeverReached);
}

std::optional<std::uint64_t> IdleConnection::readLatestCount() {
  if (connection_) read();
  return peersVote_;
}

void IdleConnection::read() {
  bool isEndOfFile = false;
  try {
    while (const auto frame = connection_->receive(sizeof ownVote_)) {
      const bool isFirst = !peersVote_;
      peersVote_ = WireReader(frame->payload).get<std::uint64_t>();
      if (isFirst && !hasDialled_) noteVote(ownVote_);
      settle();
    }
    return;
  } catch (const connect::StreamEnded& end) {
    isEndOfFile = end.error() == 0;
  } catch (const Error&) {  // nothing else should come here, so it is of no more use
  }
  connection_.reset();
  settle();
  if (isEndOfFile) onEndOfFile_(peersVote_);
}

void IdleConnection::reset() noexcept {
  hasDialled_ = isPending_ = false;
  dial_.reset();
  connection_.reset();
}

}  // namespace wigwag::detail::mesh
