#include "communicator/setup/membership.h"

#include <utility>

namespace wigwag::detail::setup {

Membership::Membership(std::shared_ptr<communicator::Context> context, std::uint64_t seed, int rank,
                       std::vector<connect::Endpoint> members, GroupLabel label,
                       const Options& options)
    : context_(std::move(context)) {
  context_->router().add([&] {
    return health_ = std::make_shared<fault::GroupHealth>(
               Roster(seed - seed % kLanesPerGroup, rank, std::move(members), context_->mesh(),
                      std::move(label)),
               options, [engine = context_->engine()] { engine->wake(); });
  });
}

Membership::~Membership() {
  health_->leave();
  context_->removeGroup(health_->roster().id);
  context_->setLinger(health_->timeout());
}

}  // namespace wigwag::detail::setup
