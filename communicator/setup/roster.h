#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "transport/mesh/mesh.h"

namespace wigwag::detail::setup {

// Who is in a group. It never changes.
struct Roster {
  std::uint64_t id = 0;  // the same on every rank, and a multiple of kLanesPerGroup
  int rank = 0;
  std::vector<connect::Endpoint> members;
  std::vector<mesh::Peer*> peers;  // null for this rank

  int size() const { return static_cast<int>(members.size()); }
  const connect::Endpoint& member(int other) const {
    return members[static_cast<std::size_t>(other)];
  }
  mesh::Peer& peer(int other) const { return *peers[static_cast<std::size_t>(other)]; }

  // -1 if it is no member.
  int rankOf(const mesh::Peer& peer) const;

  // The ranks at a distance of 1, 2, 4, ... either way. They keep control connections to this one,
  // and the graph stays whole through the loss of any few ranks.
  std::vector<int> neighbours() const { return neighboursOf(rank); }
  std::vector<int> neighboursOf(int other) const;

  // "rank 2 (node-b, pid 4711)"; for several, "ranks 1 and 3".
  std::string identify(const std::vector<int>& ranks) const;
};

// A group's ordered streams to one peer are numbered from its id.
enum class LaneKind : std::uint8_t { kCollectives, kNotes, kPayloads };
inline constexpr std::uint64_t kLanesPerGroup = 4;

}  // namespace wigwag::detail::setup
