#include "communicator/setup/roster.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/escape.h"
#include "core/names.h"

namespace wigwag::detail::setup {

Roster::Roster(std::uint64_t groupId, int ownRank, std::vector<connect::Endpoint> endpoints,
               mesh::Mesh& mesh, GroupLabel groupLabel)
    : id(groupId), rank(ownRank), members(std::move(endpoints)), label(std::move(groupLabel)) {
  for (int other = 0; other < size(); ++other) {
    peers.push_back(other == rank ? nullptr : &mesh.peer(member(other)));
    if (other != rank) ranksByPeer_.push_back(other);
  }
  std::ranges::sort(ranksByPeer_, {}, [this](int other) { return &peer(other); });
}

int Roster::rankOf(const mesh::Peer& wanted) const {
  const auto found = std::ranges::lower_bound(
      ranksByPeer_, &wanted, {}, [this](int other) -> const mesh::Peer* { return &peer(other); });
  return found != ranksByPeer_.end() && &peer(*found) == &wanted ? *found : -1;
}

std::string Roster::describeSelf() const {
  const std::string group = escapeForTerminal(label.describe());
  return fmt::format("rank {}{}{}", globalRank(), group.empty() ? "" : " in group ", group);
}

std::string Roster::describe(std::vector<int> ranks) const {
  for (int& other : ranks) other = label.globalRank(other);
  std::ranges::sort(ranks);
  return describeRanks(ranks);
}

std::string Roster::identify(const std::vector<int>& ranks) const {
  return ranks.size() == 1 ? identifyRank(label.globalRank(ranks.front()), member(ranks.front()))
                           : describe(ranks);
}

std::string identifyRank(int rank, const connect::Endpoint& endpoint) {
  return fmt::format("rank {} ({}, pid {})", rank, endpoint.hostName, endpoint.pid);
}

}  // namespace wigwag::detail::setup
