#pragma once

// core/ has what all other folders build on: this table, the clock and the table of times (clock.h,
// timing.h), waiting and locks (wait.h, mutex.h), the options, and the texts of errors and logs.
// Its subfolders have reductions, system calls and cryptography. No thread runs here.

// The table of collectives: what each one does with its buffers. Argument checks, engines and the
// verifier read this table instead of listing the collectives themselves.

#include <wigwag/collective_op.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace wigwag::detail {

// How much of a call's data a buffer holds. The data has one part for each rank.
enum class BufferShape : std::uint8_t {
  kNone,
  kWhole,        // all of it, on every rank
  kWholeAtRoot,  // all of it at the root; the other ranks have no such buffer
  kOwnPart,      // this rank's part
  kPartPerPeer,  // a part to or from each rank, which differs from rank to rank
};

struct CollectiveTraits {
  const char* name;
  bool reduces;
  BufferShape input;
  BufferShape output;
  bool hasOwnCounts = false;  // each rank passes counts that the others do not know

  constexpr bool hasRoot() const {
    return input == BufferShape::kWholeAtRoot || output == BufferShape::kWholeAtRoot;
  }
  constexpr bool gathers() const { return input == BufferShape::kOwnPart; }
  constexpr bool scatters() const { return output == BufferShape::kOwnPart; }
  constexpr bool exchanges() const { return input == BufferShape::kPartPerPeer; }
  constexpr bool movesData() const { return input != BufferShape::kNone; }
};

// The name is null for a value that is no collective, as one from a cast or from the wire may be.
constexpr CollectiveTraits defineTraits(Collective collective) {
  using enum BufferShape;
  switch (collective) {
    case Collective::kAllreduce:
      return {"allreduce", true, kWhole, kWhole};
    case Collective::kReduce:
      return {"reduce", true, kWhole, kWholeAtRoot};
    case Collective::kReduceScatter:
      return {"reduce_scatter", true, kWhole, kOwnPart};
    case Collective::kBroadcast:
      return {"broadcast", false, kWholeAtRoot, kWhole};
    case Collective::kAllgather:
      return {"allgather", false, kOwnPart, kWhole};
    case Collective::kGather:
      return {"gather", false, kOwnPart, kWholeAtRoot};
    case Collective::kScatter:
      return {"scatter", false, kWholeAtRoot, kOwnPart};
    case Collective::kAlltoall:
      return {"alltoall", false, kPartPerPeer, kPartPerPeer};
    case Collective::kAlltoallv:
      return {"alltoallv", false, kPartPerPeer, kPartPerPeer, /*hasOwnCounts=*/true};
    case Collective::kBarrier:
      return {"barrier", false, kNone, kNone};
  }
  return {nullptr, false, kNone, kNone};
}

// For tables with an entry for each collective.
inline constexpr int kCollectiveCount = [] {
  int count = 0;
  while (defineTraits(static_cast<Collective>(count)).name != nullptr) ++count;
  return count;
}();

// Calls look their traits up here, which is faster than the switch. The last is for invalid values.
inline constexpr auto kCollectiveTraits = [] {
  std::array<CollectiveTraits, kCollectiveCount + 1> table{};
  for (std::size_t i = 0; i < table.size(); ++i)
    table[i] = defineTraits(static_cast<Collective>(i));
  return table;
}();

constexpr std::size_t indexOf(Collective collective) {
  return std::min(static_cast<int>(collective), kCollectiveCount);
}

constexpr const CollectiveTraits& traitsOf(Collective collective) {
  return kCollectiveTraits[indexOf(collective)];
}

constexpr bool isValid(Collective collective) { return indexOf(collective) < kCollectiveCount; }
constexpr bool reduces(Collective collective) { return traitsOf(collective).reduces; }
constexpr bool hasRoot(Collective collective) { return traitsOf(collective).hasRoot(); }

constexpr std::string_view nameOf(Collective collective) {
  return isValid(collective) ? traitsOf(collective).name : "unknown";
}

}  // namespace wigwag::detail
