#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "communicator/context.h"
#include "communicator/monitor.h"

namespace wigwag::detail {

// A rank's presence in a group on the control channel. When it ends, the others hear a goodbye.
class Membership {
 public:
  // `seed` is the same on all members, and differs from group to group.
  Membership(std::shared_ptr<Context> context, std::uint64_t seed, int rank,
             std::vector<Endpoint> members, const Options& options);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  const std::shared_ptr<Context>& context() const noexcept { return context_; }
  const std::shared_ptr<Monitor>& monitor() const noexcept { return monitor_; }

 private:
  std::shared_ptr<Context> context_;
  std::shared_ptr<Monitor> monitor_;
};

}  // namespace wigwag::detail
