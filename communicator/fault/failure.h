#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/wire.h"

namespace wigwag::detail::fault {

// A call number that no call reaches.
inline constexpr std::uint64_t kNever = std::numeric_limits<std::uint64_t>::max();

// Set once an error has been thrown to the user or passed to a callback. The calls that end in one
// error share it.
using ReportedFlag = std::shared_ptr<std::atomic<bool>>;

// Why a group has failed, in the form that travels to the other ranks.
struct Failure {
  // kDeath and kLeft: a call needs a rank that is gone. kUnreachable: a rank cannot be reached.
  // kLink: the survivors of a failure could not form their group, as a link stayed down.
  enum class Kind : std::uint8_t {
    kDeath,
    kLeft,
    kUnreachable,
    kLink,
    kTimeout,
    kMismatch,
    kAbort,
    kResource
  };

  Kind kind = Kind::kAbort;
  std::vector<int> ranks{};  // those to blame, ascending
  std::string cause{};       // reads the same on every rank: "rank 2 (node-b, pid 4711) died"
  // The first collective that cannot succeed. If that is unknown, only those that have begun may.
  std::uint64_t firstFailedCall = kNever;
  // Those of `ranks` that have made the others wait out a timeout. A shrink does not wait again.
  std::vector<int> overdue{};
  // Those of `ranks` that do not answer.
  std::vector<int> silent{};

  // The typed error, with `where` in front of the cause.
  std::exception_ptr toError(std::string_view where) const;

  void write(WireWriter& writer) const;
  static Failure read(WireReader& reader);
};

// What an exception of any type says.
std::string textOf(const std::exception_ptr& error);

}  // namespace wigwag::detail::fault
