#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "communicator/control/gossip.h"
#include "communicator/setup/group_label.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::setup {

// Who is in a group. It never changes.
struct Roster {
  // Has `mesh` make a peer of each other member.
  Roster(std::uint64_t groupId, int ownRank, std::vector<connect::Endpoint> endpoints,
         mesh::Mesh& mesh, GroupLabel groupLabel = GroupLabel());

  std::uint64_t id;  // the same on every rank, and a multiple of kLanesPerGroup
  int rank;
  std::vector<connect::Endpoint> members;
  std::vector<mesh::Peer*> peers;  // null for this rank
  GroupLabel label;

  int size() const { return static_cast<int>(members.size()); }
  const connect::Endpoint& member(int other) const {
    return members[static_cast<std::size_t>(other)];
  }
  mesh::Peer& peer(int other) const { return *peers[static_cast<std::size_t>(other)]; }

  // -1 if it is no member.
  int rankOf(const mesh::Peer& wanted) const;

  std::vector<int> neighbours() const { return control::neighboursOf(rank, size()); }

  // For messages, which give global ranks.

  int globalRank() const { return label.globalRank(rank); }
  // "rank 4", or "rank 4 in group [4, 5]".
  std::string describeSelf() const;
  // "ranks 1 and 3"
  std::string describe(std::vector<int> ranks) const;
  // The same, but one rank as by `identifyRank`.
  std::string identify(const std::vector<int>& ranks) const;

 private:
  std::vector<int> ranksByPeer_;  // in the order of their peers' addresses
};

// "rank 2 (node-b, pid 4711)"
std::string identifyRank(int rank, const connect::Endpoint& endpoint);

// A group's ordered streams to one peer are numbered from its id.
enum class LaneKind : std::uint8_t { kCollectives, kNotes, kPayloads };
inline constexpr std::uint64_t kLanesPerGroup = 4;

}  // namespace wigwag::detail::setup
