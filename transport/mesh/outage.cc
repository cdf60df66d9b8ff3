#include "transport/mesh/outage.h"

#include <fmt/core.h>

#include <utility>

#include "core/log.h"

namespace wigwag::detail::mesh {

Outage::Outage(MeshServices& mesh, const connect::Endpoint& peer, std::string_view what,
               std::string why)
    : mesh_(mesh), peer_(peer), what_(what), why_(std::move(why)) {}

bool Outage::count(Clock::duration time) {
  const Clock::duration before = std::exchange(counted_, counted_ + time);
  if (before < timing::kOutageWarning && counted_ >= timing::kOutageWarning) {
    warn(fmt::format("has been down for {:g} s, and is tried until {:g} s (WIGWAG_LINK_TIMEOUT)",
                     secondsOf(counted_), secondsOf(mesh_.linkTimeout())));
  }
  // One more dial, since the network may have come back just before the timeout.
  return counted_ > mesh_.linkTimeout() + timing::kDialRetryInterval;
}

void Outage::logEnd() const {
  warn(fmt::format("broke, and was made again in {:.2f} s", secondsOf(Clock::now() - start_)));
}

std::string Outage::describeFailure(std::string_view lastTry) const {
  return fmt::format("the {} has been down for {:g} s (WIGWAG_LINK_TIMEOUT): {}{}{}", what_,
                     secondsOf(mesh_.linkTimeout()), why_, lastTry.empty() ? "" : "; ", lastTry);
}

void Outage::warn(std::string_view what) const {
  const connect::DialContext& context = mesh_.dialContext();
  log(context.log, LogLevel::kWarn, "the {} between {}, pid {} and {}, pid {} {}: {}", what_,
      context.self.hostName, context.self.pid, peer_.hostName, peer_.pid, what, why_);
}

}  // namespace wigwag::detail::mesh
