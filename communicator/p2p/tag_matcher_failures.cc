// How a TagMatcher ends the requests that cannot succeed: their peer has left or died, their time
// is up, or the group has failed.

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "communicator/p2p/tag_matcher.h"

namespace wigwag::detail::p2p {
namespace {

// What the peers of a request that has timed out have not done.
std::string describeOmission(const P2pRequest& request, const fault::GroupHealth& health) {
  std::string text = request.tag.isSetUp() ? "joined the new group, with the same list of ranks"
                                           : fmt::format("{} the message with tag {}",
                                                         request.servesSend() ? "received" : "sent",
                                                         request.tag.inErrors);
  std::vector<int> dead = request.isMatched() ? std::vector<int>() : request.peers;
  std::erase_if(dead, [&](int peer) { return !health.hasDied(peer); });
  return dead.empty() ? text : fmt::format("{}; {} died", text, health.roster().identify(dead));
}

}  // namespace

// A goodbye travels beside the data and may overtake it, so it says how many messages to expect.
// A dead rank has said nothing, so its link is read to the end.
void TagMatcher::checkIfGone(int peer, PeerEntry& entry) {
  const P2pEndpoint& endpoint = *entry.endpoint;
  const std::optional<fault::GroupHealth::Departure> departure = health().departureOf(peer);
  if (!departure) {
    if (endpoint.cannotFinish() && !std::exchange(entry.isSuspected, true))
      health().suspectEndedLink(fault::kNever, peer, endpoint.whyEnded());
    return;
  }
  if ((endpoint.messagesReceived() < departure->messages || endpoint.hasPayloadInFlight()) &&
      !endpoint.cannotFinish())
    return;

  entry.isGone = true;
  // A diagnosis holds one suspicion, and may have ignored others for the one about this peer.
  for (auto& [rank, other] : peers_) other.isSuspected = false;
  const std::vector<P2pRequestPtr> stranded = endpoint.requests();
  entry.endpoint.reset();
  // Its messages stay, also those with no payload: a later one must not be taken in their place.
  for (const auto& request : stranded) endForLackOf({peer}, request);
  if (entry.receivers == 0) return;
  const std::vector<P2pRequestPtr> receives = receives_.all();
  countVisits(receives.size());
  for (const P2pRequestPtr& receive : receives) noteIfUnmatchable(receive);
}

void TagMatcher::noteIfUnmatchable(const P2pRequestPtr& receive) {
  bool hasOtherSource = false;
  for (const int peer : receive->peers) {
    if (peer == rank()) continue;
    if (!peers_[peer].isGone) return;
    hasOtherSource = true;
  }
  if (hasOtherSource) unmatchable_.push_back(receive);
}

void TagMatcher::failUnmatchableReceives() {
  for (const P2pRequestPtr& receive : unmatchable_) {
    if (!unpost(*receive)) continue;
    std::vector<int> sources = receive->peers;
    std::erase(sources, rank());
    endForLackOf(sources, receive);
  }
  unmatchable_.clear();
}

// That a rank has left fails only the requests that need it, and that it has died fails the group
// too. A receive that has met no message could still be withdrawn, so it needs its source only once
// its caller depends on it. If the group has failed, that came first.
void TagMatcher::endForLackOf(const std::vector<int>& gone, const P2pRequestPtr& request) {
  const auto dead = std::ranges::find_if(gone, [&](int peer) { return health().hasDied(peer); });
  if (dead != gone.end()) {
    const auto failGroup = [weak = health().weak_from_this(), peer = *dead] {
      if (const std::shared_ptr<fault::GroupHealth> held = weak.lock()) held->failOnDeath(peer);
    };
    const bool isNeeded =
        request->isSend || request->servesSend() || request->tag.isSetUp() || request->isMatched();
    isNeeded ? failGroup() : request->whenNeeded(failGroup);
  }
  if (health().hasFailed()) return endInGroupsError(request);
  const setup::Roster& roster = health().roster();
  const std::vector<int> blamed = dead != gone.end() ? std::vector{*dead} : gone;
  const std::string how =
      blamed.size() > 1
          ? "have left the group"
          : health().departureOf(blamed[0]).value_or(fault::GroupHealth::Departure{}).how;
  const std::string message = fmt::format("{} on {}: {} {}", request->name(), roster.describeSelf(),
                                          roster.identify(blamed), how);
  endInOwnError(request, std::make_exception_ptr(PeerError(message, blamed)));
}

void TagMatcher::endInGroupsError(const P2pRequestPtr& request) {
  end(request, health().error(request->name()), health().trackFailure());
}

// The call that forms a group throws one error for all of its messages.
void TagMatcher::endInOwnError(const P2pRequestPtr& request, const std::exception_ptr& error) {
  end(request, error, request->tag.isSetUp() ? nullptr : health().trackError(fault::textOf(error)));
}

// The group's timeout runs only for requests that a thread waits for. So a wait that begins after
// this check cannot time out before a whole timeout has passed.
void TagMatcher::checkStalls() {
  const Clock::time_point now = Clock::now();
  const std::chrono::milliseconds timeout = health().timeout();
  if (std::exchange(checkedTimeout_, timeout) != timeout) timeouts().checkBy(now);
  if (!timeouts().beginCheck(now)) return;
  timeouts().checkBy(deadlineAfter(timeout, now));
  {
    const MutexLock lock(mutex_);
    for (const P2pRequestPtr& request : posted_) {
      if (const auto own = request->ownLimit(now)) timeouts().checkBy(own->deadline());
    }
  }
  for (const P2pRequestPtr& request : admittedRequests()) {
    const std::vector<int> peers =
        request->isMatched() ? std::vector{request->match.source} : request->peers;
    std::vector<int> awaited;
    Clock::time_point since = request->postedAt;
    for (const int peer : peers) {
      const P2pEndpoint* endpoint = peers_[peer].endpoint.get();
      if (endpoint != nullptr) since = std::max(since, endpoint->lastMoved());
      if (endpoint != nullptr || peers.size() == 1) awaited.push_back(peer);
    }
    // The call that forms a group waits for all of its messages from the moment that it posts them.
    const auto awaitedSince = request->tag.isSetUp() ? since : request->awaitedSince();
    std::optional<progress::StallLimit> limit = request->ownLimit(since);
    if (!limit && awaitedSince)
      limit = {timeout, std::max(since, *awaitedSince) + request->tag.extraTime};
    if (!limit) continue;
    timeouts().checkBy(limit->check(now, [&] {
      health().suspectMessageTimeout(awaited, describeOmission(*request, health()), limit->timeout);
    }));
  }
}

void TagMatcher::failAll() {
  std::vector<P2pRequestPtr> all = admittedRequests();
  std::ranges::move(std::exchange(events_.finished, {}), std::back_inserter(all));
  std::ranges::move(std::exchange(admitting_, {}), std::back_inserter(all));
  peers_.clear();
  receives_.clear();
  unexpected_.clear();
  unmatchable_.clear();
  sendsToSelf_.clear();
  {
    const MutexLock lock(mutex_);
    std::ranges::move(std::exchange(posted_, {}), std::back_inserter(all));
  }
  for (const P2pRequestPtr& request : all) {
    if (request) endInGroupsError(request);
  }
}

}  // namespace wigwag::detail::p2p
