#pragma once

#include <wigwag/options.h>

#include <compare>
#include <cstdint>
#include <string>

namespace wigwag::detail::collectives {

// Where a reduction may round a result to the elements' type.
enum class Rounding : std::uint8_t {
  kAtEachStep,
  kOnce,     // at the end: partial sums are wide
  kPerHost,  // also where a host's sum goes straight to the rank that finishes it
};

// Names one of a collective's schedules.
struct AlgorithmId {
  Algorithm algorithm = Algorithm::kDirect;  // never kAuto or kHierarchical

  // For kDirect: the buffer travels whole, not by way of a part on each rank.
  bool oneShot = false;

  // `algorithm` runs between hosts, and shared memory does the rest.
  bool hierarchical = false;

  Rounding rounding = Rounding::kAtEachStep;

  // What WIGWAG_ALGORITHM calls it.
  Algorithm family() const { return hierarchical ? Algorithm::kHierarchical : algorithm; }

  friend auto operator<=>(AlgorithmId, AlgorithmId) = default;
};

// For the log: "ring", "one-shot direct", "hierarchical recursive_doubling".
std::string describe(AlgorithmId id);

}  // namespace wigwag::detail::collectives
