#include "communicator/control/call_probes.h"

#include <algorithm>

namespace wigwag::detail::control {

timing::Duration CallProbes::repeatInterval() const {
  return std::max(linkTimeout_ / 4, timing::kCallProbeInterval);
}

std::optional<Probe> CallProbes::takeDue(Clock::time_point now) {
  const std::uint64_t finished = history_.finished();
  const std::uint64_t entered = history_.entered();
  const bool isNews = entered != sent_.probe.entered || finished != sent_.probe.finished;
  if (!isNews && entered == finished) return std::nullopt;
  if (now < sent_.at + (isNews ? timing::kCallProbeInterval : repeatInterval()))
    return std::nullopt;
  const std::optional<call::Signature> signature = history_.find(entered);
  if (!signature) return std::nullopt;
  sent_ = {{entered, finished, *signature}, now};
  return sent_.probe;
}

void CallProbes::receive(int sender, const Probe& probe, Clock::time_point now) {
  received_[sender] = {probe, now};
}

std::optional<std::pair<std::uint64_t, int>> CallProbes::findMismatch() const {
  for (const auto& [sender, latest] : received_) {
    const Probe& probe = latest.probe;
    if (history_.find(probe.entered).value_or(probe.signature) != probe.signature)
      return std::pair(probe.entered, sender);
  }
  return std::nullopt;
}

bool CallProbes::hasShown(int other, std::uint64_t sequence, Clock::time_point now) const {
  const auto found = received_.find(other);
  if (found == received_.end()) return false;
  const auto& [probe, at] = found->second;
  return probe.finished >= sequence ||
         (probe.entered >= sequence && now - at <= linkTimeout_ + repeatInterval());
}

Probe CallProbes::latestOf(int other) const {
  const auto found = received_.find(other);
  return found == received_.end() ? Probe{} : found->second.probe;
}

}  // namespace wigwag::detail::control
