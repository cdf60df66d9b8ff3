#pragma once

#include <cstdint>
#include <exception>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "core/wire.h"

namespace wigwag::detail {

// A call number that no call reaches.
inline constexpr std::uint64_t kNever = std::numeric_limits<std::uint64_t>::max();

// Why a group has failed, in the form that travels to the other ranks.
struct Failure {
  enum class Kind : std::uint8_t { kDeath, kPeer, kTimeout, kMismatch, kAbort, kResource };

  Kind kind = Kind::kAbort;
  std::vector<int> ranks;  // the guilty ones, ascending
  std::string cause;       // reads the same on every rank: "rank 2 (node-b, pid 4711) died"
  // The first call that cannot succeed. Nobody knows that of a death.
  std::uint64_t firstDoomed = kNever;

  // The typed error, with `where` in front of the cause.
  std::exception_ptr toError(std::string_view where) const;

  void write(WireWriter& writer) const;
  static Failure read(WireReader& reader);
};

void writeRanks(WireWriter& writer, const std::vector<int>& ranks);
std::vector<int> readRanks(WireReader& reader);

// What an exception of any type says.
std::string textOf(const std::exception_ptr& error);

}  // namespace wigwag::detail
