#include "communicator/setup/neighbour_exchange.h"

#include <fmt/core.h>

#include <algorithm>

#include "communicator/fault/failure.h"
#include "communicator/setup/setup.h"
#include "core/wait.h"

namespace wigwag::detail::setup {
namespace {

std::vector<connect::Endpoint> listOf(const connect::Endpoint& self,
                                      const NeighbourExchange::Endpoints& neighbours) {
  std::vector all{self};
  for (const auto& [rank, endpoint] : neighbours) all.push_back(endpoint);
  return all;
}

}  // namespace

NeighbourExchange::NeighbourExchange(mesh::Mesh& mesh, std::uint64_t id, int rank, int size,
                                     const Endpoints& neighbours)
    : ranks_{rank},
      roster_(id, 0, listOf(mesh.self(), neighbours), mesh),
      exchange_(id, rank, size, std::bind_front(&NeighbourExchange::peerOf, this)) {
  for (const auto& [other, endpoint] : neighbours) ranks_.push_back(other);
}

mesh::Peer& NeighbourExchange::peerOf(int rank) const {
  return roster_.peer(static_cast<int>(std::ranges::find(ranks_, rank) - ranks_.begin()));
}

std::string NeighbourExchange::identify(int rank) const {
  return identifyRank(rank, peerOf(rank).endpoint());
}

std::vector<std::string> NeighbourExchange::run(
    const std::string& part, const Options& waiting,
    const std::function<void(int, const mesh::Peer&)>& onEnd) {
  // Others may be at the store already, where rank 0 names those that are missing at the timeout.
  Waiter waiter(deadlineAfter(waiting.timeout / 2), waiting.interruptCheck);
  return exchange_.run(part, [&](std::optional<int> ended) {
    const bool isLate = waiter.expired();
    checkNeighbours(isLate);
    if (ended) {
      onEnd(*ended, peerOf(*ended));
      throw IndirectError(
          fmt::format("set-up on rank {}: {} died, or gave up", ranks_.front(), identify(*ended)),
          {*ended});
    }
    waiter.checkInterrupt();
    const MutexLock lock(mutex_);
    // No neighbour is told. Each gets here by itself, and may then know a better reason.
    if (isLate && !cancelled_) {
      cancelled_ = Error(fmt::format(
          "set-up on rank {}: the ranks' addresses did not come within half the timeout",
          ranks_.front()));
    }
    if (cancelled_) throw IndirectError(cancelled_->what(), cancelled_->ranks());
  });
}

// One that has ended may have sent all that it had to. Only a wait for its part can tell.
void NeighbourExchange::checkNeighbours(bool isLate) const {
  for (const int other : std::span(ranks_).subspan(1)) {
    std::optional<std::string> why = isLate ? peerOf(other).whyDialFails() : std::nullopt;
    if (const std::optional<mesh::Loss> loss = peerOf(other).loss())
      why = provesGone(*loss) ? std::nullopt : std::optional(loss->detail);
    if (!why) continue;
    throw SetupError(fmt::format("connect on rank {}: cannot reach {}: {}", ranks_.front(),
                                 identify(other), *why),
                     {other});
  }
}

void NeighbourExchange::cancel(const Error& reason) {
  {
    const MutexLock lock(mutex_);
    if (cancelled_) return;
    cancelled_ = reason;
  }
  WireWriter message = fault::startControlMessage(roster_.id, fault::ControlMessage::kFailure);
  message.putString(reason.what()).putList(reason.ranks());
  for (const int other : std::span(ranks_).subspan(1)) peerOf(other).sendControl(message.bytes());
}

void NeighbourExchange::onControlMessage(mesh::Peer& from, fault::ControlMessage kind,
                                         WireReader& body) {
  const int place = roster_.rankOf(from);
  if (place < 0) return;
  if (kind == fault::ControlMessage::kParts) {
    exchange_.onMessage(ranks_[static_cast<std::size_t>(place)], body);
  } else if (kind == fault::ControlMessage::kFailure) {
    const std::string text = body.getString();
    cancel(Error(text, body.getList<int>()));
  }
}

void NeighbourExchange::onLoss(mesh::Peer& peer, const mesh::Loss& loss) {
  if (const int place = roster_.rankOf(peer); place >= 0 && provesGone(loss))
    exchange_.noteEnd(ranks_[static_cast<std::size_t>(place)]);
}

}  // namespace wigwag::detail::setup
