#pragma once

#include <string>
#include <string_view>

#include "core/clock.h"
#include "transport/mesh/mesh_services.h"

namespace wigwag::detail::mesh {

// The time for which one connection to a peer has been broken, and the warnings about it. The time
// is counted in heartbeats, so it does not run while this process is stopped.
//
// Nothing is logged at the start, since the peer may turn out to have died or left.
class Outage {
 public:
  // `what` names the connection, and `why` says what happened to it, and on which interface.
  Outage(MeshServices& mesh, const connect::Endpoint& peer, std::string_view what, std::string why);

  // Adds to its time. Warns once that the outage lasts. True once it is time to give up.
  bool count(Clock::duration time);

  const std::string& why() const { return why_; }

  // The warning that the connection broke, and is back.
  std::string describeEnd() const;

  // For the error, once it is time to give up. `lastTry` may be empty.
  std::string describeFailure(std::string_view lastTry) const;

 private:
  std::string describe(std::string_view what) const;

  MeshServices& mesh_;
  const connect::Endpoint& peer_;
  const std::string_view what_;
  const std::string why_;
  const Clock::time_point start_ = Clock::now();
  Clock::duration counted_{};
};

}  // namespace wigwag::detail::mesh
