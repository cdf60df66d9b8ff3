#pragma once

#include <wigwag/version.h>

#include <string>

#include "benchmarks/contender.h"

namespace wigwag::bench {

// Wigwag itself, but for making the call, which depends on where the buffers lie.
class OwnContender : public Contender {
 public:
  explicit OwnContender(Communicator& world)
      : world_(world),
        next_((world.rank() + 1) % world.size()),
        previous_((world.rank() + world.size() - 1) % world.size()) {}

  std::string name() const final { return "wigwag"; }
  std::string version() const final { return WIGWAG_VERSION; }

  std::string prepare(const Call& call) final {
    call_ = call;
    op_ = call.op;
    return {};
  }

  // Always on the host, which keeps the CUDA calls that may block apart from the collectives.
  void barrier() final { world_.barrier(); }

 protected:
  Communicator& world_;
  int next_;
  int previous_;
  Call call_;
  Reduction op_;
};

}  // namespace wigwag::bench
