#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/wire.h"

// Which ports to use, and how to address them. Pure functions of what the devices report.
namespace wigwag::detail::verbs {

inline constexpr std::size_t kMaxRails = 8;
inline constexpr std::uint32_t kLeastMtu = 256;

// One address of a port.
struct Gid {
  enum class Kind : std::uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

  std::array<std::uint8_t, 16> bytes{};
  Kind kind = Kind::kInfiniBand;
  std::uint8_t index = 0;              // in its own port's table
  std::uint8_t isInThisNamespace = 0;  // a network interface of its rank has this address

  friend bool operator==(const Gid&, const Gid&) = default;
};

struct Port {
  std::string device;
  std::uint8_t number = 1;
  std::string problem;  // why it cannot be used, if so
  std::uint16_t lid = 0;
  bool needsGlobalRoute = false;
  std::uint32_t mtu = 0;
  std::uint32_t largestMessage = 0;
  std::uint32_t megabits = 0;  // a second
  std::vector<Gid> gids;
  bool isFar = false;  // from all the cores of its rank

  // "mlx5_0:1"
  std::string name() const;

  void write(WireWriter& writer) const;
  // Throws Error if it is malformed.
  static Port read(WireReader& reader);
};

// The way from a local port to a remote one.
struct PortPair {
  std::size_t local = 0;  // places in the two lists of ports
  std::size_t remote = 0;
  Gid source;
  Gid destination;
  std::uint16_t sourceLid = 0;
  std::uint16_t lid = 0;  // the destination's, or its FLID if it is behind a router
  bool isGlobal = false;
  std::uint32_t mtu = 0;
  std::uint32_t largestMessage = 0;
  std::uint32_t megabits = 0;
  int farEnds = 0;
};

// `ports`, with a problem given to each that is not to be used, and the addresses of the others cut
// down to the best, best first. `names` is Options::rdmaDevices; throws ArgumentError if one of
// them matches nothing.
std::vector<Port> selectPorts(std::vector<Port> ports, std::string_view names);

// Pairs each port with at most one of the peer's: the one that is most likely on the same network.
// The two sides differ in `isFirst`, and get the same pairs in the same order.
std::vector<PortPair> pairPorts(std::span<const Port> own, std::span<const Port> other,
                                bool isFirst);

// Moves out the fastest pairs, and of those the ones with the fewest far ports. Rails carry equal
// loads, so a worse one would hold back the rest. `pairs` must not be empty.
std::vector<PortPair> takeBestPairs(std::vector<PortPair>& pairs);

// "RoCE v2 10.0.0.2 (GID 3)"
std::string describe(const Gid& gid);

}  // namespace wigwag::detail::verbs
