#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "benchmarks/contender.h"

namespace wigwag::bench {

// In the order of `Collective`.
inline constexpr std::array<std::string_view, 12> kCollectiveNames = {
    "allreduce", "broadcast", "reduce",   "allgather", "allgatherv", "reduce_scatter",
    "gather",    "scatter",   "alltoall", "alltoallv", "barrier",    "sendrecv"};

constexpr std::string_view nameOf(Collective collective) {
  return kCollectiveNames[static_cast<std::size_t>(collective)];
}

// What a call finds in its buffers.
enum class BufferState : std::uint8_t {
  kReused,     // whatever the call before left there
  kRewritten,  // what this rank has just written
  kCold,       // data that no cache holds
};

constexpr std::string_view nameOf(BufferState state) {
  constexpr std::array<std::string_view, 3> kNames = {"reused", "rewritten", "cold"};
  return kNames[static_cast<std::size_t>(state)];
}

struct Settings {
  std::vector<Collective> collectives;
  std::vector<DataType> types;
  std::vector<std::size_t> sizes;  // bytes
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  std::optional<bool> inPlace;
  bool check = true;
  BufferState buffers = BufferState::kReused;
  bool isShared = false;  // Wigwag's buffers lie in a SharedBuffer

  int rounds = 9;
  std::size_t warmupCalls = 3;
  std::size_t callsPerRound = 0;  // 0: as many as fit in `seconds`
  double seconds = 0.1;           // for one contender at one size

  int spawn = 0;  // 0: a launcher started the ranks
  bool threads = false;
  bool pin = false;

  bool cuda = false;
  bool graph = false;
  bool timesHost = false;

  std::vector<std::string> peers;
  std::string peerDirectory;

  std::string json;  // a file, "-" for standard output, or empty for none
};

// The settings, or the status to exit with once help or a complaint has been printed.
std::variant<Settings, int> parseCommandLine(int argc, const char* const* argv);

}  // namespace wigwag::bench
