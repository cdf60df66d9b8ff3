#include "transport/mesh/outage.h"

#include <fmt/core.h>

#include <utility>

namespace wigwag::detail::mesh {

Outage::Outage(MeshServices& mesh, const connect::Endpoint& peer, std::string_view what,
               std::string why)
    : mesh_(mesh), peer_(peer), what_(what), why_(std::move(why)) {}

bool Outage::count(Clock::duration time) {
  const Clock::duration before = std::exchange(counted_, counted_ + time);
  if (before < timing::kOutageWarning && counted_ >= timing::kOutageWarning) {
    mesh_.warn(describe(
        fmt::format("has been down for {:g} s, and is tried until {:g} s (WIGWAG_LINK_TIMEOUT)",
                    secondsOf(counted_), secondsOf(mesh_.linkTimeout()))));
  }
  // One more dial, since the network may have come back just before the timeout.
  return counted_ > mesh_.linkTimeout() + timing::kDialRetryInterval;
}

std::string Outage::describeEnd() const {
  return describe(
      fmt::format("broke, and was made again in {:.2f} s", secondsOf(Clock::now() - start_)));
}

std::string Outage::describeFailure(std::string_view lastTry) const {
  return fmt::format("the {} has been down for {:g} s (WIGWAG_LINK_TIMEOUT): {}{}{}", what_,
                     secondsOf(mesh_.linkTimeout()), why_, lastTry.empty() ? "" : "; ", lastTry);
}

std::string Outage::describe(std::string_view what) const {
  const connect::Endpoint& self = mesh_.dialContext().self;
  return fmt::format("the {} between {}, pid {} and {}, pid {} {}: {}", what_, self.hostName,
                     self.pid, peer_.hostName, peer_.pid, what, why_);
}

}  // namespace wigwag::detail::mesh
