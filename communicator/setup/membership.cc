#include "communicator/setup/membership.h"

#include <utility>

namespace wigwag::detail::setup {

Membership::Membership(std::shared_ptr<communicator::Context> context, std::uint64_t seed, int rank,
                       std::vector<connect::Endpoint> members, const Options& options)
    : context_(std::move(context)) {
  Roster roster{seed - seed % kLanesPerGroup, rank, std::move(members), {}};
  for (int other = 0; other < roster.size(); ++other) {
    roster.peers.push_back(other == rank ? nullptr : &context_->mesh().peer(roster.member(other)));
  }
  health_ = std::make_shared<fault::GroupHealth>(std::move(roster), options,
                                                 [engine = context_->engine()] { engine->wake(); });
  context_->addHandler(health_->roster().id, health_);
  // A loss from before this moment is never announced again.
  for (mesh::Peer* peer : health_->roster().peers) {
    if (const auto loss = peer != nullptr ? context_->lossOf(*peer) : std::nullopt)
      health_->onLoss(*peer, *loss, /*wasConnected=*/true);
  }
}

Membership::~Membership() {
  health_->leave();
  context_->removeHandler(health_->roster().id);
  context_->setLinger(health_->timeout());
}

}  // namespace wigwag::detail::setup
