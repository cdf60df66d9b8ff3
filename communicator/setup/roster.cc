#include "communicator/setup/roster.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/names.h"

namespace wigwag::detail::setup {

int Roster::rankOf(const mesh::Peer& peer) const {
  const auto found = std::ranges::find(peers, &peer);
  return found == peers.end() ? -1 : static_cast<int>(found - peers.begin());
}

std::vector<int> Roster::neighboursOf(int other) const {
  std::set<int> ranks;
  for (int distance = 1; distance < size(); distance *= 2) {
    ranks.insert((other + distance) % size());
    ranks.insert((other + size() - distance) % size());
  }
  return {ranks.begin(), ranks.end()};
}

std::string Roster::identify(const std::vector<int>& ranks) const {
  if (ranks.size() != 1) return describeRanks(ranks);
  const connect::Endpoint& endpoint = member(ranks.front());
  return fmt::format("rank {} ({}, pid {})", ranks.front(), endpoint.hostName, endpoint.pid);
}

}  // namespace wigwag::detail::setup
