#include "communicator/membership.h"

#include <utility>

namespace wigwag::detail {

Membership::Membership(std::shared_ptr<Context> context, std::uint64_t seed, int rank,
                       std::vector<Endpoint> members, const Options& options)
    : context_(std::move(context)) {
  Roster roster{seed - seed % kLanesPerGroup, rank, std::move(members), {}};
  for (int other = 0; other < roster.size(); ++other) {
    roster.peers.push_back(other == rank ? nullptr : &context_->mesh().peer(roster.member(other)));
  }
  monitor_ = std::make_shared<Monitor>(std::move(roster), options,
                                       [engine = context_->engine()] { engine->wake(); });
  context_->enrol(monitor_->roster().id, monitor_);
  // A loss from before this moment is never announced again.
  for (Peer* peer : monitor_->roster().peers) {
    if (const auto loss = peer != nullptr ? context_->lossOf(*peer) : std::nullopt)
      monitor_->onLoss(*peer, *loss, /*wasConnected=*/true);
  }
}

Membership::~Membership() {
  monitor_->leave();
  context_->dismiss(monitor_->roster().id);
  context_->setLinger(monitor_->timeout());
}

}  // namespace wigwag::detail
