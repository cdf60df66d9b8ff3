#include "communicator/p2p/match_queues.h"

#include <wigwag/communicator.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace wigwag::detail::p2p {
namespace {

MatchKey keyOf(const P2pRequest& receive, int source) {
  return {receive.tag.value, receive.tag.space, source, receive.postOrder};
}

MatchKey keyOf(const UnexpectedMessage& message) {
  return {message.tag, message.space, message.source, message.number};
}

std::span<const int> listedSources(const P2pRequest& receive) {
  static constexpr std::array<int, 1> kAny{kAnySource};
  return receive.takesAnySource ? std::span<const int>(kAny) : std::span<const int>(receive.peers);
}

// The oldest entry with the tag and the source of `key`, or null.
template <class Map>
auto* findOldest(Map& entries, MatchKey key) {
  key.order = 0;
  const auto found = entries.lower_bound(key);
  if (found != entries.end()) key.order = found->first.order;
  return found != entries.end() && found->first == key ? &found->second : nullptr;
}

}  // namespace

void PostedReceives::add(const P2pRequestPtr& receive) {
  receive->postOrder = ++added_;
  for (const int source : listedSources(*receive))
    receives_.emplace(keyOf(*receive, source), receive);
}

P2pRequestPtr PostedReceives::remove(const P2pRequest& receive) {
  P2pRequestPtr removed;
  for (const int source : listedSources(receive)) {
    if (auto entry = receives_.extract(keyOf(receive, source))) removed = std::move(entry.mapped());
  }
  return removed;
}

P2pRequestPtr PostedReceives::find(const UnexpectedMessage& message) const {
  P2pRequestPtr oldest;
  for (const int source : {message.source, kAnySource}) {
    const P2pRequestPtr* found = findOldest(receives_, {message.tag, message.space, source});
    if (found != nullptr && (!oldest || (*found)->postOrder < oldest->postOrder)) oldest = *found;
  }
  return oldest;
}

std::vector<P2pRequestPtr> PostedReceives::all() const {
  std::vector<P2pRequestPtr> receives;
  for (const auto& [key, receive] : receives_) {
    if (key.source == listedSources(*receive).front()) receives.push_back(receive);
  }
  std::ranges::sort(receives, {}, &P2pRequest::postOrder);
  return receives;
}

void UnexpectedMessages::add(UnexpectedMessage message) {
  const MatchKey key = keyOf(message);
  messages_.emplace(key, Entry{std::move(message), ++added_});
}

bool UnexpectedMessages::replace(UnexpectedMessage message) {
  const auto announced = messages_.find(keyOf(message));
  if (announced == messages_.end()) return false;
  announced->second.message = std::move(message);
  return true;
}

void UnexpectedMessages::remove(const UnexpectedMessage& message) {
  messages_.erase(keyOf(message));
}

UnexpectedMessage* UnexpectedMessages::find(const P2pRequest& receive) {
  Entry* first = nullptr;
  for (const int source : receive.peers) {
    Entry* found = findOldest(messages_, keyOf(receive, source));
    if (found != nullptr && (first == nullptr || found->arrival < first->arrival)) first = found;
  }
  return first != nullptr ? &first->message : nullptr;
}

}  // namespace wigwag::detail::p2p
