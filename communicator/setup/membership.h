#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "communicator/context.h"
#include "communicator/fault/group_health.h"

namespace wigwag::detail::setup {

// A rank's presence in a group on the control channel. When it ends, the others are sent a goodbye.
class Membership {
 public:
  // `seed` is the same on all members, and differs from group to group.
  Membership(std::shared_ptr<communicator::Context> context, std::uint64_t seed, int rank,
             std::vector<connect::Endpoint> members, GroupLabel label, const Options& options);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  const std::shared_ptr<communicator::Context>& context() const noexcept { return context_; }
  const std::shared_ptr<fault::GroupHealth>& health() const noexcept { return health_; }

 private:
  std::shared_ptr<communicator::Context> context_;
  std::shared_ptr<fault::GroupHealth> health_;
};

}  // namespace wigwag::detail::setup
