#pragma once

#include <cstdint>
#include <string_view>

namespace wigwag::detail {

// The uneven forms share their even form's value, except alltoallv, whose counts no rank knows all
// of.
enum class Collective : std::uint8_t {
  kAllreduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllgather,
  kGather,
  kScatter,
  kAlltoall,
  kAlltoallv,
  kBarrier,
};

constexpr std::string_view nameOf(Collective collective) {
  constexpr std::string_view kNames[] = {"allreduce", "reduce", "reduce_scatter", "broadcast",
                                         "allgather", "gather", "scatter",        "alltoall",
                                         "alltoallv", "barrier"};
  return kNames[static_cast<int>(collective)];
}

constexpr bool reduces(Collective collective) { return collective <= Collective::kReduceScatter; }

constexpr bool hasRoot(Collective collective) {
  return collective == Collective::kReduce || collective == Collective::kBroadcast ||
         collective == Collective::kGather || collective == Collective::kScatter;
}

}  // namespace wigwag::detail
