#pragma once

#include <wigwag/options.h>

#include <compare>
#include <string>

namespace wigwag::detail::collectives {

// Names one of a collective's schedules.
struct AlgorithmId {
  Algorithm algorithm = Algorithm::kDirect;  // never kAuto or kHierarchical

  // For kDirect: the buffer travels whole, not by way of a part on each rank.
  bool oneShot = false;

  // `algorithm` runs between hosts, and shared memory does the rest.
  bool hierarchical = false;

  // What WIGWAG_ALGORITHM calls it.
  Algorithm family() const { return hierarchical ? Algorithm::kHierarchical : algorithm; }

  friend auto operator<=>(AlgorithmId, AlgorithmId) = default;
};

// For the log: "ring", "one-shot direct", "hierarchical recursive_doubling".
std::string describe(AlgorithmId id);

}  // namespace wigwag::detail::collectives
